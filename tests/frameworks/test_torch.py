"""PyTorch on this machine."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from clusterproof.programs.runtime.records import parse
from clusterproof.programs.storage import tfexample, tfrecord
from clusterproof.programs.training.records import TRAINING

from clusterproof.launch.bundle import bundle
from tests.frameworks import pytorch
from tests.support import ROOT, clusterproof, metrics, named, report_of
from tests.validation.gpu.captures import uuid
from tests.validation.gpu.virtual import with_gpus

pytestmark = pytest.mark.lab
HERE = ["localhost"]


@pytest.fixture(scope="module")
def python():
    return pytorch.python()


def train(python, folder, *arguments):
    (folder / "programs.pyz").write_bytes(bundle(["training"]))
    command = [python, folder / "programs.pyz", "training", *map(str, arguments)]
    return TRAINING.of(parse(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout))[0]


@pytest.mark.core
def test_a_machine_with_nothing_but_pytorch_is_proven_on_its_gpus(python, tmp_path):
    environment = with_gpus(tmp_path, 2) | {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    report = report_of("validate", "--local", "--python", python, "--soak=1", env=environment)
    pytorch.assert_proven(report, "mpi.collectives", HERE)
    tested = metrics(report, "gpu.compute")["gpus"]
    assert [gpu["uuid"] for gpu in tested] == [uuid(0), uuid(1)]
    assert all(
        gpu["memory_tested_percent"] > 88 and gpu["from_peer_gb_s"] and gpu["soak_last_tflop_s"] for gpu in tested
    )
    assert sorted(gpu["uuid"] for gpu in metrics(report, "training")["gpus"]) == [uuid(0), uuid(1)]


@pytest.mark.parametrize(
    ("method", "says"), [("xor", "memory pattern"), ("copy", "copy to or"), ("multiply", "product")]
)
def test_a_spoilt_word_fails_its_gpu(python, tmp_path, method, says):
    environment = with_gpus(tmp_path, 2, VIRTUAL_GPU_FAULT=f"1 {method} spoilt")
    report = report_of("validate", "--local", "--python", python, "--only=gpu.compute", env=environment)
    assert named(report, "fail") == [("gpu-hardware-fault", HERE)]
    assert report["findings"][0]["found"].startswith("GPU 1 of localhost") and says in report["findings"][0]["found"]


def test_a_build_for_cpus_does_not_prove_a_declared_gpu(python, tmp_path):
    report = report_of("validate", "--local", "--python", python, "--gpus=1", env=with_gpus(tmp_path, 0, listed=1))
    assert named(report) == [("torch-sees-no-gpu", HERE)]
    assert "built without CUDA" in report["findings"][0]["found"]


def test_a_framework_that_was_asked_for_and_is_missing_is_inconclusive(python):
    report = report_of("validate", "--local", "--quick", "--python", python, "--framework=tensorflow")
    assert report["verdict"] == "inconclusive"
    assert "TensorFlow" in [gap["what"] for gap in report["not_checked"]]


@pytest.mark.core
def test_it_resumes_what_tensorflow_saved_and_takes_the_same_steps(python, tmp_path):
    runs = []
    for name, interpreter in (("torch", python), ("tensorflow", sys.executable)):
        shutil.copytree(ROOT / "tests/stored/training-1", tmp_path / name)
        runs.append(train(interpreter, tmp_path, "--steps=14", f"--checkpoint-dir={tmp_path / name}"))
    assert [(run["framework"], run["first_step"]) for run in runs] == [("torch", 4), ("tensorflow", 4)]
    assert runs[0]["losses"] == pytest.approx(runs[1]["losses"], rel=1e-3)


def test_it_learns_encoded_images_of_another_size(python, tmp_path):
    import tensorflow as tf

    def example(label):
        image = np.zeros((40, 64, 3), np.uint8)
        image[4 * label : 4 * label + 4] = 255
        return tfrecord.frame(tfexample.encode({"image": tf.io.encode_jpeg(image).numpy(), "label": label}))

    (tmp_path / "data").mkdir()
    (tmp_path / "data/part-0").write_bytes(b"".join(map(example, range(10))) * 30)
    assert train(python, tmp_path, "--data", tmp_path / "data", "--batch=32", "--steps=200")["accuracy"] > 0.9


@pytest.mark.core
def test_the_example_resumes_and_ends_as_an_unbroken_run(python, tmp_path, home):
    shutil.copy(ROOT / "examples/train_torch.py", tmp_path)

    def run(*arguments):
        flags = ["--local", "--python", python, "--workers=2"]
        result = clusterproof("run", *flags, "--", "python", "train_torch.py", *arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout, {line.split()[-1] for line in result.stdout.splitlines() if "] weights" in line}

    _, unbroken = run("--epochs=2")
    run("--epochs=1", "--checkpoints=ckpt")
    said, resumed = run("--epochs=2", "--checkpoints=ckpt")
    assert "worker 1 of 2 starts after epoch 1" in said
    assert len(unbroken) == 1 and resumed == unbroken


def test_run_sets_what_torchrun_sets(python, tmp_path, home):
    (tmp_path / "show.py").write_text(
        "import json, os; open(os.environ['INTO'] + os.environ['RANK'], 'w').write(json.dumps(dict(os.environ)))"
    )
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "show.py"]
    subprocess.run(torchrun, cwd=tmp_path, env=os.environ | {"INTO": f"{tmp_path}/theirs"}, check=True)
    flags = ["--local", "--python", python, "--workers=2", f"--env=INTO={tmp_path}/ours"]
    assert clusterproof("run", *flags, "--", "python", "show.py", cwd=tmp_path).returncode == 0
    theirs, ours = (json.loads((tmp_path / f"{who}1").read_text()) for who in ("theirs", "ours"))
    added = theirs.keys() - os.environ.keys()
    # These are between torchrun's agent and its workers.
    own = {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE", "TORCHELASTIC_USE_AGENT_STORE"}
    assert {name for name in added if name not in ours and not name.startswith(("KMP_", "__KMP"))} <= own
    of_the_run = {"INTO", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"}
    assert {name for name in added & ours.keys() if ours[name] != theirs[name]} <= own | of_the_run
