"""Writes examples as sharded TFRecords. They go to local disk first, so a bad source leaves the output unchanged."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from clusterproof.common.errors import BadInput
from clusterproof.data.idx import Split
from clusterproof.programs.probes.tfrecord_survey import split_shards_and_notes
from clusterproof.programs.storage import Store, tfexample, tfrecord

_SHARD_NAME = re.compile(r"([^/]+)/\1-\d{5}-of-\d{5}\.tfrecord")
DONE = "_SUCCESS"


def earlier_shards(destination: Store, splits: list[Split], overwrite: bool) -> list[str]:
    """List the shards that an earlier conversion left in these splits' folders. Any other data there is an error."""
    present = destination.files()
    if "" in present:
        raise BadInput(f"{destination.location} is a file", "Give a folder to write into.")
    folders = tuple(f"{split.name}/" for split in splits)
    shards = [name for name in split_shards_and_notes(present)[0] if name.startswith(folders)]
    if foreign := [name for name in shards if not _SHARD_NAME.fullmatch(name)]:
        raise BadInput(f"{destination.path(foreign[0])} would be mixed in with the shards", "Choose another folder.")
    if shards and not overwrite:
        raise BadInput(f"{destination.path(shards[0])} exists", "Pass --overwrite to replace the earlier shards.")
    return shards


def write_shards(split: Split, shards: int, folder: Path, advance: Callable[[], None]) -> list[str]:
    """Write the examples round-robin, so that each shard has every class even if the source is sorted."""
    count = min(shards, split.count)
    names = [f"{split.name}/{split.name}-{index:05d}-of-{count:05d}.tfrecord" for index in range(count)]
    (folder / split.name).mkdir(parents=True)
    height, width = split.shape
    with ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("wb")) for name in names]
        for index, (image, label) in enumerate(split.examples):
            example = tfexample.encode({"image": image, "label": label, "height": height, "width": width})
            files[index % count].write(tfrecord.frame(example))
            advance()
    return names


def publish(
    folder: Path, names: list[str], destination: Store, earlier: list[str], advance: Callable[[], None]
) -> None:
    """Copy the shards to the destination. Each split's _SUCCESS marker is removed first and written last."""
    markers = sorted({f"{name.partition('/')[0]}/{DONE}" for name in names})
    if earlier:
        for marker in markers:
            destination.remove(marker)
    for name in names:
        destination.put(folder / name, name)
        advance()
    for name in set(earlier) - set(names):
        destination.remove(name)
    (folder / DONE).touch()
    for marker in markers:
        destination.put(folder / DONE, marker)
