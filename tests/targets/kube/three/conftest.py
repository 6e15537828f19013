import pytest

from tests.frameworks import pytorch
from tests.kube.lab import cluster
from tests.targets.kube.site import Site


@pytest.fixture(scope="package")
def lab():
    pytorch.environment()  # while there is still a network
    with cluster.running(3) as lab:
        yield lab


@pytest.fixture
def site(lab):
    site = Site(lab)
    yield site
    site.kubectl("delete", "pods", "--all")
