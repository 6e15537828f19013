"""How many NVIDIA GPUs this host has."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path


def listing(seconds: float) -> str:
    """What `nvidia-smi -L` says, or why it cannot."""
    try:
        done = subprocess.run(["nvidia-smi", "-L"], capture_output=True, errors="replace", timeout=seconds)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (done.stdout + done.stderr).strip()


def device_files() -> list[str]:
    return sorted(path.name for path in Path("/dev").glob("nvidia[0-9]*"))


def count() -> int:
    """A GPU that nvidia-smi cannot reach still has its device file."""
    said = listing(5)
    return len(re.findall(r"(?m)^GPU \d+:", said)) or (len(device_files()) if said else 0)
