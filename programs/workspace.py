"""The scratch folder in which a host's agent and the ranks on that host meet."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import socket
import sys
from pathlib import Path


def identity() -> str:
    """Tells apart hosts that share a kernel, and perhaps /tmp."""
    network = Path("/proc/self/ns/net")
    return f"{socket.gethostname()}-{network.stat().st_ino if network.exists() else 0}"


def join_job() -> None:
    """Take this host's settings for the current job, where an agent has left some beside the bundle."""
    job = Path(sys.argv[0]).parent / identity()
    if not job.is_dir():
        return
    os.environ["CLUSTERPROOF_RECORDS"] = str(job)
    for name, value in json.loads((job / "environment.json").read_text()).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    # A hung rank is ended with SIGTERM, and leaves behind where it stood.
    stack = os.open(job / f"{os.getpid()}.stack", os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGTERM, stack, all_threads=False, chain=True)
