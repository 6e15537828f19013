"""Packs `programs/` into one zip that any Python runs: `python programs.pyz NAME [ARGS]`."""

import io
import zipfile
from collections.abc import Collection, Mapping
from functools import cache

from clusterproof.common.layout import ROOT


def bundle(words: Collection[str] = (), files: Mapping[str, bytes] | None = None) -> bytes:
    """The zip for the job with these words. Only training gets the digits, which are most of its size."""
    return _bundle("training" in words, tuple((files or {}).items()))


def in_bundle(name: str) -> str:
    """Where a shipped file lies."""
    return f"programs/shipped/{name}"


@cache
def _bundle(with_digits: bool, files: tuple[tuple[str, bytes], ...]) -> bytes:
    members = {"__main__.py": b"from programs.runtime.entry import main\nmain()\n"}
    for path in sorted((ROOT / "programs").rglob("*")):
        if path.suffix == ".py" or (with_digits and path.suffix == ".xz"):
            members[path.relative_to(ROOT).as_posix()] = path.read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in (members | {in_bundle(name): content for name, content in files}).items():
            # A ZipInfo carries a fixed date, so the same programs give the same bytes.
            method = zipfile.ZIP_STORED if name.endswith(".xz") else zipfile.ZIP_DEFLATED
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return buffer.getvalue()
