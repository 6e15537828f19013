"""A cluster that the roles built with PyTorch alone, behind their firewall."""

import pytest

from tests.frameworks import pytorch
from tests.support import named, report_of
from tests.targets.mpi.lab.hosts import NODES, changes, lab, on, playbook

pytestmark = [pytest.mark.lab, pytest.mark.timeout(1800)]
SITE = "/opt/clusterproof/lib/python3.11/site-packages"


@pytest.fixture(scope="module", autouse=True)
def cluster():
    variables = {"mpi_runtime_tensorflow": False, "mpi_runtime_compilers": False, "mpi_firewall_enabled": True}
    with lab("--slots", "1", mpi_runtime_torch=True, mpi_runtime_wheelhouse=pytorch.wheelhouse(), **variables):
        playbook()
        yield


def test_it_is_proven_and_a_second_run_changes_nothing():
    pytorch.assert_proven(report_of("validate", "--lab"), "mpi.collectives", NODES)
    assert changes(playbook("--tags=runtime,firewall")) == 0


def test_it_is_proven_without_mpi4py():
    try:
        for host in NODES:
            on(host, f"sudo mv {SITE}/mpi4py {SITE}/hidden")
        report = report_of("validate", "--lab", "--python=/opt/clusterproof/bin/python")
    finally:
        for host in NODES:
            on(host, f"sudo mv {SITE}/hidden {SITE}/mpi4py")
    pytorch.assert_proven(report, "mpi.collectives", NODES)


@pytest.mark.faults
def test_a_corrupted_gradient_fails():
    hook = f"import sys; 'training' in sys.argv and exec({pytorch.WRONG_GRADIENT!r}, {{}})".encode().hex()
    on("node2", f"echo \"import sys; exec(bytes.fromhex('{hook}'))\" | sudo tee {SITE}/zz_fault.pth")
    try:
        pytorch.assert_weights_differ(report_of("validate", "--lab", "--only=training"), ["node2"])
    finally:
        on("node2", f"sudo rm {SITE}/zz_fault.pth")


@pytest.mark.faults
def test_a_small_shm_fails(scorecard):
    on("node2", "sudo mount -t tmpfs -o size=100m,mode=1777 small /dev/shm")
    try:
        report = report_of("validate", "--lab", "--only=training")
    finally:
        on("node2", "sudo umount /dev/shm")
    assert named(report, "fail") == [("shm-too-small", ["node2"])]
    scorecard.record("shm-too-small", report, hosts=["node2"], form="100 MiB")
