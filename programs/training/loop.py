"""The training loop, and the evidence that each worker gives of its part in it."""

from __future__ import annotations

import hashlib
import time
from argparse import Namespace

import numpy as np
import tensorflow as tf

from .. import emit
from . import model
from .dataset import Examples, Schedule, bundled_sample, split
from .teams import TEAMS, compiled

EARLY_STEPS = 10
PROGRESS_SECONDS = 2.0


def train(settings: Namespace) -> None:
    emit("progress", stage="joining")
    team = TEAMS[settings.team]()
    training, held_out = split(bundled_sample())
    schedule = Schedule(len(training.labels), max(settings.batch, team.size), settings.seed)
    start = state = model.initial_state(settings.seed)
    summed = team.summed(model.contribution)

    losses, step_seconds, shard, examples, reported = [], [], [], 0, 0.0
    while state.step < settings.steps:
        clock = time.monotonic()
        if clock - reported > PROGRESS_SECONDS:
            emit("progress", stage="training", step=state.step)
            reported = clock
        mine = schedule.indices(state.step)[team.rank :: team.size]
        if state is start:
            shard = mine.tolist()
        state, loss = model.advance(state, summed(state.weights, *training.take(mine)))
        losses.append(loss)
        examples += len(mine)
        step_seconds.append(time.monotonic() - clock)

    scores = model.logits(state.weights, held_out.images)
    emit(
        "training",
        rank=team.rank,
        size=team.size,
        device=tf.DeviceSpec.from_string(scores.device).device_type,
        tensorflow=tf.__version__,
        first_step=start.step,
        steps=len(losses),
        batch=schedule.batch,
        first_shard=shard,
        examples=examples,
        weights_sha256=hashlib.sha256(state.weights.tobytes()).hexdigest(),
        accuracy=float(np.mean(np.argmax(scores, axis=1) == held_out.labels)),
        # The first step traces the graph.
        steps_per_second=len(step_seconds[1:]) / (sum(step_seconds[1:]) or 1),
        losses=losses if team.rank == 0 else [],
        reference_losses=alone(start, training, schedule, min(EARLY_STEPS, len(losses))) if team.rank == 0 else [],
    )
    # No worker may leave while another still needs its end of the connection.
    team.summed(tf.identity)(np.ones(1, np.float32))


def alone(state: model.State, training: Examples, schedule: Schedule, steps: int) -> list[float]:
    """The losses of one process that takes each whole global batch."""
    whole = compiled(model.contribution)
    losses = []
    for _ in range(steps):
        state, loss = model.advance(state, whole(state.weights, *training.take(schedule.indices(state.step))))
        losses.append(loss)
    return losses
