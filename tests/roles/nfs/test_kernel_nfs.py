"""Three hosts with kernels of their own, Debian 12 and 13, through one cluster's life. Each test builds on the last."""

import shlex
import subprocess

import pytest

from clusterproof.lab.layout import INVENTORY, Lab
from tests.support import COMMAND, ROOT, clusterproof, metrics, named, report_of, statuses, wait_until
from tests.targets.mpi.lab.hosts import (
    NODES,
    changes,
    inject_and_score,
    inventory_with,
    lab,
    on,
    playbook,
    succeeds,
    works_on,
)

pytestmark = [pytest.mark.lab, pytest.mark.timeout(2400)]
CLIENTS = NODES[1:]


@pytest.fixture(scope="module", autouse=True)
def cluster(request):
    """TensorFlow, a second system and a third host each cost minutes here. Only a whole run has them."""
    whole = request.config.getoption("sample") is None
    size = ["--debian", "12,13"] if whole else ["--nodes", "2"]
    with lab("--vm", "--slots", "1", *size, mpi_runtime_tensorflow=whole, mpi_runtime_compilers=False):
        on("node1", "echo '/srv 192.0.2.1(ro,no_subtree_check)' > /etc/exports")
        # By default, each restart of the server would cost 90 seconds.
        on(
            "node1",
            "mkdir /etc/nfs.conf.d; printf '[nfsd]\\ngrace-time=30\\nlease-time=30\\n' > /etc/nfs.conf.d/a.conf",
        )
        on("node2", "echo 'tmpfs /mnt tmpfs size=1m 0 0' >> /etc/fstab")
        playbook()
        yield


def clients():
    return [node.name for node in Lab.load().nodes[1:]]


def as_mpi(host, command):
    return works_on(host, f"timeout -s KILL 20 runuser -u mpi -- sh -c '{command}'")


def wait_for_the_share():
    """A server that has just started opens no file until its clients have reclaimed theirs."""
    wait_until(lambda: all(as_mpi(host, "touch /var/nfs/t && rm /var/nfs/t") for host in clients()), seconds=400)


def test_validation_passes_over_real_nfs():
    wait_for_the_share()
    report = report_of("validate", "--lab")
    assert (report["verdict"], statuses(report)["mpi.share"]) == ("pass", "pass")
    assert metrics(report, "mpi.share")["file_system"] == "nfs4"
    assert metrics(report, "training")["hosts"] == NODES
    assert [host["system"].split()[2] for host in report["target"]["hosts"]] == ["12", "13", "12"]


@pytest.mark.core
def test_the_founding_job_runs_from_the_share():
    wait_for_the_share()
    script = (ROOT / "examples/mpi/scatter.py").read_text()
    on("node2", f"echo {shlex.quote(script)} | runuser -u mpi -- tee /var/nfs/scatter.py")
    job = "mpiexec -f /var/nfs/machinefile python /var/nfs/scatter.py"
    hosts = 1 + len(clients())
    assert on("node1", f"su --login mpi -c '{job}'") == f"{hosts} ranks on {hosts} hosts agree\n"


@pytest.mark.core
def test_root_on_a_client_is_squashed():
    assert as_mpi("node2", "umask 077; echo result > /var/nfs/private")
    assert not works_on("node2", "cat /var/nfs/private")


@pytest.mark.faults
@pytest.mark.parametrize(
    ("cause", "form", "hosts", "repair"),
    [
        ("share-not-mounted", "unmounted", ["node2"], True),
        ("share-read-only", "exported-so", ["node2"], False),
        ("uid-gid-mismatch", "other-uid", ["node2"], False),
        ("attribute-cache-lag", "long-cache", ["node2"], False),
        ("locking-unavailable", "local-locks", ["node2"], False),
        ("share-full", "filled", ["node1"], False),
        ("stale-handle", "folder-recreated", None, True),
        ("share-server-unreachable", "stopped", ["node1"], False),
    ],
)
def test_fault(scorecard, cause, form, hosts, repair):
    wait_for_the_share()
    inject_and_score(scorecard, cause, form, hosts or clients(), "--only", "mpi.share", repair=repair)


def test_plan_shows_a_mount_and_an_export_that_only_the_kernel_has_lost():
    wait_for_the_share()
    on("node2", "umount /var/nfs")
    on("node1", "exportfs -u 10.77.0.12:/var/nfs")
    planned = succeeds("plan", "-i", INVENTORY)
    playbook("--tags", "share")
    assert "would Mount, or unmount and mount again, /var/nfs  (node2)" in planned
    assert "would Reload the exports  (node1)" in planned
    assert works_on("node2", "findmnt /var/nfs")


def test_a_dead_host_is_removed_and_can_no_longer_mount(tmp_path):
    on("node3", "sync")
    succeeds("lab", "stop", "node3")
    playbook(inventory=inventory_with(tmp_path, NODES[:2]))
    traces = "/etc/hosts /var/lib/nfs/etab /var/nfs/machinefile ~mpi/.ssh/authorized_keys ~mpi/.ssh/known_hosts"
    assert not works_on("node1", f"grep -e node3 -e 10.77.0.13 {traces}")
    succeeds("lab", "start", "node3")
    assert not works_on("node3", "timeout 60 mount -t nfs4 -o retry=0 10.77.0.11:/var/nfs /media")
    assert not as_mpi("node3", "ssh -oBatchMode=yes node1 true")


def test_one_run_with_limit_adds_it_again():
    playbook("--limit", "node3")
    assert on("node3", "cat /var/nfs/machinefile") == "node1:1\nnode2:1\nnode3:1\n"
    assert as_mpi("node1", "ssh -oBatchMode=yes node3 true")


def test_clients_boot_while_the_server_is_down_and_all_comes_back():
    for host in reversed(NODES):
        on(host, "sync")
        succeeds("lab", "stop", host)
    booting = [subprocess.Popen([*COMMAND, "lab", "start", host]) for host in CLIENTS]
    assert [process.wait(900) for process in booting] == [0, 0]
    assert not works_on("node2", "findmnt /var/nfs")
    succeeds("lab", "start", "node1")
    wait_for_the_share()
    assert not named(report_of("validate", "--lab", "--only", "mpi.world"), "fail")
    assert changes(playbook()) == 0


@pytest.mark.core
def test_teardown_keeps_files_and_other_peoples_lines():
    wait_for_the_share()
    on("node2", "systemd-run --quiet --unit reader --working-directory /var/nfs sleep 600")
    busy = clusterproof("teardown", "--lab", "--yes")
    on("node2", "systemctl stop reader")
    assert (busy.returncode, "node2: is still running sleep" in busy.stderr) == (2, True), busy.stderr
    succeeds("teardown", "--lab", "--yes")
    assert not works_on("node2", "findmnt /var/nfs || grep nfs /etc/fstab")
    assert "tmpfs /mnt" in on("node2", "cat /etc/fstab")
    assert on("node1", "cut -f1 /var/lib/nfs/etab; cat /var/nfs/private") == "/srv\nresult\n"


def test_a_sites_own_server_is_mounted_and_left_alone(tmp_path):
    on("node1", "chown 2000 /srv; exportfs -o rw,no_subtree_check,fsid=7 10.77.0.0/24:/srv")
    exports = on("node1", "exportfs -v")
    inventory = inventory_with(tmp_path, CLIENTS, mpi_nfs_server="10.77.0.11", mpi_nfs_export="/srv")
    playbook("--skip-tags", "runtime", inventory=inventory)
    assert on("node3", "cat /var/nfs/machinefile") == on("node1", "cat /srv/machinefile") == "node2:1\nnode3:1\n"
    assert on("node1", "exportfs -v") == exports
