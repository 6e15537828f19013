"""The rows that need no lab."""

import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from math import inf
from pathlib import Path

import numpy as np
from clusterproof.programs.runtime.records import parse
from clusterproof.programs.storage import open_store
from clusterproof.programs.training.dataset import bundled_sample
from clusterproof.programs.training.records import TRAINING

from benchmarks.row import BIN, HERE, Row, output, seconds
from clusterproof.data.verify import verify
from clusterproof.launch.bundle import bundle

DDP_STEP = """
import torch
torch.distributed.init_process_group("gloo")
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))(torch.ones(8)).backward()
torch.distributed.destroy_process_group()
"""


def startup() -> Iterator[Row]:
    yield Row(
        "startup",
        "s",
        lambda: seconds(BIN / "clusterproof", "--help"),
        lambda: seconds(sys.executable, "-c", "import typer, rich.console"),
        (0, 2),
        runs=11,
    )


def training() -> Iterator[Row]:
    def speed(printed: str) -> float:
        return float(min(worker["steps_per_second"] for worker in TRAINING.of(parse(printed))))

    def under_the_strategy() -> float:
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            workers = " ".join(f"127.0.0.1:{free.getsockname()[1]}" for free in (one, other))
        team = os.environ | {"CLUSTERPROOF_WORKERS": workers, "CLUSTERPROOF_SIZE": "2"}
        with ThreadPoolExecutor() as pool:
            return speed("".join(pool.map(lambda rank: output(*program, env=team | {"CLUSTERPROOF_RANK": rank}), "01")))

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "programs.pyz").write_bytes(bundle(["training"]))
        program = (sys.executable, f"{folder}/programs.pyz", "training")
        over_mpi = ("env", "CLUSTERPROOF_TEAM=mpi", BIN / "mpiexec", "-n", "2", *program)
        yield Row(
            "training", "steps/s", lambda: speed(output(*over_mpi)), under_the_strategy, (1.5, inf), warm_up=False
        )


def run_torch() -> Iterator[Row]:
    find = "from tests.frameworks import pytorch; print(pytorch.python())"
    with tempfile.TemporaryDirectory() as name:
        folder, python = Path(name), output(sys.executable, "-c", find, cwd=HERE.parent).split()[-1]
        (folder / "step.py").write_text(DDP_STEP)
        ours = (BIN / "clusterproof", "run", "--local", "--python", python, "--mpiexec", BIN / "mpiexec", "--workers=4")
        theirs = (python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=4", "step.py")
        yield Row(
            "run-torch",
            "s",
            lambda: seconds("env", f"HOME={folder}/.clusterproof", *ours, "--", "python", "step.py", cwd=folder),
            lambda: seconds(*theirs, cwd=folder),
            (0, 1),
        )


def tfrecord_verify() -> Iterator[Row]:
    import tensorflow as tf

    with tempfile.TemporaryDirectory() as folder:
        images, labels = (np.concatenate([part] * 12) for part in bundled_sample())
        for name, array in (("train-images-idx3-ubyte", images), ("train-labels-idx1-ubyte", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            Path(folder, name).write_bytes(header + array.tobytes())
        output(BIN / "clusterproof", "data", "convert", folder, f"{folder}/records")
        shards = sorted(Path(folder, "records").rglob("*.tfrecord*"))
        megabytes = sum(shard.stat().st_size for shard in shards) / 1e6

        def ours() -> float:
            start = time.perf_counter()
            verify(open_store(f"{folder}/records"))
            return megabytes / (time.perf_counter() - start)

        def tensorflow() -> float:
            start = time.perf_counter()
            assert sum(1 for _ in tf.data.TFRecordDataset(list(map(str, shards)))) == 60_000
            return megabytes / (time.perf_counter() - start)

        yield Row("tfrecord-verify", "MB/s", ours, tensorflow, (2, inf))


def controller() -> None:
    """Each size in a process of its own, so that its peak memory is its own."""
    for hosts in (100, 1000):
        print(output(sys.executable, "-m", "benchmarks.simulated", str(hosts), cwd=HERE.parent), end="")


GROUPS = {
    ("startup",): startup,
    ("run-torch",): run_torch,
    ("training",): training,
    ("tfrecord-verify",): tfrecord_verify,
}
