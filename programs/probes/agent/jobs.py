"""Starts a job, reports its state, and cleans up after it."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import py_compile
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
import zipfile
from functools import lru_cache
from pathlib import Path
from py_compile import PycInvalidationMode
from typing import Any

from ...runtime import leftovers, tools
from ...runtime.records import KILLED, PROGRESS, RAISED, parse
from ...runtime.redaction import redact
from ...runtime.workspace import identity

KEPT_OUTPUT = 100_000
_IN_EVERY_JOB = re.compile(
    r"programs/(runtime/(?!libmpi)\w+|probes/(?!agent|storage|tfrecord)[\w/]+|(frameworks/)?__init__)\.py"
)
_closing = threading.Event()
_stopping = threading.Event()
_starting = threading.Lock()


def install(path: str, content: str) -> None:
    """Write the bundle to `path`, with bytecode for the modules that every job imports."""
    partial = Path(f"{path}.{identity()}.{os.getpid()}")  # hosts may share /tmp, and one host may have two names
    partial.write_bytes(base64.b64decode(content))
    with zipfile.ZipFile(partial, "a") as archive:
        for name in filter(_IN_EVERY_JOB.fullmatch, archive.namelist()):
            archive.writestr(f"{name}c", _bytecode(name, archive.read(name), partial.parent))
    partial.replace(path)


@lru_cache(maxsize=None)
def _bytecode(name: str, source: bytes, scratch: Path) -> bytes:
    """Compile a module to a .pyc, since Python caches none for a zip. Another version of Python ignores it."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        module, compiled = Path(folder, "module.py"), Path(folder, "module.pyc")
        module.write_bytes(source)
        py_compile.compile(str(module), str(compiled), name, invalidation_mode=PycInvalidationMode.UNCHECKED_HASH)
        return compiled.read_bytes()


def prepare(folder: str, environment: dict[str, str | None]) -> None:
    job = Path(folder, identity())
    shutil.rmtree(job, ignore_errors=True)
    job.mkdir()
    _stopping.clear()
    leftovers.note_existing()
    (job / "environment.json").write_text(json.dumps(environment))


def run(folder: str, command: list[str], machinefile: str, env: dict[str, str | None]) -> dict[str, Any]:
    """Run the launcher until it ends or `stop` is called. In `env`, None unsets a variable."""
    log = Path(folder, "output")
    Path(folder, "machinefile").write_text(machinefile)
    environment = {name: value for name, value in {**os.environ, **env}.items() if value is not None}
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(log.open("wb"))
        with _starting:
            if _closing.is_set():
                raise RuntimeError("the run is over")
            process = stack.enter_context(tools.started(command, stdout=output, cwd=folder, env=environment))
        while process.poll() is None and not _stopping.is_set():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        # Read the output before ending a hung job: what the launcher prints after that is only noise.
        result = {"code": process.poll(), "output": redact(_head_and_tail(log)), "marks": _proxy_marks(folder)}
        sweep(folder, ranks_only=True)
    return result


def stop() -> None:
    _stopping.set()


def look(folder: str) -> dict[str, Any]:
    """The job's state on this host: the size of its output, its last stage, and whether a rank has failed."""
    job, log = Path(folder, identity()), Path(folder, "output")
    said = _records(job)
    records = parse(said)
    return {
        "said": len(said) + (log.stat().st_size if log.exists() else 0),
        "progress": PROGRESS.of(records)[-1:],
        "failed": bool(RAISED.of(records) or KILLED.of(records)),
        "frozen": sorted(filter(None, map(_why_frozen, _ranks(job)))),
    }


def collect(folder: str, marks: list[str]) -> dict[str, Any]:
    """End what is left of the job on this host, and return what its ranks recorded."""
    sweep(folder, marks=marks)
    job = Path(folder, identity())
    stacks = [stack for stack in map(tools.text, job.glob("*.stack")) if stack]
    return {"records": _records(job), "stacks": stacks}


def sweep(folder: str, marks: list[str] | None = None, final: bool = False, ranks_only: bool = False) -> None:
    """Kill this user's processes whose arguments contain the run's random folder or one of the `marks`."""
    if final:
        with _starting:
            _closing.set()
        for process in list(tools.running):
            tools.end(process)
    wanted = [f"{folder}/", *(marks or [])]
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + 1
        for pid, command in _processes(wanted).items():
            if not (ranks_only and "/machinefile\0" in command):
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
        while _processes(wanted) and time.monotonic() < deadline:
            time.sleep(0.02)
    if not ranks_only:
        leftovers.remove()


def _head_and_tail(log: Path) -> str:
    with log.open("rb") as file:
        kept = file.read(KEPT_OUTPUT)
        file.seek(max(len(kept), log.stat().st_size - KEPT_OUTPUT))
        return (kept + file.read(KEPT_OUTPUT)).decode(errors="replace")


def _records(job: Path) -> str:
    return "\n".join(map(tools.text, sorted(job.glob("*.records"))))


def _ranks(job: Path) -> list[str]:
    return [file.stem for file in job.glob("*.rank")]


def _why_frozen(pid: str) -> str:
    """Why a process cannot run, or an empty string if it can."""
    state = tools.text(f"/proc/{pid}/stat").rpartition(") ")[2][:1]
    groups = re.findall(r"(?m)^0::/(.*)", tools.text(f"/proc/{pid}/cgroup"))
    if any("frozen 1" in tools.text(f"/sys/fs/cgroup/{group}/cgroup.events") for group in groups):
        return "frozen with its cgroup"
    return {"T": "stopped by a signal", "t": "held by a debugger", "D": "waiting for a disk or a mount"}.get(state, "")


def _proxy_marks(folder: str) -> list[str]:
    """The --control-port arguments of this job's proxies, which identify them on hosts where no rank started."""
    launchers = {str(pid) for pid in _processes([f"{folder}/"])}
    marks = set()
    for pid, command in _processes(["--control-port\0"]).items():
        fields = tools.text(f"/proc/{pid}/stat").rpartition(") ")[2].split()  # the state, the parent's pid, ...
        if len(fields) > 1 and fields[1] in launchers:
            marks.add("--control-port\0" + command.partition("--control-port\0")[2].partition("\0")[0] + "\0")
    return sorted(marks)


def _processes(marks: list[str]) -> dict[int, str]:
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if entry.stat().st_uid == os.geteuid():
                command = (entry / "cmdline").read_text(errors="replace")
                if any(mark in command for mark in marks):
                    found[int(entry.name)] = command
    return found
