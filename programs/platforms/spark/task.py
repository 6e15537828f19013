"""One barrier task: runs a plan's program in fresh processes, in step with the other tasks.

A team must be a process's first use of its framework, and Spark reuses its Python workers.
"""

from __future__ import annotations

import ctypes
import io
import json
import os
import platform
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Iterator, NamedTuple, TypedDict

from ... import frameworks
from ...probes.gpu import smi
from ...runtime.records import Record, parse, without_records
from ...runtime.redaction import redact
from ...runtime.watch import Silence, State, watch
from .records import Executor, Exit

POLL_SECONDS = 3
KEPT_OUTPUT = 2_000_000  # Databricks returns only 5 MB of a run's output in any case


class Plan(TypedDict, total=False):
    census: dict[str, Any]  # count the executors, and then run a stage with no command
    tasks: int
    command: list[str]
    team: bool
    gpus: dict[str, int] | int  # one process for each GPU, of which each host has this many
    silence: list[float]  # the arguments of Silence
    supervisor: dict[str, Any]  # instead of the command, run a job's supervisor with these settings
    volumes: list[str]  # folders that the driver looks for, in case the tasks cannot open them
    files: dict[str, str]  # in base64, to be added to the bundle


class Child(NamedTuple):
    process: subprocess.Popen[bytes]
    log: Path
    silence: Silence

    def state(self) -> State:
        if self.process.poll() is not None:
            return "failed" if self.process.returncode else "done"
        return "silent" if self.silence.has_timed_out(f"{self.log.stat().st_size}\n{_tail(self.log)}") else "running"


def run(bundle: bytes, plan: Plan) -> Iterator[Record]:
    from pyspark import BarrierTaskContext

    context = BarrierTaskContext.get()
    rank, addresses = context.partitionId(), [info.address for info in context.getTaskInfos()]
    given = list(context.resources()["gpu"].addresses) if "gpu" in context.resources() else []
    host = socket.gethostname()
    yield Executor(
        kind="executor",
        host=host,
        address=addresses[rank],
        python=platform.python_version(),
        interpreter=sys.executable,
        frameworks=frameworks.installed(),
        gpus=given,
        host_gpus=0 if plan["command"] else smi.count(),
    )
    if not plan["command"]:
        return
    local_ranks = seats(plan["gpus"], context.allGather(host), rank, len(given)) if plan.get("gpus") else range(1)
    if "supervisor" in plan:
        own = {"name": str(rank), "ranks": len(local_ranks), "address": addresses[rank].rpartition(":")[0]}
        environment = {**os.environ, **_devices(given), "CLUSTERPROOF_RANK": str(rank)}
        environment["CLUSTERPROOF_CONTACT"] = json.dumps({**plan["supervisor"], **own})
        script = zipfile.ZipFile(io.BytesIO(bundle)).read("programs/supervisor/bootstrap.py")
        # If Spark kills this task, the supervisor still gives the ranks their time to save.
        done = subprocess.run([sys.executable, "-"], input=script, env=environment, stderr=subprocess.PIPE)
        output = done.stderr.decode(errors="replace")[-2000:]
        yield Exit(kind="exit", host=host, address=addresses[rank], code=done.returncode, hung=False, output=output)
        return
    with ExitStack() as stack:
        # Spark removes its local directories even when it has killed this task.
        parent = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0]
        usable_parent = parent if os.access(parent, os.W_OK) else None
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="clusterproof-", dir=usable_parent)))
        (folder / "programs.pyz").write_bytes(bundle)
        listeners = [stack.enter_context(socket.create_server(("", 0), backlog=4096)) for _ in local_ranks]
        places = _rank_variables(context, addresses[rank].rpartition(":")[0], listeners, plan["team"])
        children = []
        for local_rank, listener, place in zip(local_ranks, listeners, places):
            environment = {**os.environ, **place, **_devices(given), "CLUSTERPROOF_LOCAL_RANK": str(local_rank)}
            log = folder / f"output-{local_rank}"
            process = stack.enter_context(_start(log, plan["command"], environment, listener))
            stack.callback(process.kill)
            children.append(Child(process, log, Silence(*plan["silence"])))
        hung = watch(lambda: _states_of_all(context, children))
        ended = [(child.process.pid, child.process.poll(), _tail(child.log)) for child in children]
    for pid, code, output in ended:
        emitted = parse(output)
        progress = [record for record in emitted if record["kind"] == "progress"]
        yield from [*progress[-1:], *(record for record in emitted if record["kind"] != "progress")]
        last_lines = "\n".join(redact(line)[:1000] for line in without_records(output).splitlines()[-60:])
        yield Exit(kind="exit", host=host, pid=pid, address=addresses[rank], code=code, hung=hung, output=last_lines)


def seats(gpus: dict[str, int] | int, hosts: list[str], task: int, given: int) -> range:
    """The local ranks that a task starts, one per GPU. If Spark assigns none, a host's tasks divide its GPUs."""
    if isinstance(gpus, int) and given:
        return range(given)
    count = gpus if isinstance(gpus, int) else gpus.get(hosts[task], 0)
    share = range(hosts[:task].count(hosts[task]), count, hosts.count(hosts[task]))
    return range(min(given, len(share))) if given else share


def _devices(given: list[str]) -> dict[str, str]:
    """CUDA_VISIBLE_DEVICES for this task. Spark's GPU addresses are indexes into the executor's visible devices."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    usable = visible[0] and all(gpu.isdigit() and int(gpu) < len(visible) for gpu in given)
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible[int(gpu)] if usable else gpu for gpu in given)} if given else {}


def _rank_variables(context: Any, address: str, listeners: list[socket.socket], team: bool) -> Iterator[dict[str, str]]:
    """For each of this task's processes, the variables that tell it its rank and its peers."""
    with ExitStack() as stack:  # the framework's ports are held until all are known, so that nothing else takes them
        pairs = [(listener, stack.enter_context(socket.create_server(("", 0)))) for listener in listeners]
        own = [[f"{address}:{one.getsockname()[1]}" for one in pair] for pair in pairs]
        by_task = list(map(json.loads, context.allGather(json.dumps(own))))
    everyone = [pair for pairs in by_task for pair in pairs]
    for rank, listener in enumerate(listeners, sum(map(len, by_task[: context.partitionId()]))):
        place = {"CLUSTERPROOF_RANK": str(rank), "CLUSTERPROOF_SIZE": str(len(everyone))}
        if team:
            meeting, training = zip(*everyone)
            place.update(CLUSTERPROOF_WORKERS=" ".join(training), CLUSTERPROOF_PEERS=" ".join(meeting))
            place["CLUSTERPROOF_LISTENER"] = str(listener.fileno())
        yield place


def _start(log: Path, command: list[str], env: dict[str, str], listener: socket.socket) -> subprocess.Popen[bytes]:
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    with log.open("wb") as output:
        return subprocess.Popen(
            [sys.executable, str(log.parent / "programs.pyz"), *command],
            cwd=log.parent,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            # PR_SET_PDEATHSIG: Spark cancels a task by killing its worker, and the child must go with it.
            preexec_fn=(lambda: prctl(1, signal.SIGKILL)) if prctl else None,
        )


def _states_of_all(context: Any, children: list[Child]) -> Any:
    """The state of every task's children. All tasks get the same answer, so they stop together."""
    deadline = time.monotonic() + POLL_SECONDS
    while time.monotonic() < deadline and any(child.process.poll() is None for child in children):
        time.sleep(0.05)
    return " ".join(context.allGather(" ".join(child.state() for child in children))).split()


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - KEPT_OUTPUT))
        return file.read().decode(errors="replace")
