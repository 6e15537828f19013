"""Examples out of a user's TFRecords.

Every worker reads every file and the schedule shards by example, so there may be fewer files than workers.
"""

from __future__ import annotations

import tempfile
from itertools import chain, islice
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from ..frameworks import Framework
from ..probes.tfrecord_survey import split_shards_and_notes
from ..runtime.records import PROGRESS
from ..storage import Folder, open_store, tfexample
from ..storage.images import shape_of
from .dataset import DIGITS, SIDE, Examples, Unusable

MOST_EXAMPLES = 100_000  # 78 MB on each worker
BATCH_BYTES, BATCH_EXAMPLES = 16 << 20, 4096
_SIDES = "height", "width"
_PICTURES = (
    b"\x89PNG\r\n",
    b"\xff\xd8\xff\xe0",
    b"\xff\xd8\xff\xe1",
    b"\xff\xd8\xff\xdb",
    b"\xff\xd8\xff\xee",
    b"GIF8",
)


def load(framework: Framework, location: str, image: str, label: str) -> Examples:
    """Load the examples, with images of any size and colour converted to 28 x 28 grey."""
    images, labels = [], []
    for name, path in _local_files(location):
        try:
            for pixels, classes in _batches(framework, path, image, label):
                PROGRESS.emit({"stage": "reading"})
                images.append(pixels)
                labels.append(classes)
                if sum(map(len, labels)) >= MOST_EXAMPLES:
                    return _examples(images, labels)
        except ValueError as error:
            raise Unusable(f"{name}: {error}") from None
        except OSError as error:
            raise ValueError(f"{name}: {error}") from None
    if not labels:
        raise ValueError(f"{location} holds no TFRecords; `clusterproof data convert sample DST` makes some")
    return _examples(images, labels)


def _examples(images: list[Any], labels: list[Any]) -> Examples:
    pixels, classes = (np.concatenate(batches)[:MOST_EXAMPLES] for batches in (images, labels))
    if classes.min() < 0 or classes.max() >= DIGITS:  # renumber other ids, such as 1 to 26, from 0
        return Examples(pixels, np.unique(classes, return_inverse=True)[1].astype(np.int32))
    return Examples(pixels, classes.astype(np.uint8))


def _local_files(location: str) -> Iterator[tuple[str, Path]]:
    """Each data file's name and local path. Files at s3:// or abfss:// are downloaded."""
    store = open_store(location)
    with tempfile.TemporaryDirectory(prefix="clusterproof-") as scratch:
        for name in split_shards_and_notes(store.files())[0]:
            if isinstance(store, Folder):
                yield store.path(name), Path(store.path(name))
            else:
                store.get(name, Path(scratch, "shard"))
                yield store.path(name), Path(scratch, "shard")


def _batches(framework: Framework, path: Path, image: str, label: str) -> Iterator[tuple[Any, Any]]:
    records = framework.records(path)
    first = list(islice(records, 16))
    size = min(BATCH_EXAMPLES, BATCH_BYTES // max([1, *map(len, first)]) or 1)
    remaining = map(tfexample.decode, chain(first, records))
    while examples := list(islice(remaining, size)):
        has_sides = all(one.get(side, ("",))[0] == "int64" for one in examples for side in _SIDES)
        sizes = np.hstack([_column(examples, side) for side in _SIDES]).tolist() if has_sides else [[]] * len(examples)
        yield _pixels(framework, _column(examples, image), sizes), _classes(_column(examples, label), label)


def _column(examples: list[dict[str, tuple[str, list[bytes]]]], name: str) -> Any:
    """One feature of all the examples: a row of numbers for each, or a byte string."""
    for example in examples:
        if name not in example:
            raise ValueError(f"its examples have no feature {name!r}, only {sorted(example)}")
    kinds, values = zip(*(example[name] for example in examples))
    if set(kinds) == {"bytes"} and {len(one) for one in values} == {1}:
        return np.array([one[0] for one in values], object)
    read = {"float": lambda raw: np.frombuffer(raw, "<f4"), "int64": _varints}.get(kinds[0])
    rows = [read(b"".join(one)) for one in values] if read and len(set(kinds)) == 1 else []
    if len({len(row) for row in rows}) != 1 or not len(rows[0]):
        raise ValueError(f"feature {name!r} is neither one byte string nor the same number of values in each example")
    return np.stack(rows)


def _varints(raw: bytes) -> Any:
    """Protobuf's integers: seven bits to a byte, lowest first, and the top bit set on all but the last."""
    data = np.frombuffer(raw, np.uint8)
    starts = np.flatnonzero(np.append(True, data < 128)[:-1])
    places = np.arange(len(data)) - np.repeat(starts, np.diff(starts, append=len(data)))
    return np.add.reduceat((data & 127).astype(np.int64) << 7 * places, starts)


def _pixels(framework: Framework, values: Any, sizes: list[list[int]]) -> Any:
    """A batch as 28 x 28 grey images. `sizes` has each one's height and width, or nothing if they are unknown."""
    if values.dtype == object:
        return np.stack([_decode(framework, value, sizes[index]) for index, value in enumerate(values)])
    if values.dtype == np.float32 and values.min() < 0:  # centred or standardised
        values = (values - values.min()) * 255 / (np.ptp(values) or 1)
    elif values.dtype == np.float32 and values.max() <= 1:
        values = values * 255
    return _reshaped(framework, values.round().clip(0, 255).astype(np.uint8), sizes[0])


def _decode(framework: Framework, value: bytes, size: list[int]) -> Any:
    # A bitmap's header holds its length, which tells it from raw pixels that begin with the same two bytes.
    if value.startswith((*_PICTURES, b"BM" + len(value).to_bytes(4, "little"))):
        return _resized_to_grey(framework, framework.decode_image(value)[None])[0]
    return _reshaped(framework, np.frombuffer(value, np.uint8)[None], size)[0]


def _reshaped(framework: Framework, rows: Any, size: list[int]) -> Any:
    shape = shape_of(rows.shape[1], *size)
    if not shape:
        raise ValueError(f"an image has {rows.shape[1]} values, which make no rectangle, and is not a PNG or JPEG")
    return _resized_to_grey(framework, rows.reshape(-1, *shape))


def _resized_to_grey(framework: Framework, images: Any) -> Any:
    if images.shape[1:3] != (SIDE, SIDE):
        images = framework.resize(images, SIDE)
    return images.mean(axis=3).astype(np.uint8)


def _classes(values: Any, name: str) -> Any:
    if values.dtype == object:
        raise ValueError(f"feature {name!r} is neither one number nor a one-hot list")
    return values[:, 0].astype(np.int64) if values.shape[1] == 1 else values.argmax(axis=1)
