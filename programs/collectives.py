"""Runs MPI's collectives at several sizes, times them, and checks every element received. Needs only mpi4py."""

from __future__ import annotations

import argparse
import statistics
import time
from array import array
from itertools import accumulate
from typing import Any, Callable, NamedTuple

from mpi4py import MPI

from .records import COLLECTIVE, MISMATCH, PROGRESS, Collective, Mismatch

PERIOD = 251  # a prime, so that a block shifted by any power of two no longer matches
TIMED_SECONDS = 0.25
world = MPI.COMM_WORLD
ranks = range(world.size)


class Exchange(NamedTuple):
    call: Callable[[Any], Any]  # takes the receive buffer
    expected: bytes
    total: int  # elements that count towards the bandwidth


def pattern(key: int, count: int, addends: int = 1) -> bytes:
    """Doubles that no other key gives. Adding patterns gives, exactly, the pattern of their keys' sum."""
    period = array("d", [key * 256 + addends * index for index in range(min(count, PERIOD))]).tobytes()
    return (period * (count // PERIOD + 1))[: count * 8]


def block(source: int, destination: int, count: int) -> bytes:
    return pattern(1 + source * world.size + destination, count)


def summed(destination: int, count: int) -> bytes:
    return pattern(sum(1 + source * world.size + destination for source in ranks), count, world.size)


def doubles(buffer: Any, counts: list[int] | None = None) -> list[Any]:
    return [buffer, MPI.DOUBLE] if counts is None else [buffer, (counts, [0, *accumulate(counts[:-1])]), MPI.DOUBLE]


def broadcast(count: int) -> Exchange:
    data = block(0, 0, count)
    if world.rank == 0:
        source = bytearray(data)
        return Exchange(lambda _: world.Bcast(doubles(source)), b"", count)
    return Exchange(lambda into: world.Bcast(doubles(into)), data, count)


def reduction(name: str, count: int) -> Exchange:
    data, call = block(world.rank, 0, count), getattr(world, name)
    receives = name == "Allreduce" or world.rank == 0
    return Exchange(lambda into: call(doubles(data), doubles(into)), summed(0, count) if receives else b"", count)


def reduce_scatter(count: int) -> Exchange:
    counts = [max(1, count // world.size)] * world.size
    data = b"".join(block(world.rank, rank, counts[0]) for rank in ranks)
    expected = summed(world.rank, counts[0])
    return Exchange(lambda into: world.Reduce_scatter(doubles(data), doubles(into), counts), expected, sum(counts))


def movement(name: str, count: int) -> Exchange:
    """Scatter, Gather, Allgather and Alltoall, and their v-forms, whose blocks differ in length."""
    kind, varying, me = name.rstrip("v"), name.endswith("v"), world.rank

    def between(source: int, destination: int) -> bytes:
        destination = 0 if kind == "Allgather" else destination
        return block(source, destination, max(1, count // world.size) + varying * ((source + destination) % 3))

    everyone, root = list(ranks), [0]
    destinations = {"Scatter": everyone * (me == 0), "Alltoall": everyone}.get(kind, root)
    sources = {"Scatter": root, "Gather": everyone * (me == 0)}.get(kind, everyone)
    sent, received = [between(me, rank) for rank in destinations], [between(rank, me) for rank in sources]
    send_counts = [len(part) // 8 for part in sent] if varying and kind in ("Scatter", "Alltoall") and sent else None
    receive_counts = [len(part) // 8 for part in received] if varying and kind != "Scatter" and received else None
    data, call = doubles(b"".join(sent), send_counts) if sent else None, getattr(world, name)
    total = max(sum(map(len, sent)), sum(map(len, received))) // 8
    return Exchange(
        lambda into: call(data, doubles(into, receive_counts) if received else None), b"".join(received), total
    )


def exchange(name: str, count: int) -> Exchange:
    if name in ("Reduce", "Allreduce"):
        return reduction(name, count)
    return {"Bcast": broadcast, "Reduce_scatter": reduce_scatter}.get(name, lambda n: movement(name, n))(count)


def verify(name: str, size: int, received: bytearray, expected: bytes) -> None:
    if received != expected:
        index = next(i for i in range(0, len(expected), 8) if received[i : i + 8] != expected[i : i + 8])
        got, wanted = (array("d", bytes(data[index : index + 8]))[0] for data in (received, expected))
        MISMATCH.emit(
            Mismatch(rank=world.rank, operation=name, bytes=size, element=index // 8, got=got, expected=wanted)
        )


def scatter_double_gather() -> None:
    """The smallest real job: four doubles to each rank, doubled, past a barrier for each rank, and gathered."""
    announce("scatter, double, allgather", 32)
    everything, mine = array("d", range(4 * world.size)), array("d", [0] * 4)
    world.Scatter(doubles(everything), doubles(mine))
    mine = array("d", [2 * value for value in mine])
    for _ in ranks:
        world.Barrier()
    gathered = bytearray(32 * world.size)
    world.Allgather(doubles(mine), doubles(gathered))
    verify("scatter, double, allgather", 32, gathered, array("d", [2 * value for value in everything]).tobytes())


def measure(name: str, size: int, most_repeats: int) -> None:
    announce(name, size)
    call, expected, total = exchange(name, size // 8)
    blank = b"\xff" * len(expected)
    received = bytearray(blank)

    def once() -> float:
        received[:] = blank
        world.Barrier()
        start = time.perf_counter()
        call(received)
        seconds = time.perf_counter() - start
        # Checking waits until the slowest rank is through, so that it takes no core from one that is being timed.
        seconds = max(world.allgather(seconds))
        verify(name, size, received, expected)
        return float(seconds)

    first = once()  # also opens connections, so it is timed only where it is too slow to repeat
    repeats = min(most_repeats, max(int(TIMED_SECONDS / first), 3 if first < TIMED_SECONDS / 2 else 0))
    times = [once() for _ in range(repeats)] or [first]
    if world.rank == 0:
        spread = (max(times) - min(times)) / statistics.median(times) if len(times) > 1 else None
        seconds = statistics.median(times)
        COLLECTIVE.emit(Collective(operation=name, size=size, bytes=total * 8, seconds=seconds, spread=spread))


def announce(name: str, size: int) -> None:
    if world.rank == 0:
        PROGRESS.emit({"stage": f"{name} of {size} bytes"})


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="collectives", description=__doc__)
    parser.add_argument("--operations", nargs="+", required=True)
    parser.add_argument("--sizes", nargs="+", type=int, required=True, help="bytes in the largest buffer")
    parser.add_argument("--repeats", type=int, default=7)
    settings = parser.parse_args(arguments)
    scatter_double_gather()
    for size in settings.sizes:
        for name in settings.operations:
            measure(name, size, settings.repeats)
