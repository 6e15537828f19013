"""What a supervisor gets ready before its ranks start: GPUs, a working folder and a Python."""

from __future__ import annotations

import os
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ..probes.gpu import smi
from . import claims, environment
from .channel import Channel
from .copies import Copy
from .link import Message
from .records import UV, Job, Launch

NO_GPU = "no GPU is left"


def claim_host(channel: Channel, job: Job, launch: Launch, ranks: int) -> list[str]:
    """Take a GPU for each rank if the job uses them, and say with whom it shares this host."""
    gpus, is_scheduled = [], "slurm" in launch  # Slurm keeps jobs apart, and may number each one's GPUs from 0
    others = {f"job {one['id']} of {one['user']}": one for one in claims.neighbours() if one["id"] != job["id"]}
    if job["uses_gpus"]:
        visible = {**os.environ, **launch["environment"]}.get("CUDA_VISIBLE_DEVICES")
        every = list(map(str, range(smi.count()))) if visible is None else list(filter(None, visible.split(",")))
        gpus = every[:ranks] if is_scheduled else claims.take_gpus(job["id"], every, ranks)
        if len(gpus) < ranks:
            limit = f"{'this host has' if visible is None else 'CUDA_VISIBLE_DEVICES allows'} {len(every)}"
            held = "".join(f", and {name} holds {len(one['gpus'])}" for name, one in others.items() if one["gpus"])
            raise OSError(f"{NO_GPU} for worker {len(gpus)} of this host: {limit}{held}. See --workers")
    claims.take(f"job {job['id']} {job['user']}")
    if others and not is_scheduled:
        channel.say(f"this job shares the CPUs with {', '.join(others)}")
    return gpus


def working_folder(channel: Channel, order: Message) -> tuple[Path, Copy | None]:
    """The leader's folder if this host shares it, and otherwise a copy, which one supervisor of the host keeps up."""
    job, work = order["job"], Path(order["marker"]).parent
    if os.access(order["marker"], os.R_OK) and os.access(work, os.W_OK):
        return work, None
    if job["workdir"]:
        with suppress(OSError):  # the same path, where this host has it or can make it
            work.mkdir(parents=True, exist_ok=True)
    if is_ours := not (job["workdir"] and os.access(work, os.W_OK)):
        work = _own_folder() / "copies" / f"{job['id']}-{socket.gethostname()}"
        work.mkdir(0o700, parents=True, exist_ok=True)
    if not order["keeps_copy"]:
        return work, None
    copy = Copy(work, channel, is_ours)
    channel.send("list")
    copy.pull(channel.next()["files"], channel.download, job["id"], order["began"])
    return work, copy


def python(channel: Channel, order: Message, work: Path, scratch: Path) -> str:
    """This one, or that of --requirements. An environment is kept beside the jobs' folders if this host has them."""
    launch, folder = order["launch"], Path(order["folder"])
    if "requirements" not in launch:
        return sys.executable

    def get_uv() -> Path | None:
        channel.download([], scratch, "want-uv")
        return next((uv for uv in scratch.glob(UV) if environment.runs(uv)), None)

    parent = (folder.parent if os.access(folder, os.W_OK) else _own_folder()) / ".environments"
    variables = {**os.environ, **launch["environment"]}
    return str(environment.build(launch["requirements"], parent, work, variables, get_uv, channel.say, channel.check))


def _own_folder() -> Path:
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises for a user without an entry)
    return (home if os.access(home, os.W_OK) else Path(tempfile.gettempdir(), f"uid-{os.geteuid()}")) / ".clusterproof"
