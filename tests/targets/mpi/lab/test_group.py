"""A cluster that the last release built becomes a research group's. The tests build on each other."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from clusterproof.lab.control import on_switch
from clusterproof.lab.layout import SSH_CONFIG, STATE
from tests.jobs import runs
from tests.support import ROOT, last_release, metrics, named, report_of, statuses
from tests.targets.mpi.lab.hosts import NODES, changes, inventory_with, lab, on, playbook, succeeds, works_on

pytestmark = pytest.mark.lab
HOSTS = NODES[:2]
MPIEXEC = "mpiexec -f /var/nfs/machinefile"
# As PyTorch's gloo does: meet at MASTER_PORT, and go on at a port that the kernel chooses.
ANY_PORT = """
import os, socket, time
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    meeting, own = socket.create_server(master), socket.create_server(("", 0))
    meeting.accept()[0].sendall(str(own.getsockname()[1]).encode())
    own.accept()
else:
    time.sleep(3)
    socket.create_connection((master[0], int(socket.create_connection(master).recv(9))))
"""


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with lab("--nodes", "2", "--slots", "1", mpi_runtime_tensorflow=False):
        yield


def inventory(folder, *names, **variables):
    key = (STATE / "id_ed25519.pub").read_text().strip()
    return inventory_with(folder, HOSTS, mpi_users=[{"name": n, "authorized_keys": [key]} for n in names], **variables)


def as_user(name, command, host="node1"):
    return on_switch("ssh", "-F", str(SSH_CONFIG), f"{name}@{host}", command)


def ansible(tool, *arguments, folder, **variables):
    command = [Path(sys.executable).with_name(tool), *arguments]
    env = os.environ | {"LC_ALL": "C.UTF-8", **variables}
    result = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr
    return result.stdout


def test_the_last_release_builds_it_and_it_is_still_proven(tmp_path):
    last_release(tmp_path)
    ansible("ansible-playbook", "site.yml", "-i", inventory_with(tmp_path, HOSTS), folder=tmp_path)
    as_user("mpi", "echo thesis | tee notes /var/nfs/notes")
    report = report_of("validate", "--lab")
    assert (report["verdict"], named(report)) == ("pass", [("compiler-fails", ["node1"])])
    playbook(inventory=inventory(tmp_path, "ann", "bob"))
    assert as_user("mpi", "cat notes /var/nfs/notes") == "thesis\nthesis\n"


def test_two_people_compile_and_run_c_and_fortran_with_no_set_up(tmp_path):
    playbook(inventory=(hosts := inventory(tmp_path, "ann", "bob")))
    for source in ("sum.c", "sum.f90"):
        shutil.copy(ROOT / "clusterproof/targets/mpi/checks" / source, STATE / "share")
    for name in ("ann", "bob"):
        for build in ("mpicc ../sum.c", "mpifort ../sum.f90"):
            said = as_user(name, f"cd /var/nfs/{name} && {build} && {MPIEXEC} ./a.out")
            assert sorted(said.splitlines()) == ["rank 0 of 2: 3", "rank 1 of 2: 3"]
    report = report_of("validate", "-i", hosts, "--user", "bob")
    assert (named(report), metrics(report, "mpi.compilers")["languages"]) == ([], ["C", "C++", "Fortran"])
    assert changes(playbook(inventory=hosts)) == changes(playbook("--check", inventory=hosts)) == 0


def test_an_account_or_a_fortran_that_a_host_lacks_is_not_proven(tmp_path):
    hosts = inventory(tmp_path, "ann", "bob")
    assert named(report_of("validate", "-i", hosts, "--user", "eve", "--quick")) == [("uid-gid-mismatch", HOSTS)]
    on("node2", "rm /opt/clusterproof/lib/libmpifort.so.12")
    report = report_of("validate", "-i", hosts, "--only", "compilers")
    assert (statuses(report)["mpi.compilers"], named(report)[0][1]) == ("fail", ["node2"])
    playbook("--tags", "runtime", inventory=hosts)
    assert works_on("node2", "test -e /opt/clusterproof/lib/libmpifort.so.12")


def test_an_environment_of_ones_own_uses_the_clusters_mpi():
    as_user("ann", "cd /var/nfs/ann && python -m venv env && env/bin/pip -q install mpi4py")
    # One rank prints, since the output of two can interleave.
    job = "from mpi4py import MPI; names = MPI.COMM_WORLD.gather(MPI.get_vendor()[0]); names and print(*names)"
    assert as_user("ann", f"{MPIEXEC} /var/nfs/ann/env/bin/python -c '{job}'") == "MPICH MPICH\n"


def test_someone_who_leaves_loses_all_access_and_no_file(tmp_path):
    as_user("bob", "echo mine > notes; grep ' lab$' .ssh/authorized_keys | tee -a .ssh/authorized_keys2")
    playbook(inventory=(hosts := inventory(tmp_path, "ann")))
    with pytest.raises(Exception) as refusal:
        as_user("bob", "true")
    assert "expired" in refusal.value.hint
    assert not works_on("node2", "ls ~bob/.ssh/id_clusterproof || grep ssh- ~bob/.ssh/authorized_keys")
    assert changes(playbook(inventory=hosts)) == 0
    playbook(inventory=inventory(tmp_path, "ann", "bob"))
    assert as_user("bob", "cat notes; ssh node2 ls /var/nfs/bob") == "mine\na.out\n"


def test_the_users_versions_win_over_ours_from_a_wheelhouse_too(tmp_path):
    """This SciPy refuses our NumPy, which nobody names."""
    wheels = tmp_path / "wheels"
    succeeds("wheelhouse", wheels, "--python", "3.11", "--no-tensorflow", "--package", "scipy==1.11.4")
    versions = "/opt/clusterproof/bin/python -c 'import numpy; print(numpy.__version__)'"
    chosen = {"mpi_runtime_wheelhouse": wheels, "mpi_runtime_packages": ["scipy==1.11.4"]}
    playbook("--tags", "runtime", inventory=inventory(tmp_path, "ann", "bob", **chosen))
    assert [on(host, versions) for host in HOSTS] == ["1.26.4\n"] * 2
    # A host that is built later gets what the others have, and not the newest that would do.
    on("node1", "cd /opt/clusterproof/lib/*/site-packages && mv numpy-1.26.4.dist-info numpy-1.26.3.dist-info")
    succeeds("wheelhouse", wheels, "--python", "3.11", "--no-tensorflow", "--package", "numpy==1.26.3")
    on("node2", "rm -r /opt/clusterproof")
    playbook("--tags", "runtime", "--limit", "node2", inventory=inventory(tmp_path, "ann", "bob", **chosen))
    assert on("node2", versions) == "1.26.3\n"
    on("node1", "cd /opt/clusterproof/lib/*/site-packages && mv numpy-1.26.3.dist-info numpy-1.26.4.dist-info")


def test_a_job_on_ports_of_its_own_is_told_of_the_setting_that_lets_it_through(tmp_path):
    (job := tmp_path / "job").mkdir()
    hosts = inventory(tmp_path, "ann", "bob", mpi_firewall_enabled=True)
    playbook("--tags", "firewall", inventory=hosts)
    report = runs.run(["-i", hosts], job, "python", "-c", ANY_PORT)[0]
    assert (named(report, "fail"), metrics(report, "run")["blame"]) == ([("firewall-or-port-range", HOSTS)], "cluster")
    assert "mpi_firewall_trust_members" in report["findings"][0]["fix"]
    playbook("--tags", "firewall", "-e", "mpi_firewall_trust_members=true", inventory=hosts)
    assert runs.run(["-i", hosts], job, "python", "-c", ANY_PORT)[0]["verdict"] == "pass"


def test_the_roles_install_as_a_collection_and_each_works_alone(tmp_path):
    ansible("ansible-galaxy", "collection", "install", ROOT, "-p", tmp_path, folder=tmp_path)
    hosts = inventory(tmp_path, "ann", "bob")
    roles = sorted(f"clusterproof.mpi.{role.name}" for role in (ROOT / "roles").iterdir())
    (tmp_path / "own.yml").write_text(str([{"hosts": "all", "gather_facts": False, "roles": [role]} for role in roles]))
    on("node2", "sed -i '/BEGIN/,/END/d' /etc/hosts")
    ansible("ansible-playbook", "own.yml", "-i", hosts, folder=tmp_path, ANSIBLE_COLLECTIONS_PATH=str(tmp_path))
    assert works_on("node2", "grep node1 /etc/hosts")


def test_a_sites_open_mpi_gets_a_machinefile_that_it_reads(tmp_path):
    for host in HOSTS:
        on(host, "apt-get -qq install --no-install-recommends openmpi-bin")
    hosts = inventory(tmp_path, "ann", mpi_runtime_mpi_prefix="/usr", mpi_runtime_compilers=False)
    report = report_of("up", "-i", hosts, "--quick", "-e", "mpi_firewall_enabled=true")
    assert (report["verdict"], statuses(report)["mpi.job"]) == ("pass", "pass")
    assert on("node2", "cat /var/nfs/machinefile") == "node1 slots=1\nnode2 slots=1\n"
    (job := tmp_path / "job").mkdir()
    script = "from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))"
    assert [text for _, _, text in runs.run(["-i", hosts, "--workers=3"], job, "python", "-c", script)[1]] == ["3"] * 3


def test_teardown_closes_the_accounts_and_keeps_their_files(tmp_path):
    playbook(name="teardown.yml", inventory=inventory(tmp_path, "ann"))
    assert on("node1", "cat ~bob/notes; chage -l ann | grep -c 'Account expires.*1970'") == "mine\n1\n"
    assert not works_on("node1", "id mpi || grep clusterproof ~ann/.bashrc")
