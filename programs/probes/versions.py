"""The Python, packages and MPI library that a rank would load. MPI is not started."""

from __future__ import annotations

import importlib
import platform
import re
import sys
from importlib.util import find_spec
from pathlib import Path

from ..frameworks import TITLES
from ..runtime import team
from ..runtime.records import Kind, Record
from .traits import libraries, start_up_hooks


class Versions(Record):
    python: str
    packages: dict[str, str | None]
    library: str
    error: str
    loaded: dict[str, str]  # the start-up hooks and shared libraries


VERSIONS: Kind[Versions] = Kind("versions")


def main(arguments: list[str]) -> None:
    library, error = "", ""
    try:
        if find_spec("numpy"):
            importlib.import_module("numpy")
        library = team.mpi(started=False).Get_library_version().strip("\0")
    except Exception as failure:
        first = failure.__context__ or failure  # NumPy wraps the reason in a page of advice
        error = f"{type(first).__name__}: {first}"
    packages = {name: _version(name) for name in ("mpi4py", "numpy", *TITLES)}
    loaded = {**start_up_hooks(), **libraries()}
    VERSIONS.emit(
        Versions(python=platform.python_version(), packages=packages, library=library, error=error, loaded=loaded)
    )


def _version(name: str) -> str | None:
    """A package's version, from the name of its metadata folder: importing a framework would take seconds."""
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        return None
    folders = sorted(path.name for path in Path(spec.origin).parent.parent.glob(f"{name}*-info"))
    versions = [re.match(rf"{name}(?:_cpu|_gpu)?-(.+?)\.(?:dist|egg)-info", folder) for folder in folders]
    return next((match.group(1) for match in versions if match), getattr(sys.modules.get(name), "__version__", "?"))
