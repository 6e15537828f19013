"""Answers the controller's probes over standard input and output, with the standard library alone.

When the controller exits or is lost, the agent ends the run's processes on this host and removes its files.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from ...runtime.records import MARKER
from ...supervisor import claims, store
from . import account, compilers, host, jobs, network, origins, share, slurm, software

_MODULES = (account, claims, compilers, host, jobs, network, origins, share, slurm, software, store)
PROBES = {module.__name__.rpartition(".")[2]: module for module in _MODULES}
SILENCE_SECONDS = 90  # the controller sends a heartbeat far more often
_replying = threading.Lock()


def serve(folder: Path) -> None:
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, signal.default_int_handler)
    threading.stack_size(1 << 19)  # the usual 8 MiB would soon exceed a user's limit on address space
    try:
        reply({"id": 0, "result": None})
        signal.alarm(SILENCE_SECONDS)
        for line in sys.stdin.buffer:
            signal.alarm(SILENCE_SECONDS)
            if line.strip():
                # Each probe gets a thread, because one may block forever, as on a dead mount.
                threading.Thread(target=answer, args=(json.loads(line),), daemon=True).start()
    finally:
        for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGALRM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        jobs.sweep(str(folder), final=True)
        slurm.release()
        cleanup = threading.Thread(target=share.tidy, daemon=True)
        cleanup.start()
        cleanup.join(2)
        for _ in range(10):  # a probe that is still running may add a file
            shutil.rmtree(folder, ignore_errors=True)
            if not folder.exists():
                break
            time.sleep(0.05)
        os._exit(0)


def answer(request: dict[str, Any]) -> None:
    module, _, function = request["probe"].partition(".")
    try:
        reply({"id": request["id"], "result": getattr(PROBES[module], function)(**request["arguments"])})
    except Exception as error:
        reply({"id": request["id"], "error": f"{type(error).__name__}: {error}"})


def reply(message: dict[str, Any]) -> None:
    with _replying, contextlib.suppress(OSError):
        print(f"\n{MARKER}{json.dumps(message)}", flush=True)
