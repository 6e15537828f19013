"""Data-parallel training of a small convolutional network: the one training program of every target."""

from __future__ import annotations

import argparse

from .. import frameworks


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="training", description=__doc__)
    frameworks.add_arguments(parser)
    parser.add_argument("--steps", type=int, help="the last step; by default 300, or one epoch if that is more")
    parser.add_argument("--batch", type=int, default=96, help="global batch; raised to one example a worker")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", help="TFRecords to train on, instead of the bundled digits")
    parser.add_argument("--image-feature", default="image")
    parser.add_argument("--label-feature", default="label")
    parser.add_argument("--checkpoint-dir", help="save here, and resume an unfinished run from here")
    parser.add_argument("--checkpoint-every", type=int, default=100, metavar="STEPS")
    settings = parser.parse_args(arguments)
    if settings.checkpoint_every < 1:
        parser.error("--checkpoint-every must be at least 1")

    from .loop import train

    with frameworks.take_seat(settings.framework, settings.gpu, settings.spare) as seat:
        train(settings, seat)
