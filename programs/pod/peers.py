"""Whether this worker can reach the others in its TF_CONFIG: by name, then by TCP. Tries for SECONDS."""

from __future__ import annotations

import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from .. import emit


def main(arguments: list[str]) -> None:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        cluster, task = config["cluster"], config["task"]
        addresses = [address for role in sorted(cluster) for address in cluster[role]]
        if task["type"] == "evaluator":  # it trains with nobody, and is in nobody's list
            emit("evaluator")
            return
        own = cluster[task["type"]][task["index"]]
    except (ValueError, LookupError, TypeError) as error:
        report([], "", {}, f"{type(error).__name__}: {error}")
        return
    deadline = time.monotonic() + float(arguments[0])
    while True:
        errors = unreachable([address for address in addresses if address != own])
        if not errors or time.monotonic() > deadline:
            break
        time.sleep(1)
    report(addresses, own, errors)


def report(addresses: list[str], own: str, errors: dict[str, str], invalid: str = "") -> None:
    proxy = next((name for name in ("grpc_proxy", "https_proxy", "http_proxy") if os.environ.get(name)), "")
    emit(
        "peers",
        pod=socket.gethostname(),
        addresses=addresses,
        own=own,
        errors=errors,
        invalid=invalid,
        proxy=proxy,  # its name alone: the value may hold a password
        no_proxy=os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy", ""),  # noqa: SIM112 (as gRPC spells them)
    )


def unreachable(addresses: list[str]) -> dict[str, str]:
    with ThreadPoolExecutor(32) as pool:
        return {address: error for address, error in zip(addresses, pool.map(dial, addresses)) if error}


def dial(address: str) -> str:
    try:
        parts = urlsplit(f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 0), 3).close()
    except socket.gaierror:
        return "its name does not resolve"
    except (OSError, ValueError) as error:
        return str(error)
    return ""
