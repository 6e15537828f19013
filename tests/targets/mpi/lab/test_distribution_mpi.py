"""A cluster built as the tutorials have it: `apt install mpich`, and no mpi4py."""

import subprocess

import pytest

from clusterproof.lab.layout import SSH_CONFIG, STATE
from tests.support import COMMAND, metrics, named
from tests.targets.mpi.lab.hosts import NODES, lab, on
from tests.targets.mpi.lab.test_hand_built import NAMES, REJECT, send, validate

pytestmark = pytest.mark.lab
HOSTS = NODES[:2]
BY_HAND = f"""set -e
printf '127.0.0.1 localhost\n{NAMES}' > /etc/hosts
useradd -m -s /bin/bash -p '*' ann; install -d -o ann ~ann/.ssh
apt-get -qq update; apt-get -qq install mpich nftables >/dev/null 2>&1
"""


@pytest.fixture(scope="module")
def machinefile():
    with lab("--nodes", "2", "--slots", "1"):
        setting_up = [subprocess.Popen([*COMMAND, "lab", "ssh", node, "--", BY_HAND]) for node in HOSTS]
        assert [process.wait(600) for process in setting_up] == [0, 0]
        files = {"id_ed25519": "id_ed25519", "authorized_keys": "id_ed25519.pub", "known_hosts": "known_hosts"}
        for node in HOSTS:
            for name, source in files.items():
                send(node, f"install -o ann -m 600 /dev/stdin ~ann/.ssh/{name}", (STATE / source).read_bytes())
        yield STATE / "machinefile"


def test_it_is_proven_through_the_library_and_the_compilers(machinefile):
    report = validate(machinefile)
    assert report["verdict"] == "pass"
    assert metrics(report, "mpi.software")["library"].startswith("MPICH 4.0")
    assert metrics(report, "mpi.compilers")["languages"] == ["C", "C++", "Fortran"]
    assert len(metrics(report, "mpi.collectives")["timings"]) == 12 * 5


@pytest.mark.faults
def test_a_rejecting_firewall(machinefile, scorecard):
    on("node2", f"echo '{REJECT}' | nft -f -")
    report = validate(machinefile)
    on("node2", "nft delete table inet fault")
    scorecard.record("firewall-or-port-range", report, hosts=["node2"], form="no mpi4py")


def test_hosts_that_are_known_only_by_their_certificates(machinefile, tmp_path):
    def keygen(*arguments):
        subprocess.run(["ssh-keygen", "-q", *arguments], check=True, cwd=tmp_path)

    for authority in ("ours", "other"):
        keygen("-t", "ed25519", "-N", "", "-f", authority)
    for node, address, authority in (("node1", "10.77.0.11", "ours"), ("node2", "10.77.0.12", "other")):
        (tmp_path / "host.pub").write_text((STATE / node / "host_key.pub").read_text())
        keygen("-s", authority, "-h", "-I", node, "-n", address, "host.pub")
        send(node, "cat > /etc/ssh/cert.pub", (tmp_path / "host-cert.pub").read_bytes())
        on(node, "echo HostCertificate /etc/ssh/cert.pub >> /etc/ssh/sshd_config; systemctl restart ssh")
    (tmp_path / "config").write_text(f"UserKnownHostsFile {tmp_path}/known\n{SSH_CONFIG.read_text()}")
    for trusted, expected in ((["ours"], [("ssh-not-unattended", ["node2"])]), (["ours", "other"], [])):
        lines = [f"@cert-authority * {(tmp_path / f'{name}.pub').read_text()}" for name in trusted]
        (tmp_path / "known").write_text("".join(lines))
        assert named(validate(machinefile, "--only", "mpi.launch", config=tmp_path / "config")) == expected


def test_mpiexec_and_mpicc_of_different_mpis_and_then_open_mpi_alone(machinefile, tmp_path):
    for node in HOSTS:
        on(node, "apt-get -qq install --no-install-recommends openmpi-bin")
        on(
            node,
            "update-alternatives --set mpi /usr/bin/mpicc.mpich",
        )
    (tmp_path / "hosts").write_text("node1 slots=1\nnode2 slots=1\n")
    assert named(validate(tmp_path / "hosts", "--quick"), "fail") == [("launcher-library-mismatch", ["node1"])]
    on("node1", "update-alternatives --auto mpi")
    report = validate(tmp_path / "hosts", "--quick")
    assert (report["verdict"], metrics(report, "mpi.software")["library"][:8]) == ("pass", "Open MPI")
