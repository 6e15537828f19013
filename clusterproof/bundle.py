"""Packs `programs/` into one zip that any Python runs: `python programs.pyz NAME [ARGS]`."""

import io
import json
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

from clusterproof import programs

Record = dict[str, Any]


@cache
def bundle(*, with_data: bool) -> bytes:
    """The zip; with the bundled digits it stays under the 1 MiB that a ConfigMap holds."""
    folder = Path(programs.__file__).parent
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        # A ZipInfo carries a fixed date, so the same programs give the same bytes.
        archive.writestr(zipfile.ZipInfo("__main__.py"), "from programs.entry import main\nmain()\n")
        for path in sorted(folder.rglob("*")):
            if path.suffix == ".py" or (with_data and path.suffix == ".xz"):
                method = zipfile.ZIP_DEFLATED if path.suffix == ".py" else zipfile.ZIP_STORED
                archive.writestr(
                    zipfile.ZipInfo(f"programs/{path.relative_to(folder).as_posix()}"), path.read_bytes(), method
                )
    return buffer.getvalue()


def records(output: str) -> list[Record]:
    """The records that a program emitted, out of whatever else it printed. A cut line is left out."""
    found = []
    for line in output.splitlines():
        if programs.MARKER in line:
            try:
                found.append(json.loads(line.partition(programs.MARKER)[2]))
            except json.JSONDecodeError:
                continue
    return found


def of_kind(kind: str, emitted: list[Record]) -> list[Record]:
    return [record for record in emitted if record["kind"] == kind]
