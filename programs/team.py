"""A program's place in its job: its rank, the job's size, and a barrier. The runner says which in the environment.

Under mpiexec, MPI answers. Elsewhere CLUSTERPROOF_RANK and CLUSTERPROOF_SIZE do, and the ranks of a job that works as a
team meet over TCP at CLUSTERPROOF_PEERS, a list of addresses.
"""

from __future__ import annotations

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from .records import PROGRESS, UNREACHABLE

MEETING = "meeting"


def rank() -> int:
    return int(_world().rank if is_mpi() else os.environ.get("CLUSTERPROOF_RANK", 0))


def size() -> int:
    return int(_world().size if is_mpi() else os.environ.get("CLUSTERPROOF_SIZE", 1))


def peers() -> list[str]:
    return os.environ.get("CLUSTERPROOF_PEERS", "").split()


def is_mpi() -> bool:
    return os.environ.get("CLUSTERPROOF_TEAM") == "mpi"


def barrier() -> None:
    """Return once every rank has called it. The runner ends a job that waits here in vain."""
    if is_mpi():
        _world().Barrier()
    elif rank():
        with socket.create_connection(_split(peers()[0])) as connection:
            connection.sendall(b"?")
            if not connection.recv(1):
                raise ConnectionResetError("rank 0 has left")
    elif size() > 1:
        with ExitStack() as stack:
            waiting: list[socket.socket] = []
            while len(waiting) < size() - 1:
                connection = _listener().accept()[0]
                with suppress(ConnectionError):
                    if connection.recv(1):  # one that was only dialled says nothing
                        waiting.append(stack.enter_context(connection))
                        continue
                connection.close()
            for connection in waiting:
                connection.sendall(b"!")


def meet() -> None:
    """Wait until every rank reaches every other. TensorFlow would wait for a peer behind a firewall in silence."""
    waiting = peers()
    if len(waiting) < 2:
        return
    own = waiting.pop(rank())
    _listener()
    PROGRESS.emit({"stage": MEETING})
    reported = None
    while waiting:  # pods start before their DNS records, and a peer's node may still be booting
        errors = unreachable(waiting)
        waiting = list(errors)
        if waiting != reported:
            UNREACHABLE.emit({"rank": rank(), "address": own, "errors": errors})
        reported = waiting
        time.sleep(1 if waiting else 0)
    barrier()
    PROGRESS.emit({"stage": "starting"})


def unreachable(addresses: list[str]) -> dict[str, str]:
    """Why no TCP connection can be made, for each address where none can."""
    with ThreadPoolExecutor(32) as pool:
        return {address: error for address, error in zip(addresses, pool.map(_dial, addresses)) if error}


def _dial(address: str) -> str:
    try:
        socket.create_connection(_split(address), 3).close()
    except socket.gaierror:
        return "its name does not resolve"
    except (OSError, ValueError) as error:
        return str(error)
    return ""


def _split(address: str) -> tuple[str | None, int]:
    parts = urlsplit(f"//{address}")
    return parts.hostname, parts.port or 0


@lru_cache(maxsize=None)
def _listener() -> socket.socket:
    """The socket that the runner bound and handed down, or else a new one on this rank's port."""
    if "CLUSTERPROOF_LISTENER" in os.environ:
        return socket.socket(fileno=int(os.environ["CLUSTERPROOF_LISTENER"]))
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", _split(peers()[rank()])[1]), family=family, dualstack_ipv6=both, backlog=4096)


def _world() -> Any:
    from mpi4py import MPI

    return MPI.COMM_WORLD
