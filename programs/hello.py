"""Does nothing, so that its end shows that the runner got a process this far. Uses no MPI."""

from __future__ import annotations


def main(arguments: list[str]) -> None:
    pass
