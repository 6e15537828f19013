"""Each rank's view of the world, and one message between every pair of neighbours in it."""

from __future__ import annotations

from .records import MEMBER, PROGRESS


def main(arguments: list[str]) -> None:
    PROGRESS.emit({"stage": "starting MPI"})
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    MEMBER.emit({"rank": world.rank, "size": world.size})
    world.allgather(world.rank)
    world.Barrier()
