"""Latency and bandwidth between pairs of ranks, one rank a host, with the data checked."""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any

from mpi4py import MPI

from .collectives import pattern, verify
from .records import LINK, PROGRESS, Link

PINGS = 15
TRANSFERS = 3
SLOW_SECONDS = 0.5  # a measurement stops repeating once it has taken this long
world = MPI.COMM_WORLD


def partner(rank: int, size: int, turn: int) -> int | None:
    """A round robin: over `size` turns every two ranks meet once, and no rank has two partners in a turn."""
    other = (turn - rank) % size
    return None if other == rank else other


def round_trips(peer: int, size: int, repeats: int) -> list[float]:
    """The lower rank's times, each halved, for sending `size` bytes and getting as many back."""
    leads = world.rank < peer
    mine, expected = pattern(world.rank + 1, size // 8), pattern(peer + 1, size // 8)
    times: list[float] = []
    status = MPI.Status()
    while True:
        received = bytearray(size)
        start = time.perf_counter()
        if leads:
            last = len(times) == repeats or sum(times[1:]) > SLOW_SECONDS / 2
            world.Send(mine, peer, tag=last)
            world.Recv(received, peer)
        else:
            world.Recv(received, peer, status=status)
            last = bool(status.Get_tag())
            world.Send(mine, peer)
        times.append((time.perf_counter() - start) / 2)
        verify("send", size, received, expected)
        if last:
            return times[1:]  # the first opens the connection and its window


def measure(peer: int, size: int) -> None:
    pings, transfers = round_trips(peer, 8, PINGS), round_trips(peer, size, TRANSFERS)
    if world.rank < peer:
        spread = (max(transfers) - min(transfers)) / min(transfers)
        latency = statistics.median(pings)
        LINK.emit(Link(ranks=[world.rank, peer], latency=latency, seconds=min(transfers), spread=spread))


def rest(request: Any) -> None:
    """Wait asleep: MPI waits by spinning, which would slow a pair that shares our cores."""
    while not request.Test():
        time.sleep(0.002)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="links", description=__doc__)
    parser.add_argument("--bytes", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=world.size)
    parser.add_argument("--alone", nargs="*", default=[], help="pairs such as 0-2, measured one at a time")
    settings = parser.parse_args(arguments)
    pairs = [[int(rank) for rank in pair.split("-")] for pair in settings.alone]
    peers = [sum(pair) - world.rank if world.rank in pair else None for pair in pairs]
    for peer in peers or [partner(world.rank, world.size, turn) for turn in range(min(world.size, settings.rounds))]:
        PROGRESS.emit({"stage": "measuring links"})
        if peer is not None:
            measure(peer, settings.bytes)
        rest(world.Ibarrier())
