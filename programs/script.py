"""Runs the user's own script as a rank, so that an exception is recorded on its host and ends the job."""

from __future__ import annotations

import runpy
import sys
from pathlib import Path

from . import emit


def main(arguments: list[str]) -> None:
    sys.argv = arguments
    sys.path[0] = str(Path(arguments[0]).parent)
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as leaving:
        if leaving.code:
            raise RuntimeError(f"the script exited with {leaving.code}") from leaving
    emit("done")
