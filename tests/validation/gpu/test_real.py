"""What needs a real card: `make test-gpu`."""

import os
import subprocess

import pytest

from tests.support import metrics, named, report_of

pytestmark = [pytest.mark.lab, pytest.mark.timeout(3600)]
ENVIRONMENT = {"PATH": os.environ["PATH"]}  # from before the stand-in is put on it


@pytest.fixture(scope="module")
def uuids():
    try:
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return sorted(subprocess.check_output(command, text=True, env=ENVIRONMENT, timeout=60).split())
    except (OSError, subprocess.SubprocessError):
        pytest.skip("this needs an NVIDIA GPU and its driver")


@pytest.fixture(scope="module")
def report(uuids):
    python = os.environ.get("GPU_PYTHON") or pytest.skip("run this by `make test-gpu`")
    flags = [f"--gpus={len(uuids)}", "--soak=10"]
    return report_of("validate", "--local", "--python", python, *flags, env=ENVIRONMENT, timeout=3000)


def test_every_card_is_read_computes_and_trains(report, uuids):
    assert report["verdict"] == "pass"
    for check in ("gpu.health", "gpu.compute", "training"):
        assert sorted(gpu["uuid"] for gpu in metrics(report, check)["gpus"]) == uuids
    assert metrics(report, "training")["devices"] == ["GPU"]


def test_a_healthy_card_is_above_its_floors_and_under_its_peaks(report):
    assert not named(report)
    for gpu in metrics(report, "gpu.compute")["gpus"]:
        assert gpu["memory_tested_percent"] > 75
        assert gpu["expected"]["memory_gb_s"]["floor"] < gpu["memory_gb_s"] < gpu["expected"]["memory_gb_s"]["peak"]


def test_nccl_carries_the_collectives_and_training(report, uuids):
    if len(uuids) < 2:
        pytest.skip("NCCL needs two GPUs")
    assert metrics(report, "mpi.collectives")["gpus"]["nccl"]["transports"]
    assert metrics(report, "training")["nccl"]["version"]
