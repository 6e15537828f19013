"""Each rank's view of the world, and one message between every pair of neighbours in it."""

from __future__ import annotations

from . import emit


def main(arguments: list[str]) -> None:
    emit("progress", stage="starting MPI")
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    emit("rank", rank=world.rank, size=world.size)
    world.allgather(world.rank)
    world.Barrier()
    emit("done")
