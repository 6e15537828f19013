"""Runs several programs in one launch: `together NAME ARGS --then NAME ARGS ...`. Each record says whose it is.

Under MPI they share the process, since MPI starts only once. Otherwise the framework is imported once, and each program
gets a fork, since a framework is set up only once.
"""

from __future__ import annotations

import os
import sys
from itertools import groupby

from .. import frameworks
from ..runtime import entry, team, workspace
from ..runtime.records import PART, PROGRESS

THEN = "--then"
BEGINNING = "starting the next program"


def main(arguments: list[str]) -> None:
    parts = [list(words) for is_between, words in groupby(arguments, lambda word: word == THEN) if not is_between]
    for number, (name, *own) in enumerate(parts):
        os.environ[PART] = str(number)
        PROGRESS.emit({"stage": BEGINNING})
        if team.is_mpi():
            entry.run(name, own)
            continue
        for framework in (one for one in frameworks.TITLES if f"--framework={one}" in own):
            frameworks.load(framework)
        if not (child := os.fork()):
            entry.run(name, own)
            sys.exit()
        if status := os.waitpid(child, 0)[1]:
            workspace.end_like(status)
        team.barrier()  # the next one takes the same ports
    del os.environ[PART]
