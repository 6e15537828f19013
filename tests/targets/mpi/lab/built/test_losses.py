"""The roles stop before they would destroy something, and say beforehand what they would remove."""

import shlex
from contextlib import contextmanager

import pytest

from tests.support import clusterproof
from tests.targets.mpi.lab.hosts import NODES, inventory_with, on, playbook, succeeds, works_on

pytestmark = [pytest.mark.lab, pytest.mark.core]
FINGERPRINT = "find /etc /home /opt/clusterproof/bin -type f -exec md5sum {} + | sort | md5sum"
HAS_MPICH = "/opt/clusterproof/bin/mpiexec --version"


def state():
    return [on(node, FINGERPRINT) for node in NODES]


@contextmanager
def edited(host, path, script):
    on(host, f"cp -p {path} /root/saved && sed -i {shlex.quote(script)} {path}")
    try:
        yield
    finally:
        on(host, f"cp -p /root/saved {path}")


def refusal(*arguments):
    before = state()
    result = clusterproof(*arguments)
    assert (result.returncode, state()) == (2, before), result.stdout + result.stderr
    return result.stderr


def test_damaged_markers_stop_a_run_and_a_teardown():
    lone_end, second_begin = "/^# BEGIN/d", "$a # BEGIN clusterproof"
    with edited("node2", "/etc/hosts", lone_end), edited("node3", "~mpi/.ssh/authorized_keys", second_begin):
        line = on("node2", "grep -n '^# END' /etc/hosts").partition(":")[0]
        # node3 is outside the limit, but its keys would be updated.
        for command in (["up", "--lab", "--limit", "node2"], ["teardown", "--lab", "--yes"]):
            said = refusal(*command)
            assert f"node2: /etc/hosts has damaged markers, on line {line}." in said
            assert "node3: /home/mpi/.ssh/authorized_keys has damaged markers" in said


def test_a_latin_1_byte_stops_no_repair_and_stays():
    with edited("node2", "/etc/hosts", r"1i 127.0.1.1 node2 # caf\xe9"):
        playbook("--check", "--diff", "--tags", "hosts")
        succeeds("validate", "--lab", "--only", "mpi.names", "--fix", "--yes")
        assert works_on("node2", r"LC_ALL=C grep -qP '^#clusterproof# 127.0.1.1 node2 # caf\xe9$' /etc/hosts")


def test_a_misspelt_mpi_prefix_removes_nothing():
    said = refusal("up", "--lab", "-e", "mpi_runtime_mpi_prefix=/opt/mpcih")
    assert "node1: mpi_runtime_mpi_prefix, /opt/mpcih, is no folder" in said


def test_plan_shows_a_removal_and_it_waits_for_the_packages_that_follow(tmp_path):
    on("node3", "mkdir -p /srv/mpi/bin /srv/mpi/lib; cp /bin/true /srv/mpi/bin/mpiexec; touch /srv/mpi/lib/libmpi.so")
    inventory = inventory_with(tmp_path, [*NODES[:2], "node3 mpi_runtime_mpi_prefix=/srv/mpi"])
    planned = succeeds("plan", "-i", inventory)
    assert "would Remove mpich  (node3)" in planned and "members" not in planned
    absent = '{"mpi_runtime_packages": ["no-such-package"]}'
    output = playbook("--tags", "runtime", "--limit", "node3", "-e", absent, inventory=inventory, code=2)
    assert "no-such-package" in output and works_on("node3", HAS_MPICH)


def test_teardown_waits_for_a_running_job():
    on(
        "node2",
        "systemd-run --quiet --unit job --uid mpi /opt/clusterproof/bin/python -c 'import time; time.sleep(600)'",
    )
    try:
        assert "node2: is still running python (pid" in refusal("teardown", "--lab", "--yes")
    finally:
        on("node2", "systemctl stop job")
