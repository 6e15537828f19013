"""The files of a job's folder. Every later release must read them: add keys, but never rename or remove one."""

from __future__ import annotations

from typing import Literal, TypedDict

from ..runtime.records import Raised, Unreachable

FORMAT = 1
JOB, STATE, LOG, BASELINE = "job.json", "state.json", "log", "baseline.json"
WORK, COPIES = "work", "hosts"  # the job's files, and those of hosts that do not share them
INPUT, INPUT_ENDED, CANCEL, REPORT = "input", "input-ended", "cancel", "report.json"  # written by controllers
SAMPLE, SAMPLES = "sample.json", "samples.json"  # a controller's request for the ranks' places, and the answer
LEADER_LOG, SLURM = "leader.log", "slurm.json"
PROGRAMS, UV = "programs.pyz", "uv"

Phase = Literal["queued", "running", "succeeded", "failed", "cancelled", "lost"]
ACTIVE = ("queued", "running")


class Place(TypedDict, total=False):
    """Where one supervisor runs."""

    name: str  # what it calls itself to the leader
    host: str
    ranks: int
    address: str  # by default, the one from which it reaches the leader
    ports: list[int] | None  # the first and last that a firewall leaves open


class Source(TypedDict):
    """Where the job's files came from."""

    host: str
    folder: str
    is_whole: bool  # whether what git ignores was sent too


class Job(TypedDict):
    format: int
    id: str
    name: str
    user: str
    command: list[str]  # with its secrets hidden
    started: str
    source: Source
    workdir: str  # where it runs, if not in its folder
    leader: str  # the host
    places: list[Place]  # empty until the platform has found room
    uses_gpus: bool
    restarts: int
    timeout: float | None
    grace: float
    patience: float


class Requirements(TypedDict):
    file: str  # among the job's files
    key: str  # changes with all that the environment is built from


class SlurmJob(TypedDict):
    id: str
    ended: str  # its last state, such as NODE_FAIL, if a controller saw that before Slurm forgot it


class SlurmLaunch(TypedDict):
    python: str
    srun: list[str]  # the options of the ranks' step
    known: dict[str, Place]  # by node, the host and the address of those that the user has listed


class Launch(TypedDict, total=False):
    """What starts the job. It holds secrets, so it is never written to the folder."""

    command: list[str]
    environment: dict[str, str]
    secrets: list[str]  # the values to hide
    has_platform_secrets: bool  # whether a stack has put secrets in the workers' own environment
    requirements: Requirements
    token: str
    address: str  # the leader's
    ports: list[int] | None  # for the leader
    mpiexec: list[str]  # starts Python once for each rank
    slurm: SlurmLaunch
    supervisors: list[str]  # under Slurm, the same for the supervisors' own step
    ssh: list[list[str]]  # without MPI: for each place, a command that runs Python on its standard input
    launcher_environment: dict[str, str]
    leader_is_replaced: bool  # whether the platform starts another if it fails
    gpus: dict[str, int] | int  # on Spark, as in its Plan
    first_wait: float  # seconds for all supervisors to connect
    later_wait: float  # the same, before a restart


class Spot(TypedDict):
    """A `stacks.Where`, and in how many samples a rank was there."""

    file: str
    line: int
    function: str
    text: str
    call: str
    waits: str
    lines: list[int]
    loader: str
    state: str
    samples: int


class Sampled(TypedDict):
    """Where one rank was during a few seconds."""

    rank: int
    host: str
    samples: int
    waiting: int  # the samples in which it waited for other ranks, or may have
    moves: int  # how often it had gone on since the last sample
    places: list[Spot]  # the commonest first


class _Ending(TypedDict):
    failures: list[Raised]
    unreachable: list[Unreachable]
    lost: dict[str, str]  # by host: the error of its connection
    frozen: list[str]
    absent: list[str]  # the hosts whose supervisors never connected
    launcher: str  # its last output
    output: str  # the end of the log
    has_module: dict[str, bool]  # by host, if a rank failed to import one
    timed_out: bool


class Ending(_Ending, total=False):
    """Why an attempt failed. All empty if it did not."""

    samples: list[Sampled]  # from just before its time limit, or just after a rank gave up on its peers


class State(TypedDict):
    phase: Phase
    restarts: int
    ranks: list[str]  # the host of each
    first_began: float  # when the first attempt did, or 0
    began: float  # when the latest attempt did
    seen: float  # when the leader last wrote this
    input_read: int
    ending: Ending | None


def first_state() -> State:
    return State(phase="queued", restarts=0, ranks=[], first_began=0, began=0, seen=0, input_read=0, ending=None)
