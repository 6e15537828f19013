"""The commands of docs/tutorial.md, in their order, on three bare hosts."""

import re
import shlex
import shutil

import pytest

from clusterproof.lab.layout import INVENTORY
from tests.frameworks import pytorch
from tests.support import ROOT
from tests.targets.mpi.lab.hosts import lab, succeeds

pytestmark = [pytest.mark.lab, pytest.mark.timeout(1800)]


def test_the_tutorial(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    with lab(mpi_runtime_wheelhouse=pytorch.wheelhouse(), mpi_runtime_compilers=False):
        # The lab adds how its hosts are reached, and where its packages are.
        own = INVENTORY.read_text().partition("[mpi:vars]")[2]
        (tmp_path / "hosts.ini").write_text(re.search(r"(?s)```ini\n(.*?)```", page)[1] + own)
        commands = re.findall(r"(?m)^\$ clusterproof (.*)", page)
        output = "".join(succeeds(*shlex.split(command), cwd=tmp_path) for command in commands)
    assert re.search(r"(?s)PROVEN.*epoch 5: loss.*succeeded", output), output
    assert list(tmp_path.glob("results/ckpt/*step-5-*/manifest.json"))
