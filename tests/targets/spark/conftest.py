import os

import pytest

from tests.frameworks import pytorch
from tests.labs import need
from tests.spark.lab import cluster, tools
from tests.support import report_of
from tests.targets.spark.standin import databricks


@pytest.fixture(autouse=True)
def no_real_workspace(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("DATABRICKS_", "ARM_", "PYSPARK_")):
            monkeypatch.delenv(name)


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    need("java", root=True)
    tools.fashion_mnist()  # while there is still a network
    pytorch.environment()
    with cluster.running(tmp_path_factory.mktemp("spark")) as spark:
        yield spark


@pytest.fixture
def workspace(lab, tmp_path):
    with databricks(tmp_path, lab.execute) as service:
        yield service


@pytest.fixture
def validate(workspace):
    """`clusterproof validate` through the real SDK and the stand-in, on the lab's Spark."""

    def run(*arguments):
        report = report_of("validate", "--databricks", "lab", *arguments, env=workspace.environment)
        assert not workspace.workspace, "the driver script was left behind"
        return report

    return run
