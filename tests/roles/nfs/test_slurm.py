"""Slurm on hosts with kernels of their own, and so with clocks of their own and real NFS."""

import json

import pytest

from tests.support import metrics, named, report_of, wait_until
from tests.targets.mpi.lab.hosts import inject_and_score, lab, playbook, succeeds

pytestmark = [pytest.mark.lab, pytest.mark.timeout(2400)]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    variables = {"mpi_runtime_tensorflow": False, "mpi_runtime_compilers": False, "slurm_enabled": True}
    with lab("--vm", "--slots", "1", "--nodes", "2", **variables):
        playbook()
        yield


def test_a_leader_on_an_nfs_client_is_followed_and_cancelled(tmp_path):
    job = ["sh", "-c", "trap 'echo saved; exit' TERM; echo up; sleep 900 & wait"]
    started = succeeds("run", "--lab", "--detach", "--json=-", "--hosts=node2", "--", *job, cwd=tmp_path)
    job_id = metrics(json.loads(started), "run")["id"]
    wait_until(lambda: "up" in succeeds("jobs", "logs", "--lab", job_id))
    assert "cancelled" in succeeds("jobs", "cancel", "--lab", job_id)
    assert "saved" in succeeds("jobs", "logs", "--lab", job_id)


def test_it_is_proven():
    assert named(report_of("validate", "--lab", "--quick"), "fail") == []


@pytest.mark.parametrize("form", ["ahead", "behind"])
def test_a_clock_that_differs(scorecard, form):
    inject_and_score(scorecard, "clock-differs", form, ["node2"], "--only=slurm.nodes")
