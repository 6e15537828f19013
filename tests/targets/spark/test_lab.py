"""Training, checkpoints and the job on real Spark."""

import json
import os
import re
import signal
import subprocess

import pytest
from clusterproof.programs.runtime.records import parse
from clusterproof.programs.storage import tfexample, tfrecord
from clusterproof.programs.training.records import TRAINING

from clusterproof.common.options import Options
from clusterproof.diagnose.explain import explain
from clusterproof.launch.bundle import bundle
from clusterproof.launch.spark_script import job_parameters, job_script
from clusterproof.report.terminal import Terminal
from clusterproof.targets.spark.target import from_stack
from clusterproof.validation.engine import prove
from tests.data.stores import ABFSS, S3, SECRET
from tests.spark.lab import tools
from tests.spark.lab.cluster import HERE, HOSTS, MASTER
from tests.support import COMMAND, clusterproof, metrics, named, report_of, statuses, wait_until
from tests.targets.spark.standin import TOKEN
from tests.validation import one_file
from tests.validation.crashes import assert_same_causes

pytestmark = pytest.mark.lab

PLAIN_CHECKPOINT = """
import sys, tensorflow as tf
for save in (
    lambda: tf.io.write_graph(tf.Graph(), sys.argv[1], "graph.pbtxt"),
    lambda: tf.train.Checkpoint(weights=tf.Variable(1.0)).save(sys.argv[1] + "/ckpt"),
):
    try:
        save()
    except tf.errors.UnknownError as error:
        print("UnknownError:", error.message.replace("\\n", " "))
"""


@pytest.mark.core
def test_plain_tensorflow_fails_on_the_mount_as_in_the_founding_case(lab):
    _, output = lab.sandbox.run(lab.python, "-c", PLAIN_CHECKPOINT, lab.mount / "founding/plain")
    errors = [line for line in output.splitlines() if line.startswith("UnknownError")]
    print(output)
    assert len(errors) == 2 and all("Input/output error" in error for error in errors)
    assert re.search(r"graph\.pbtxt\.tmp[0-9a-f]+; Input/output error", errors[0])
    for error in errors:
        assert [finding.cause for finding in explain([error])] == ["checkpoint-rename-fails"]


@pytest.mark.faults
@pytest.mark.core
def test_founding_case_converts_reads_s3_trains_and_resumes_on_that_mount(lab, scorecard):
    mount = lab.mount / "founding/case"
    seen = lab.sandbox.from_outside(mount)
    for destination in (seen / "records", f"{S3}/mnist"):
        assert clusterproof("data", "convert", "sample", destination, env=lab.sandbox.environment).returncode == 0
    assert metrics(report_of("data", "verify", seen / "records"), "data.records")["records"] == 5000
    before = sorted(seen.rglob("*"))

    options = ["--python", lab.python, "--data", f"{S3}/mnist", "--checkpoint-dir", mount]
    report = report_of("validate", "--spark", MASTER, *options, "--patience", 2, env=lab.environment)

    assert report["verdict"] == "pass"
    assert named(report) == [("checkpoint-rename-fails", HOSTS), ("fuse-no-append-or-seek", HOSTS)]
    assert "EIO" in report["findings"][0]["found"] and "In your own code" in report["findings"][0]["fix"]
    assert metrics(report, "spark.executors")["spark"] == "4.0.0"
    assert [link["hosts"] for link in metrics(report, "spark.links")["links"]] == [HOSTS]
    assert sorted(metrics(report, "spark.collectives")["hosts"]) == HOSTS
    trained = metrics(report, "training")
    assert (sorted(trained["hosts"]), trained["tensorflow"], trained["dataset_examples"]) == (HOSTS, "2.19.0", 5000)
    assert (trained["first_step"], trained["steps"], trained["checkpoints"]) == (150, 150, 2)
    assert trained["accuracy"] >= 0.9
    assert sorted(seen.rglob("*")) == before
    assert SECRET not in json.dumps(report)
    scorecard.record("checkpoint-rename-fails", report, hosts=HOSTS, form="EIO on every rename")


def test_killed_at_20_points_of_a_save_training_resumes_and_ends_with_the_same_weights(lab, tmp_path):
    (tmp_path / "programs.pyz").write_bytes(bundle(["training"]))
    arguments = [HERE / "killed_saves.py", tmp_path / "programs.pyz", lab.mount / "founding/kills", 20]
    status, output = lab.sandbox.run(lab.python, *arguments, env={"TMPDIR": str(tmp_path)})
    assert status == 0, output
    (result,) = parse(output)
    runs = result["runs"]
    print([(run["inside"], run["resumed"]["first_step"]) for run in runs])
    assert [run["status"] for run in runs] == [-signal.SIGKILL] * 20
    assert {run["resumed"]["first_step"] for run in runs} == {6, 8}  # the save before, or the killed one if whole
    assert {run["resumed"]["weights_sha256"] for run in runs} == {result["unbroken"]["weights_sha256"]}


def test_a_stack_trains_on_all_of_fashion_mnist_and_its_cluster_is_stopped_again(lab, workspace, tmp_path, monkeypatch):
    assert "60,000 records" in clusterproof("data", "convert", tools.fashion_mnist(), tmp_path / "data").stdout
    assert metrics(report_of("data", "verify", tmp_path / "data/train"), "data.records")["records"] == 60_000
    monkeypatch.setenv("DATABRICKS_TOKEN", TOKEN)
    workspace.clusters[0]["state"] = "TERMINATED"
    workspace.throttled = {"jobs/runs/submit", "jobs/runs/get"}
    outputs = {"workspaceUrl": workspace.url, "workspaceResourceId": "/subscriptions/0", "clusterId": "c-1"}
    outputs |= {"workers": 2.0, "gpusPerWorker": 0.0, "dataPath": str(tmp_path / "data/train")}
    target = from_stack(outputs | {"checkpointPath": f"{ABFSS}/checkpoints"}, Options(patience=2))

    report = json.loads(prove(target, Terminal(), patience=2).to_json())

    assert {check for check, status in statuses(report).items() if status != "pass"} == {"gpu.health", "gpu.compute"}
    assert metrics(report, "spark.data")["records"] == 60_000
    trained = metrics(report, "training")
    assert (trained["dataset_examples"], trained["first_step"] + trained["steps"]) == (60_000, 59_000 // 96)
    assert trained["accuracy"] > 0.75 and trained["sample_accuracy"] >= 0.9
    assert (workspace.clusters[0]["state"], workspace.workspace, workspace.throttled) == ("TERMINATED", {}, set())


def test_colour_images_of_26_classes_are_trained_on_and_the_page_has_the_network(validate, tmp_path):
    images = [bytes(117 * label) + b"\xff" * 117 + bytes(3072 - 117 * (label + 1)) for label in range(26)]
    records = [tfrecord.frame(tfexample.encode({"image": image, "label": n})) for n, image in enumerate(images)]
    (tmp_path / "data").mkdir()
    for name in "ab":
        (tmp_path / "data" / name).write_bytes(b"".join(records) * 10)
    report = validate("--data", tmp_path / "data", "--html", tmp_path / "page.html")
    assert (report["verdict"], report["findings"], metrics(report, "training")["classes"]) == ("pass", [], 26)
    assert all(f'<th scope="row">{host}</th>' in (tmp_path / "page.html").read_text() for host in HOSTS)


def test_the_job_trains_on_one_file_with_two_workers_and_fails_when_one_dies(lab, tmp_path):
    clusterproof("data", "convert", "sample", tmp_path / "one", "--shards", 1)
    parameters = job_parameters(str(tmp_path / "one"), str(tmp_path / "saved"), workers=2, gpus=0)
    logs, error = lab.execute(job_script().encode(), [*parameters, "--steps=20"])
    assert not error
    assert {worker["host"]: worker["examples"] for worker in TRAINING.of(parse(logs))} == dict.fromkeys(HOSTS, 960)
    assert len(list(tmp_path.glob("saved/*/checkpoint-*-step-20-*/manifest.json"))) == 1
    with lab.fault("os._exit(7)", ["worker2"]):
        assert "training ended with 7 on worker2" in lab.execute(job_script().encode(), parameters)[1]


def test_ctrl_c_leaves_no_program_on_the_executors(lab):
    command = [*COMMAND, "validate", "--spark", MASTER, "--python", lab.python, "--workers", "2", "--only", "training"]
    with lab.fault("import time; time.sleep(600)"), subprocess.Popen(command, env=os.environ | lab.environment) as cli:
        try:
            wait_until(lambda: len(lab.programs()) == 2, "training to start")
        finally:
            cli.send_signal(signal.SIGINT)
        assert cli.wait(60) == 130
    wait_until(lambda: not lab.programs(), "the programs to end", 60)


def test_a_crash_gets_the_cause_that_it_gets_on_every_target(validate, tmp_path):
    assert_same_causes(lambda: validate("--quick", "--script", tmp_path / "job.py"), tmp_path / "job.py")


def test_a_script_gets_its_team(validate, tmp_path):
    padding = "# too long for a run's parameters\n" * 400
    (tmp_path / "job.py").write_text(f"{padding}import json, os\nassert json.loads(os.environ['TF_CONFIG'])['cluster']")
    assert statuses(validate("--quick", "--script", tmp_path / "job.py"))["spark.script"] == "pass"


def test_a_check_added_as_one_file_runs_in_a_barrier_stage(lab, tmp_path, monkeypatch):
    for name, value in lab.environment.items():
        monkeypatch.setenv(name, value)
    assert one_file.hosts_reached(tmp_path, spark=MASTER, python=lab.python, workers=2) == ("spark.accounts", HOSTS)
