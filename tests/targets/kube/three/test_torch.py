"""Pods whose Python has PyTorch alone."""

import shutil

import pytest

from tests.frameworks import pytorch
from tests.jobs import hangs
from tests.labs import run
from tests.support import metrics
from tests.targets.kube.three.nodes import NODES, WITH_IMAGE

pytestmark = pytest.mark.lab
FLAGS = [*WITH_IMAGE, "--python=/pytorch/bin/python"]


@pytest.fixture(scope="module", autouse=True)
def in_the_image(lab):
    copies = [lab.image_root(node) / "pytorch" for node in NODES]
    for copy in copies:
        run("cp", "-al", pytorch.environment(), copy)
    yield
    for copy in copies:
        shutil.rmtree(copy)


@pytest.mark.core
def test_it_is_proven(site):
    report = site.validate(flags=FLAGS)
    pytorch.assert_proven(report, "kube.collectives", NODES)
    assert metrics(report, "kube.tensorflow")["torch"] == pytorch.VERSION


@pytest.mark.faults
def test_a_corrupted_gradient_fails(lab, site):
    hook = f"import sys\nif 'training' in sys.argv: exec({pytorch.WRONG_GRADIENT!r})"
    with lab.added_to_image("node2", {"pytorch/lib/python3.11/site-packages/sitecustomize.py": hook}):
        pytorch.assert_weights_differ(site.validate("training", flags=FLAGS), ["node2"])


@pytest.mark.parametrize("fault", ["stuck", "skipped", "slow"])
def test_the_rank_that_holds_up_the_others_is_named(lab, site, tmp_path, fault):
    lab.add_disk(site.name)
    target = ["--kubeconfig", lab.kubeconfig, "--namespace", site.name, *FLAGS]
    assert hangs.assert_named(target, tmp_path, "torch", fault) == "node2"
