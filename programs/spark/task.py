"""One barrier task: runs a plan's program in a fresh process, in step with the other tasks.

A strategy must be a process's first use of TensorFlow, and Spark reuses its Python workers.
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
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Iterator, TypedDict

from .. import gpus
from ..records import Executor, Exit, Record, parse, without_records
from ..redaction import redact
from ..silence import Silence

POLL_SECONDS = 3
KEPT_OUTPUT = 2_000_000  # Databricks returns only 5 MB of a run's output in any case


class Plan(TypedDict, total=False):
    census: dict[str, Any]  # count the executors, and then run a stage with no command
    tasks: int
    command: list[str]
    team: bool
    silence: list[float]  # the arguments of Silence
    files: dict[str, str]  # in base64, to be added to the bundle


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
        tensorflow=bool(find_spec("tensorflow")),
        gpus=given,
        host_gpus=0 if plan["command"] else gpus.count(),
    )
    if not plan["command"]:
        return

    environment = {**os.environ, "CLUSTERPROOF_RANK": str(rank), "CLUSTERPROOF_SIZE": str(len(addresses))}
    if given:  # Spark's addresses count within the devices that the executor was given
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        usable = visible[0] and all(gpu.isdigit() and int(gpu) < len(visible) for gpu in given)
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible[int(gpu)] if usable else gpu for gpu in given)
    with ExitStack() as stack:
        # Spark removes its local directories even when it has killed this task.
        parent = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0]
        usable_parent = parent if os.access(parent, os.W_OK) else None
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="clusterproof-", dir=usable_parent)))
        (folder / "programs.pyz").write_bytes(bundle)
        listener = stack.enter_context(socket.create_server(("", 0), backlog=4096))
        with socket.create_server(("", 0)) as held:  # until the program starts, so that nothing else takes the port
            own = [f"{addresses[rank].rpartition(':')[0]}:{one.getsockname()[1]}" for one in (listener, held)]
            meeting, training = zip(*map(json.loads, context.allGather(json.dumps(own))))
        if plan["team"]:
            config = {"cluster": {"worker": training}, "task": {"type": "worker", "index": rank}}
            environment.update(TF_CONFIG=json.dumps(config), CLUSTERPROOF_PEERS=" ".join(meeting))
            environment["CLUSTERPROOF_LISTENER"] = str(listener.fileno())
        child = _start(folder, plan["command"], environment, listener)
        try:
            hung = _hangs(context, child, folder / "output", Silence(*plan["silence"]))
        finally:
            code = child.poll()
            child.kill()
            child.wait()
        output = _tail(folder / "output")
    emitted = parse(output)
    progress = [record for record in emitted if record["kind"] == "progress"]
    yield from [*progress[-1:], *(record for record in emitted if record["kind"] != "progress")]
    said = "\n".join(redact(line)[:1000] for line in without_records(output).splitlines()[-60:])
    yield Exit(kind="exit", host=host, pid=child.pid, code=code, hung=hung, output=said)


def _start(folder: Path, command: list[str], env: dict[str, str], listener: socket.socket) -> subprocess.Popen[bytes]:
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    with (folder / "output").open("wb") as output:
        return subprocess.Popen(
            [sys.executable, str(folder / "programs.pyz"), *command],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            # PR_SET_PDEATHSIG: Spark cancels a task by killing its worker, and the child must go with it.
            preexec_fn=(lambda: prctl(1, signal.SIGKILL)) if prctl else None,
        )


def _hangs(context: Any, child: subprocess.Popen[bytes], log: Path, silence: Silence) -> bool:
    """Wait until one task's child has failed, or each has ended or gone silent. All tasks get the same answer."""
    while True:
        try:
            state = "failed" if child.wait(POLL_SECONDS) else "done"
        except subprocess.TimeoutExpired:
            state = "silent" if silence.has_run_out(f"{log.stat().st_size}\n{_tail(log)}") else "running"
        states = context.allGather(state)
        if "failed" in states or "running" not in states:
            return "failed" not in states and "silent" in states


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - KEPT_OUTPUT))
        return file.read().decode(errors="replace")
