"""Tries a data loader with worker processes, as most PyTorch jobs have. They hand batches over in /dev/shm."""

from __future__ import annotations

import shutil
from typing import Any

from ..frameworks import Framework
from ..runtime import team
from ..runtime.records import PROGRESS, host
from ..runtime.redaction import redact
from .records import LOADER, Loader

BATCH_BYTES = 32 * 3 * 224 * 224 * 4  # 32 images of ImageNet's size
BATCHES = 6  # two workers fetch two ahead each, and the loop holds two more for a moment


def try_loader(framework: Framework) -> None:
    take = framework.data_loader()
    if not take:
        return
    PROGRESS.emit({"stage": "loading batches in worker processes"})
    space = shutil.disk_usage("/dev/shm")
    places: list[list[Any]] = team.allgather([host(), team.local_rank()])
    # Pods on one node each have their own /dev/shm, and each count their ranks from 0.
    sharing = 1 + max(local_rank for name, local_rank in places if name == host())
    result = Loader(needed=sharing * BATCHES * BATCH_BYTES, free=space.free, total=space.total, error="")
    if result["needed"] <= space.free:  # filling it would harm whatever else runs here
        try:
            take(BATCHES, BATCH_BYTES)
        except (OSError, RuntimeError) as error:
            result["error"] = redact(f"{type(error).__name__}: {error}")[-2000:]
    LOADER.emit(result)
