"""Runs COMMAND beside a real Spark cluster of two workers, then removes the cluster.

COMMAND gets SPARK_MASTER and the other variables that `validate --spark` needs, the credentials of the lab's S3 and
Azure stores, and LAB_MOUNT: where the executors see the FUSE file system whose folders fail chosen operations.
"""

import argparse
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests import labs
from tests.spark.lab import cluster


@contextmanager
def variables():
    with tempfile.TemporaryDirectory(prefix="spark-lab-") as folder, cluster.running(Path(folder)) as lab:
        own = {"SPARK_MASTER": cluster.MASTER, "LAB_MOUNT": str(lab.mount)}
        pythons = dict.fromkeys(["PYSPARK_PYTHON", "PYSPARK_DRIVER_PYTHON"], str(lab.python))
        yield lab.sandbox.environment | lab.environment | pythons | own


parser = argparse.ArgumentParser(prog="python -m tests.spark.lab", description=__doc__)
parser.add_argument("command", nargs="+", metavar="COMMAND")
labs.enter(variables(), parser.parse_args().command)
