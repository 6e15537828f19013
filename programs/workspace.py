"""The scratch folder in which a host's agent and the ranks on that host meet."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import socket
import sys
from pathlib import Path


def host_folder(bundle: Path) -> Path:
    """This host's folder beside the bundle. Hosts may share /tmp, so its name tells them apart."""
    network = Path("/proc/self/ns/net")
    return bundle.parent / f"{socket.gethostname()}-{network.stat().st_ino if network.exists() else 0}"


def join_job() -> None:
    """Take this host's settings for the current job, where an agent has left some."""
    job = host_folder(Path(sys.argv[0])) / "job"
    if not job.is_dir():
        return
    os.environ.update(json.loads((job / "environment.json").read_text()), CLUSTERPROOF_RECORDS=str(job))
    # A hung rank is ended with SIGTERM, and leaves behind where it stood.
    stack = os.open(job / f"{os.getpid()}.stack", os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGTERM, stack, all_threads=False, chain=True)
