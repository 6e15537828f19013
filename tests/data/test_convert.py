import gzip
import struct

import pytest
from clusterproof.programs.storage import open_store, tfexample, tfrecord

from clusterproof.common.errors import BadInput
from clusterproof.data import idx
from clusterproof.data.convert import write_shards
from tests.support import clusterproof, metrics, report_of
from tests.targets.spark.standin import databricks

IMAGES = struct.pack(">4I", 0x803, 5, 2, 3) + bytes(range(30))
LABELS = struct.pack(">2I", 0x801, 5) + bytes([9, 8, 7, 6, 5])


def source(tmp_path, images=IMAGES, labels=LABELS):
    folder = tmp_path / "idx"
    folder.mkdir(exist_ok=True)
    (folder / "train-images-idx3-ubyte.gz").write_bytes(images)
    if labels is not None:
        (folder / "train-labels.idx1-ubyte").write_bytes(labels)
    return folder


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_converts_each_split_and_replaces_earlier_shards_only_when_told(tmp_path):
    folder, out = source(tmp_path, gzip.compress(IMAGES)), tmp_path / "out"
    (folder / "t10k-images-idx3-ubyte").write_bytes(IMAGES)
    (folder / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(LABELS))
    assert f"5 records in 5 files: {out}/test" in clusterproof("data", "convert", folder, out).stdout
    refused = clusterproof("data", "convert", folder, out, "--shards", 2)
    assert refused.returncode == 2 and "--overwrite" in refused.stderr

    assert clusterproof("data", "convert", folder, out, "--shards", 2, "--overwrite").returncode == 0

    assert names(out / "train") == ["_SUCCESS", "train-00000-of-00002.tfrecord", "train-00001-of-00002.tfrecord"]
    with (out / "train/train-00001-of-00002.tfrecord").open("rb") as file:
        assert [payload for _, payload in tfrecord.Reader(file).records()] == [
            tfexample.encode({"image": bytes(range(start, start + 6)), "label": label, "height": 2, "width": 3})
            for start, label in ((6, 8), (18, 6))
        ]


def test_nothing_is_lost_to_a_bad_source_or_a_folder_in_use(tmp_path):
    out = tmp_path / "out"
    cut = clusterproof("data", "convert", source(tmp_path, IMAGES[:-1]), out)
    assert cut.returncode == 2 and not out.exists()
    (out / "train").mkdir(parents=True)
    (out / "train/mine.tfrecord").write_text("mine")
    taken = clusterproof("data", "convert", source(tmp_path), out, "--overwrite")
    assert taken.returncode == 2 and names(out / "train") == ["mine.tfrecord"]


@pytest.mark.parametrize(
    ("images", "labels", "says"),
    [
        (IMAGES[:-1], LABELS, "images-idx3-ubyte.gz ends after 4 of its 5 items"),
        (IMAGES, LABELS + b"x", "labels.idx1-ubyte has extra data after"),
        (gzip.compress(IMAGES)[:-6], LABELS, "damaged gzip file"),
        (b"<html>Not found</html>", LABELS, "is not an IDX file"),
        (IMAGES, struct.pack(">2I", 0x801, 4) + bytes(4), "5 images, and .* 4 labels"),
        (struct.pack(">4I", 0x803, 5, 2**31, 2**31), LABELS, "declares 5 items"),
        (IMAGES, None, "no file of labels"),
    ],
    ids=range(7),
)
def test_a_bad_source_is_named(tmp_path, images, labels, says):
    with pytest.raises(BadInput, match=says):
        for split in idx.splits(open_store(source(tmp_path, images, labels)), tmp_path / "scratch"):
            write_shards(split, 2, tmp_path / "out", lambda: None)


def test_a_volume_through_the_files_api(tmp_path):
    volume = ["/Volumes/no-such-catalog/ml/data/my digits", "--databricks", "lab"]
    with databricks(tmp_path) as service:
        assert clusterproof("data", "convert", source(tmp_path), *volume, env=service.environment).returncode == 0
        assert metrics(report_of("data", "verify", *volume, env=service.environment), "data.records")["records"] == 5
    unmounted = clusterproof("data", "verify", volume[0])
    assert unmounted.returncode == 2 and "--databricks PROFILE" in unmounted.stderr
