import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import pulumi_engine
from tests.kube.lab import cluster, image, tools
from tests.kube.stack import Stack

PROGRAMS = ["apt-get", "bindfs", "go", "ip", "micromamba", "mmdebstrap", "nft", "openssl", "pgrep"]


@pytest.fixture(scope="package")
def lab():
    if os.geteuid() != 0:
        pytest.skip("the Kubernetes lab needs root")
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.skip(f"the Kubernetes lab needs {', '.join(missing)}")
    with ThreadPoolExecutor() as pool:  # first, because the lab has no route out
        list(pool.map(lambda fetch: fetch(), [tools.provider, tools.kubernetes, image.store, pulumi_engine.install]))
    with cluster.running() as lab:
        yield lab


@pytest.fixture(scope="module")
def new_stack(lab, tmp_path_factory):
    return lambda target: Stack(target, tmp_path_factory.mktemp(target))
