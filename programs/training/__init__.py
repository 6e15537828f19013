"""Data-parallel training of a small convolutional network: the one training program of every target."""

from __future__ import annotations

import argparse
import os


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="training", description=__doc__)
    parser.add_argument("--team", choices=["solo", "mpi", "strategy"], default="solo", help="how gradients are summed")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=96, help="global batch; raised to one example a worker")
    parser.add_argument("--seed", type=int, default=0)
    settings = parser.parse_args(arguments)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

    from .loop import train  # loads TensorFlow, which reads the variable above

    train(settings)
