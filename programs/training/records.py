"""What a worker reports when it has trained."""

from __future__ import annotations

from ..runtime.records import Kind, Record


class _Training(Record):
    rank: int
    size: int
    device: str
    gpu: str  # its UUID
    framework: str
    version: str
    first_step: int
    steps: int
    batch: int
    first_shard: list[int]
    examples: int
    dataset_examples: int
    checkpoints: int
    start_sha256: str
    weights_sha256: str
    accuracy: float
    steps_per_second: float
    step_spread: float
    losses: list[float]
    reference_losses: list[float]


class Training(_Training, total=False):
    """The extra fields are set only after training on the user's data."""

    classes: int
    guessing: float
    sample_accuracy: float


class Loader(Record):
    """How a data loader with worker processes fared."""

    needed: int  # bytes of /dev/shm, for all the ranks that share it
    free: int
    total: int
    error: str


LOADER: Kind[Loader] = Kind("loader")
TRAINING: Kind[Training] = Kind("training")
