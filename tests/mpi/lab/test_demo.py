import json
import subprocess
from pathlib import Path

import pytest

from clusterproof.lab.layout import STATE, is_running
from tests.mpi.lab.hosts import NODES, need_lab, succeeds
from tests.support import COMMAND, metrics, named, statuses, wait_until

pytestmark = pytest.mark.lab


def traces():
    """What a lab could leave on this machine."""
    containers = [
        path for path in Path("/proc").glob("[0-9]*") if subprocess.getoutput(f"cat {path}/comm") == "systemd-nspawn"
    ]
    mounts = [line for line in Path("/proc/mounts").read_text().splitlines() if str(STATE) in line]
    return containers + mounts + list(Path("/sys/fs/cgroup").glob("**/clusterproof-lab")) + [STATE] * STATE.exists()


def test_a_killed_demo_takes_its_hosts_with_it():
    need_lab()
    with subprocess.Popen([*COMMAND, "demo"], stdout=subprocess.PIPE, text=True) as demo:
        next(line for line in demo.stdout if "Map every member" in line)
        demo.kill()
    wait_until(lambda: not is_running())


def test_demo(tmp_path):
    """It also clears what the killed one left."""
    need_lab()
    print(succeeds("demo", "--json", tmp_path / "report.json", "--html", tmp_path / "report.html"))
    report = json.loads((tmp_path / "report.json").read_text())
    assert set(statuses(report).values()) <= {"pass", "warn"}
    assert not named(report, "fail")
    assert metrics(report, "mpi.world")["placement"] == dict.fromkeys(NODES, 8)
    assert metrics(report, "mpi.collectives")["ranks"] == 24
    assert metrics(report, "training")["hosts"] == NODES
    assert "bind mount" in metrics(report, "mpi.share")["file_system"]
    assert "PROVEN" in (tmp_path / "report.html").read_text()
    assert not traces()
