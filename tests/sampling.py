"""`--sample N` cuts a lab suite down to its `core` tests and N of its faults."""

import random
import subprocess

from tests.support import ROOT


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, metavar="N", help="run only the core tests and N of the faults")
    parser.addoption("--seed", help="which faults --sample draws; by default the commit's id")


def seed(config):
    commit = subprocess.run(["git", "rev-parse", "--short=7", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    return config.getoption("seed") or commit.stdout.strip() or "0"


def pytest_report_header(config):
    size = config.getoption("sample")
    return [] if size is None else [f"faults drawn with --sample {size} --seed {seed(config)}"]


def pytest_collection_modifyitems(config, items):
    if (size := config.getoption("sample")) is None:
        return
    core = [item for item in items if item.get_closest_marker("core")]
    faults = [item for item in items if item.get_closest_marker("faults") and item not in core]
    kept = {*core, *random.Random(seed(config)).sample(faults, min(size, len(faults)))}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
