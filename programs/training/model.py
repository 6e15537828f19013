"""Two convolutions and two dense layers over one flat vector of weights.

One vector makes the gradient one message and the state two arrays. The framework computes the gradient.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..frameworks import Network, Shapes
from .dataset import Examples

HIDDEN = [(5, 5, 1, 8), (3, 3, 8, 16), (5 * 5 * 16, 64)]  # the kernels of every layer but the output
LEARNING_RATE = 0.03
MOMENTUM = 0.9
# With 0, blank pixels would be exactly at ReLU's kink, where cuDNN's choice of algorithm changes the gradient.
FIRST_BIAS = 0.01


class State(NamedTuple):
    step: int
    weights: Any
    velocity: Any


def kernels(classes: int) -> list[tuple[int, ...]]:
    return [*HIDDEN, (HIDDEN[-1][-1], classes)]


def shapes(classes: int) -> Shapes:
    """Of each kernel and its bias, in the order of the vector."""
    return [shape for kernel in kernels(classes) for shape in (kernel, kernel[-1:])]


def contribution(network: Network, weights: Any, examples: Examples) -> Any:
    """One worker's part of a step as one vector: the gradient of its summed loss, that loss, and its example count."""
    return np.append(network.gradient(weights, *examples), np.float32(len(examples.labels)))


def initial_state(seed: int, classes: int) -> State:
    random = np.random.RandomState(seed)
    parts = []
    for kernel in kernels(classes):
        parts += [random.normal(0, np.sqrt(2 / np.prod(kernel[:-1])), kernel).ravel(), np.full(kernel[-1], FIRST_BIAS)]
    weights = np.concatenate(parts).astype(np.float32)
    return State(0, weights, np.zeros_like(weights))


def advance(state: State, total: Any) -> tuple[State, float]:
    """One step of momentum descent from the workers' summed contributions. Returns the mean loss too."""
    mean = total[:-1] / total[-1]
    velocity = MOMENTUM * state.velocity + mean[:-1]
    return State(state.step + 1, state.weights - LEARNING_RATE * velocity, velocity), float(mean[-1])
