"""Names, TCP and SSH, as this host sees them."""

from __future__ import annotations

import contextlib
import re
import socket
import threading
import time
from pathlib import Path
from typing import Any

from .tools import at_once, error_name, run, text

LARGE = 64 * 1024  # many full-sized packets, at any MTU
SMALL = 256  # under every MTU
_servers: list[socket.socket] = []


def resolve(names: list[str], seconds: float) -> dict[str, Any]:
    """Each name's first address, or None, with the line of /etc/hosts that says so."""

    def lookup(name: str) -> str | None:
        try:
            return socket.gethostbyname(name)
        except (OSError, UnicodeError):
            return None

    lines: dict[tuple[str, str], int] = {}
    with contextlib.suppress(OSError), Path("/etc/hosts").open(errors="replace") as file:
        for number, line in enumerate(file, 1):
            words = line.partition("#")[0].lower().split()
            for name in words[1:]:
                lines.setdefault((name, words[0]), number)
    return {
        name: {"address": address, "line": lines.get((name.lower(), address))}
        for name, address in zip(names, at_once(lookup, names, seconds))
    }


def listen(address: str, ports: list[int] | None, greeting: str) -> int:
    """Listen as MPI would, on the first free port of a range or else on any, until the agent ends."""
    server = socket.socket()
    for port in range(ports[0], ports[1] + 1) if ports else [0]:
        with contextlib.suppress(OSError):
            server.bind((address, port))
            break
    else:
        raise OSError(f"cannot listen on {address}, ports {ports or 'any'}")
    server.listen(256)
    threading.Thread(target=_accept, args=(server, greeting), daemon=True).start()
    _servers.append(server)
    return int(server.getsockname()[1])


def stop_listening() -> None:
    """Give the ports back before MPI wants them."""
    while _servers:
        with _servers.pop() as server, contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)


def dial(calls: list[dict[str, Any]], seconds: float) -> list[Any]:
    """For each listener, `ok`, or how far the call got and the errno that stopped it."""
    return at_once(lambda call: _dial(call, seconds), calls, 3 * seconds + 1)


def ssh(names: list[str], seconds: float) -> list[Any]:
    """The exit code and output of logging in to each host as the launcher would, with nobody to answer a prompt."""
    options = ["-x", "-oBatchMode=yes", f"-oConnectTimeout={int(seconds)}", "-oUpdateHostKeys=no"]
    return at_once(lambda name: run(["ssh", *options, "--", name, "true"], seconds + 2), names, seconds + 3)


def _accept(server: socket.socket, greeting: str) -> None:
    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=_count, args=(server.accept()[0], greeting), daemon=True).start()


def _count(connection: socket.socket, greeting: str) -> None:
    """Greet, then acknowledge each line."""
    with contextlib.suppress(OSError), connection:
        connection.settimeout(60)
        connection.sendall(f"{greeting}\n".encode())
        reader = connection.makefile("rb")
        for line in iter(lambda: reader.readline(LARGE), b""):
            connection.sendall(b"%d\n" % line.count(b"x"))


def _dial(call: dict[str, Any], seconds: float) -> dict[str, Any]:
    stage, error = _exchange(call, LARGE, seconds)
    if stage == "send" and error == "ETIMEDOUT" and not _exchange(call, SMALL, seconds)[1]:
        stage = "large"
    if stage == "connect" and not _has_path(call["address"]):
        stage = "route"
    return {"stage": stage, "error": error}


def _exchange(call: dict[str, Any], piece: int, seconds: float) -> tuple[str, str]:
    """Send LARGE bytes, a piece at a time."""
    stage = "connect"
    try:
        with socket.create_connection((call["address"], call["port"]), seconds) as connection:
            stage, reader = "send", connection.makefile("rb")
            if reader.readline(300) != f"{call['greeting']}\n".encode():
                return stage, "another program answered"
            deadline = time.monotonic() + seconds
            for _ in range(LARGE // piece):
                connection.sendall(b"x" * (piece - 1) + b"\n")
                if reader.readline(20) != b"%d\n" % (piece - 1):
                    return stage, "the data did not arrive whole"
                if time.monotonic() > deadline:  # slow, but it flows
                    break
    except OSError as error:
        return stage, error_name(error)
    return "ok", ""


def _has_path(address: str) -> bool:
    """Whether there is a route, and an answer to ARP: a firewall leaves both alone."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))  # looks the route up and sends nothing
    except OSError:
        return False
    return not re.search(rf"(?m)^{re.escape(address)} +\S+ +0x0 ", text("/proc/net/arp"))
