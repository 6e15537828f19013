"""Runs the user's own script as a rank, so that an exception is recorded on its host and ends the job.

An absolute path names a file on this host, and a bare name one that came in the bundle.
"""

from __future__ import annotations

import io
import os
import pkgutil
import runpy
import sys
import tempfile
from pathlib import Path

EXITED = "the script exited with"


def main(arguments: list[str]) -> None:
    # Output is how a script shows that it is alive, and into a pipe Python would hold it back.
    os.environ["PYTHONUNBUFFERED"] = "1"
    sys.stdout = io.TextIOWrapper(io.FileIO(1, "w", closefd=False), sys.stdout.encoding, write_through=True)
    path = Path(arguments[0])
    if path.is_absolute():
        run(path)
        return
    with tempfile.TemporaryDirectory(prefix="clusterproof-") as folder:
        Path(folder, path).write_bytes(pkgutil.get_data(__package__, f"shipped/{path}") or b"")
        run(Path(folder, path))


def run(path: Path) -> None:
    os.chdir(path.parent)
    sys.argv = [str(path)]
    sys.path[0] = str(path.parent)
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as leaving:
        if leaving.code:
            raise RuntimeError(f"{EXITED} {leaving.code}") from leaving
