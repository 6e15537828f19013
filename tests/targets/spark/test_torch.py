"""Executors whose Python has PyTorch alone, as on Databricks Runtime 19."""

import pytest

from tests.frameworks import pytorch
from tests.spark.lab.cluster import HOSTS, MASTER
from tests.support import metrics, report_of

pytestmark = pytest.mark.lab


def validate(lab, *flags):
    environment = lab.environment | {"PYSPARK_DRIVER_PYTHON": str(lab.python)}
    return report_of(
        "validate", "--spark", MASTER, "--python", pytorch.python(), "--workers=2", *flags, env=environment
    )


@pytest.mark.core
def test_it_is_proven_and_resumes(lab, tmp_path):
    report = validate(lab, "--checkpoint-dir", tmp_path)
    pytorch.assert_proven(report, "spark.collectives", HOSTS)
    assert metrics(report, "training")["first_step"] == 150


@pytest.mark.faults
def test_a_corrupted_gradient_fails(lab):
    with lab.fault(pytorch.WRONG_GRADIENT, ["worker2"]):
        report = validate(lab, "--only=training")
    report["findings"][0]["hosts"].sort()
    pytorch.assert_weights_differ(report, HOSTS)  # of two, either may be the wrong one
