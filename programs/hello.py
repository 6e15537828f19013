"""Says that the launcher got a process this far. Uses no MPI."""

from __future__ import annotations

from . import emit


def main(arguments: list[str]) -> None:
    emit("done")
