"""One barrier task: runs a plan's commands in step with the other tasks, each in a fresh process.

A strategy must be a process's first use of TensorFlow, and Spark reuses its Python workers. This module travels to
the executors by value, so its functions use only the standard library, pyspark and `redaction`.
"""

from __future__ import annotations

import ctypes
import json
import os
import platform
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Iterator

from .. import MARKER
from ..redaction import redact

POLL_SECONDS = 3
CLEAN_UP_SECONDS = 30


def run(bundle: bytes, plan: dict[str, Any], _partition: object) -> Iterator[dict[str, Any]]:
    from pyspark import BarrierTaskContext

    context = BarrierTaskContext.get()
    rank, addresses = context.partitionId(), [info.address for info in context.getTaskInfos()]
    gpus = list(context.resources()["gpu"].addresses) if "gpu" in context.resources() else []
    identity = {"host": socket.gethostname(), "task": rank}
    software = {"python": platform.python_version(), "interpreter": sys.executable}
    software["tensorflow"] = "yes" if find_spec("tensorflow") else ""
    yield {"kind": "executor", **identity, **software, "address": addresses[rank], "gpus": gpus}
    if not plan["commands"]:
        return

    environment = {**os.environ, "CLUSTERPROOF_RANK": str(rank), "CLUSTERPROOF_SIZE": str(len(addresses))}
    if gpus:  # Spark's addresses count within the devices that the executor was given
        given = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        usable = given[0] and all(gpu.isdigit() and int(gpu) < len(given) for gpu in gpus)
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(given[int(gpu)] if usable else gpu for gpu in gpus)
    with ExitStack() as stack:
        # Spark removes its local directories even when it has killed this task.
        parent = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0]
        usable_parent = parent if os.access(parent, os.W_OK) else None
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="clusterproof-", dir=usable_parent)))
        (folder / "programs.pyz").write_bytes(bundle)
        if plan.get("clean_up"):
            stack.callback(_clean_up, folder, plan["clean_up"], environment)
        # Each port stays bound until its command starts, so that nothing else takes it. The last one is for knocking.
        holders = [stack.enter_context(socket.create_server(("", 0))) for _ in range(len(plan["commands"]) + 1)]
        offer = json.dumps([identity["host"], [holder.getsockname()[1] for holder in holders]])
        names, ports = zip(*map(json.loads, context.allGather(offer)))
        hosts = [address.rpartition(":")[0] for address in addresses]
        if plan.get("connect"):  # a strategy would wait for a peer behind a firewall, and say nothing
            with ThreadPoolExecutor(32) as pool:
                errors = list(pool.map(knock, hosts, [own[-1] for own in ports]))
            for name, host, error in zip(names, hosts, errors):
                if error:
                    yield {"kind": "unreachable", **identity, "peer": name, "address": host, "error": error}
            if "blocked" in context.allGather("blocked" if any(errors) else "open"):
                return
        for index, command in enumerate(plan["commands"]):
            peers = [f"{host}:{own[index]}" for host, own in zip(hosts, ports)]
            team = {"cluster": {"worker": peers}, "task": {"type": "worker", "index": rank}}
            holders[index].close()
            child = _start(folder, command, {**environment, "TF_CONFIG": json.dumps(team)})
            try:
                ending = _follow(context, child, plan["seconds"])
            finally:
                stopped = child.poll() is None
                child.kill()
                child.wait()
            records, output = _results(folder / "output")
            result = {"kind": "exit", "code": child.returncode, "stopped": stopped, "ending": ending, "output": output}
            for record in [*records, result]:
                yield {**record, **identity, "command": index}
            if ending != "done":
                break


def knock(host: str, port: int) -> str:
    """Why no TCP connection can be made, or "" if one can."""
    try:
        socket.create_connection((host.strip("[]"), port), timeout=10).close()
    except OSError as error:
        return str(error)
    return ""


def _start(folder: Path, command: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    with (folder / "output").open("wb") as output:
        return subprocess.Popen(
            [sys.executable, str(folder / "programs.pyz"), *command],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # PR_SET_PDEATHSIG: Spark cancels a task by killing its worker, and the child must go with it.
            preexec_fn=(lambda: prctl(1, signal.SIGKILL)) if prctl else None,
        )


def _follow(context: Any, child: subprocess.Popen[bytes], seconds: float) -> str:
    """Wait until every task's child is done, or any has failed or is late. All tasks get the same answer."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            state = "failed" if child.wait(POLL_SECONDS) else "done"
        except subprocess.TimeoutExpired:
            state = "late" if time.monotonic() > deadline else "running"
        states = context.allGather(state)
        ending = next(state for state in ("failed", "late", "running", "done") if state in states)
        if ending != "running":
            return ending


def _clean_up(folder: Path, command: list[str], environment: dict[str, str]) -> None:
    child = _start(folder, command, environment)
    with suppress(subprocess.TimeoutExpired):
        child.wait(CLEAN_UP_SECONDS)
    child.kill()


def _results(log: Path) -> tuple[list[dict[str, Any]], str]:
    """A child's records, with only the last of its progress, and the end of whatever else it printed."""
    text = log.read_text(errors="replace")
    records, progress, other = [], [], []
    for line in text.splitlines():
        try:
            record = json.loads(line.partition(MARKER)[2])
        except ValueError:
            other.append(redact(line)[:1000])
            continue
        if record["kind"] == "progress":
            progress = [record]
        else:
            records.append(record)
    return [*progress, *records], "\n".join(other[-40:])
