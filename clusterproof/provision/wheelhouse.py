"""Downloads the hosts' Python environment as wheels, for hosts with no route out."""

import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from clusterproof.common.errors import CouldNotCheck
from clusterproof.common.layout import ROOT

CONSTRAINTS = ROOT / "roles/mpi_runtime/files/constraints.txt"
TORCH = "torch==2.10.0"  # as in the role
# Ubuntu 22.04, the oldest supported host, has glibc 2.35. pip does not infer the older tags from a newer one.
_TAGS = ["manylinux1", "manylinux2010", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, 36))]


def build(
    folder: Path,
    python: str,
    tensorflow: bool = True,
    gpu: bool = False,
    packages: Sequence[str] = (),
    architecture: str = "",
    torch: bool = False,
    indexes: Mapping[str, str | None] = {},
) -> None:
    """`indexes` has pip's variables for them. An address may hold a password, and so goes on no command line."""
    architecture = architecture or platform.machine()
    base, pins = ["mpich", "mpi4py", "numpy", *packages], CONSTRAINTS.read_text().splitlines()
    own = {re.split(r"[^\w.-]", package)[0].lower().replace("_", "-").removesuffix("-cpu") for package in packages}
    if tensorflow and "tensorflow" not in own:
        base.append("tensorflow-cpu" if architecture == "x86_64" else "tensorflow")
    base += ["uv"] if tensorflow or torch else []
    environments = [base]
    if torch and "torch" not in own:
        pins += CONSTRAINTS.with_name("torch-constraints.txt").read_text().splitlines()
        # No one environment has both builds. For hosts that all have GPUs, pip's usual index is enough.
        builds = [*([f"{TORCH}+cpu"] if any(indexes.values()) or not gpu else []), *([TORCH] if gpu else [])]
        environments = [[*base, "pillow", build] for build in builds]
    elif gpu and not torch and "tensorflow" not in own:
        base.append("tensorflow[and-cuda]")
    for wanted in environments:
        # Given an index of builds without CUDA, pip would take one for the plain version too.
        given = {name: url for name, url in indexes.items() if url and (TORCH not in wanted or name == "PIP_INDEX_URL")}
        _download(folder, python, architecture, wanted, {"ours": pins, "model": [], "chosen": list(packages)}, given)


def _download(
    folder: Path, python: str, architecture: str, wanted: list[str], pins: dict[str, list[str]], indexes: dict[str, str]
) -> None:
    command = [
        *(sys.executable, str(CONSTRAINTS.with_name("pinned_pip.py")), json.dumps(pins)),
        *("download", "--only-binary=:all:", f"--dest={folder}", f"--python-version={python}"),
        *(f"--platform={tag}_{architecture}" for tag in _TAGS),
        *("--", *wanted),
    ]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=3600, env=os.environ | indexes)
    except subprocess.TimeoutExpired:
        raise CouldNotCheck("pip took more than an hour", "Run again; what has arrived is kept.") from None
    if result.returncode:
        reason = "\n".join(result.stderr.strip().splitlines()[-8:])
        if f"for {TORCH}+cpu" in reason:
            reason = "Give --extra-index-url with the address that PyTorch's installation guide has for CPUs."
            raise CouldNotCheck(f"no index has {TORCH}+cpu for Python {python} on {architecture}", reason)
        raise CouldNotCheck(f"pip could not download the wheels for Python {python} on {architecture}", reason)
