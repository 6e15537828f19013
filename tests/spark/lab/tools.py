"""Fetches what the lab runs into the cache, keyed by its pins."""

import sys
from pathlib import Path

from tests.labs import cached, from_conda, from_debian, run

REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def runtime():
    """A Python with the default Databricks runtime's Spark and TensorFlow."""

    def build(folder):
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--quiet", "--no-deps", "--no-compile", "-r", REQUIREMENTS)
        # Compiles only the modules that are used, which is a fraction of those installed.
        run(folder / "bin/python", "-E", "-c", "import adlfs, keras, pyspark.sql, s3fs, tensorflow")

    return cached("spark-runtime", REQUIREMENTS.read_text() + sys.version, build) / "bin/python"


def seaweedfs():
    return from_conda("seaweedfs", "seaweedfs=4.18") / "bin/weed"


def azurite():
    pin = "azurite@3.37.0"
    command = ["npm", "install", "--silent", "--no-audit", "--no-fund", "--ignore-scripts", pin]
    return cached("azurite", pin, lambda folder: run(*command, "--prefix", folder)) / "node_modules/.bin/azurite-blob"


def fashion_mnist():
    return from_debian("fashion-mnist", "dataset-fashion-mnist") / "usr/share/datasets/fashion-mnist"
