"""The data commands and checkpoints on a real S3 server and on Azurite."""

import sys

import pytest

from tests.data.stores import ABFSS, S3
from tests.spark.lab.sandbox import sandbox
from tests.support import ROOT, clusterproof, metrics, report_of

pytestmark = pytest.mark.lab

SAVE_AND_RESTORE = """
import sys
from pathlib import Path
from clusterproof.programs.checkpoints import Checkpoints

assert Checkpoints(sys.argv[1]).restore(sys.argv[2]) is None
for step in range(4):
    with Checkpoints(sys.argv[1], keep=2).save(step) as folder:
        (folder / "weights").write_text(f"weights {step}")
store = Checkpoints(sys.argv[1]).store
store.put(Path(sys.executable), max(name for name in store.files() if name.endswith("weights")))
print(len(store.files()), Checkpoints(sys.argv[1]).restore(sys.argv[2]).step, Path(sys.argv[2], "weights").read_text())
"""


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    with sandbox(tmp_path_factory.mktemp("stores")) as box:
        box.create_buckets()
        yield box


@pytest.mark.parametrize("bucket", [S3, ABFSS], ids=["s3", "abfss"])
def test_convert_and_verify(stores, bucket):
    env = stores.environment
    for options in ([], ["--overwrite", "--shards", 2]):
        result = clusterproof("data", "convert", "sample", f"{bucket}/digits/", *options, env=env)
        assert result.returncode == 0, result.stderr
    for path, files, count in (("digits", 2, 5000), ("digits/train/train-00001-of-00002.tfrecord", 1, 2500)):
        found = metrics(report_of("data", "verify", f"{bucket}/{path}", env=env), "data.records")
        assert (found["files"], found["records"]) == (files, count)
    assert clusterproof("data", "verify", f"{bucket}/dig", env=env).returncode == 2


def test_a_wrong_key_is_not_taken_for_an_empty_bucket(stores):
    result = clusterproof("data", "verify", S3, env=stores.environment | {"AWS_SECRET_ACCESS_KEY": "another-fake-key"})
    assert result.returncode == 3 and "another-fake-key" not in result.stdout + result.stderr


@pytest.mark.parametrize("bucket", [S3, ABFSS], ids=["s3", "abfss"])
def test_checkpoints_are_pruned_and_a_damaged_one_is_passed_over(stores, bucket, tmp_path):
    arguments = ["-c", SAVE_AND_RESTORE, f"{bucket}/saved", tmp_path]
    status, output = stores.run(sys.executable, *arguments, env={"PYTHONPATH": str(ROOT)})
    assert status == 0 and "4 2 weights 2" in output, output
