"""Fetches what the lab runs into the cache, keyed by its pins."""

import fcntl
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import CACHE

REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def runtime():
    """A Python with the default Databricks runtime's Spark and TensorFlow."""

    def build(folder):
        _run(sys.executable, "-m", "venv", folder)
        _run(folder / "bin/pip", "install", "--quiet", "--no-deps", "--no-compile", "-r", REQUIREMENTS)
        # Compiles only the modules that are used, which is a fraction of those installed.
        _run(folder / "bin/python", "-E", "-c", "import adlfs, keras, pyspark.sql, s3fs, tensorflow")

    return _cached("spark-runtime", REQUIREMENTS.read_text() + sys.version, build) / "bin/python"


def seaweedfs():
    pin = "seaweedfs=4.18"
    command = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "-c", "conda-forge", pin]
    return _cached("seaweedfs", pin, lambda folder: _run(*command, "-p", folder / "env")) / "env/bin/weed"


def azurite():
    pin = "azurite@3.37.0"
    command = ["npm", "install", "--silent", "--no-audit", "--no-fund", "--ignore-scripts", pin]
    return _cached("azurite", pin, lambda folder: _run(*command, "--prefix", folder)) / "node_modules/.bin/azurite-blob"


def fashion_mnist():
    package = "dataset-fashion-mnist"

    def build(folder):
        _run("apt-get", "download", "--quiet", package, cwd=folder)
        _run("dpkg", "--extract", *folder.glob("*.deb"), folder)

    return _cached(package, package, build) / "usr/share/datasets/fashion-mnist"


def _cached(name, pin, build):
    folder = CACHE / f"{name}-{hashlib.sha256(pin.encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            (folder / "ready").touch()
    return folder


def _run(*command, **options):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    result = subprocess.run(command, capture_output=True, text=True, timeout=800, **options)
    assert result.returncode == 0, result.stdout + result.stderr
