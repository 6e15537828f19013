"""Examples out of a user's TFRecords, through tf.data.

Every worker reads every file and the schedule shards by example, so there may be fewer files than workers.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import tensorflow as tf

from .. import tfexample
from ..storage import Folder, open_store
from ..tfrecord import compression_of
from ..tfrecord_survey import sort_out
from .dataset import SIDE, Examples

MOST_EXAMPLES = 100_000  # 78 MB on each worker
CLASSES = 10


def load(location: str, image: str, label: str) -> Examples:
    images, labels = [], []
    for name, path in _local_files(location):
        try:
            for pixels, classes in _batches(path, image, label):
                images.append(pixels)
                labels.append(classes)
                if sum(map(len, labels)) >= MOST_EXAMPLES:
                    return Examples(np.concatenate(images)[:MOST_EXAMPLES], np.concatenate(labels)[:MOST_EXAMPLES])
        except (tf.errors.OpError, ValueError) as error:
            raise ValueError(f"{name}: {error}") from None
    if not labels:
        raise ValueError(f"{location} holds no TFRecords; `clusterproof data convert sample DST` makes some")
    return Examples(np.concatenate(images), np.concatenate(labels))


def _local_files(location: str) -> Iterator[tuple[str, Path]]:
    """TensorFlow opens neither s3:// nor abfss://, so such files pass through the local disk one at a time."""
    store = open_store(location)
    with tempfile.TemporaryDirectory(prefix="clusterproof-") as scratch:
        for name in sort_out(store.files())[0]:
            if isinstance(store, Folder):
                yield store.path(name), Path(store.path(name))
            else:
                store.get(name, Path(scratch, "shard"))
                yield store.path(name), Path(scratch, "shard")


def _batches(path: Path, image: str, label: str) -> Iterator[tuple[Any, Any]]:
    with path.open("rb") as file:
        compression = compression_of(file.read(12))
    for records in tf.data.TFRecordDataset(str(path), compression).batch(4096):
        layout = {name: (kind, length) for name, kind, length in tfexample.layout(records[0].numpy()) or ()}
        for name in (image, label):
            if name not in layout:
                raise ValueError(f"its examples have no feature {name!r}, only {sorted(layout)}")
        spec = {name: _spec(*layout[name]) for name in (image, label)}
        parsed = tf.io.parse_example(records, spec)
        yield _pixels(parsed[image].numpy(), image), _classes(parsed[label].numpy(), label)


def _spec(kind: str, length: int) -> Any:
    if kind == "bytes":
        return tf.io.FixedLenFeature([], tf.string)
    return tf.io.FixedLenFeature([length], tf.float32 if kind == "float" else tf.int64)


def _pixels(values: Any, name: str) -> Any:
    if values.dtype == object:
        return np.stack([_decode(value) for value in values])
    if values.shape[1] != SIDE * SIDE:
        raise ValueError(f"feature {name!r} has {values.shape[1]} values, not {SIDE} x {SIDE}")
    if values.dtype == np.float32 and values.max() <= 1:
        lowest = min(values.min(), 0)  # 0 to 1, or centred on 0
        values = (values - lowest) * 255 / (-2 * lowest or 1)
    return values.round().clip(0, 255).astype(np.uint8).reshape(-1, SIDE, SIDE)


def _decode(value: bytes) -> Any:
    if len(value) == SIDE * SIDE and not value.startswith((b"\x89PNG\r\n", b"\xff\xd8\xff\xe0")):
        return np.frombuffer(value, np.uint8).reshape(SIDE, SIDE)
    picture = tf.io.decode_image(value, channels=1, expand_animations=False)
    if picture.shape[:2] != (SIDE, SIDE):
        picture = tf.image.resize(picture, (SIDE, SIDE), "area")
    return picture.numpy()[..., 0].astype(np.uint8)


def _classes(values: Any, name: str) -> Any:
    if values.dtype == object or values.shape[1] not in (1, CLASSES):
        raise ValueError(f"feature {name!r} is neither one number nor a one-hot list of {CLASSES}")
    classes = values[:, 0] if values.shape[1] == 1 else values.argmax(axis=1)
    if classes.min() < 0 or classes.max() >= CLASSES:
        raise ValueError(f"feature {name!r} runs from {classes.min()} to {classes.max()}, not 0 to {CLASSES - 1}")
    return classes.astype(np.uint8)
