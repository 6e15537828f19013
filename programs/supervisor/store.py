"""What a controller does to jobs' folders. Arguments and results are what JSON can carry, with bytes in base64."""

from __future__ import annotations

import base64
import filecmp
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Dict, List, NamedTuple, Tuple, TypedDict

from ..runtime.tools import text
from . import claims, files
from .files import Entry, Piece
from .records import BASELINE, COPIES, JOB, LEADER_LOG, LOG, SLURM, STATE, WORK, Job, SlurmJob, State

HOME = "~/.clusterproof/jobs"
OWN_PYTHON = "{python}"  # in a command, the one that runs this
CACHE_SECONDS = 14 * 24 * 3600  # an unused block of a file is kept for this long
Manifest = Dict[str, Tuple[Entry, List[str]]]  # each file, with the digests of its blocks


class _Found(TypedDict):
    folder: str
    job: Job
    state: State | None
    has_leader: bool  # on this host
    now: float


class Found(_Found, total=False):
    slurm: SlurmJob
    slurm_said: str  # the end of the batch script's output
    reason: str  # why it waits


class Result(NamedTuple):
    """A file that the job has written."""

    name: str
    path: str
    entry: Entry
    host: str = ""  # set if another host wrote a different file of this name


def describe(folder: str) -> Found | None:
    # In this order, since a leader writes its last state and then exits.
    has_leader = claims.is_taken(f"leader {Path(folder).name}")
    is_slurms = Path(folder, SLURM) in Path(folder).glob("*")  # on NFS, only a listing shows new files at once
    job, state = files.load(Path(folder, JOB)), files.load(Path(folder, STATE))
    found = Found(folder=folder, job=job, state=state, has_leader=has_leader, now=time.time())
    if is_slurms:
        found.update({"slurm": files.load(Path(folder, SLURM)), "slurm_said": text(Path(folder, LEADER_LOG))[-2000:]})
    return found if job else None


def find(roots: list[str], pattern: str = "*") -> list[Found]:
    folders = {str(path.parent.resolve()) for root in roots for path in _path(root).glob(f"{pattern}/{JOB}")}
    return list(filter(None, map(describe, sorted(folders))))


def missing(root: str, digests: list[str]) -> list[str]:
    """The blocks that the cache lacks. The others count as used now, and old ones are dropped."""
    _path(root).mkdir(0o700, parents=True, exist_ok=True)
    _cache(root).mkdir(0o700, exist_ok=True)
    wanted, present = set(digests), set()
    for block in _cache(root).iterdir():
        with suppress(OSError):
            if block.name in wanted:
                os.utime(block)
                present.add(block.name)
            elif time.time() - block.stat().st_mtime > CACHE_SECONDS:
                block.unlink()
    return [digest for digest in digests if digest not in present]


def put(root: str, blocks: dict[str, str]) -> None:
    for digest, data in blocks.items():
        files.replace(_cache(root) / digest, base64.b64decode(data))


def create(root: str, job: Job, own: Manifest, sent: Manifest) -> str:
    """Make a job's folder from cached blocks: `own` are our files, and `sent` the user's. Returns its path."""
    folder = _path(root).resolve() / job["id"]
    folder.mkdir(0o700)
    try:
        work, notes = work_of(folder, job), []
        work.mkdir(parents=True, exist_ok=True)
        _unpack(root, own, folder)
        _unpack(root, sent, folder / WORK)
        if job["workdir"]:
            notes = _merge(folder / WORK, work, job["id"])
        files.save(folder / BASELINE, {"sent": list(sent), "files": files.scan(work, folder.parent)})
        files.replace(folder / LOG, "".join(f"clusterproof: {note}\n" for note in notes).encode())
        files.save(folder / JOB, job)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return str(folder)


def list_at_home(folder: str) -> None:
    """Link to a job's folder on a share, so that it is found whichever share is named later."""
    with suppress(OSError):
        _path(HOME).mkdir(0o700, parents=True, exist_ok=True)
        (_path(HOME) / Path(folder).name).symlink_to(folder)


def start(folder: str, command: list[str], stdin: str, environment: dict[str, str]) -> None:
    """Start the leader as a daemon, and return once it runs."""
    with open(Path(folder, LEADER_LOG), "w+b", opener=files.private) as log:
        leader = subprocess.Popen(
            [sys.executable if word == OWN_PYTHON else word for word in command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=folder,
            env={**os.environ, **environment},
            start_new_session=True,
        )
        with suppress(OSError, subprocess.TimeoutExpired):
            leader.communicate(stdin.encode(), 0.05)
        while not Path(folder, STATE).exists():
            if leader.poll() is not None and not Path(folder, STATE).exists():
                log.seek(0)
                raise ChildProcessError(f"its leader did not start: {log.read()[-1000:].decode(errors='replace')}")
            time.sleep(0.02)


def read(parts: list[tuple[str, int, int]]) -> list[str | None]:
    """For each path, offset and size: what the file holds there, or None if it is gone."""

    def part(path: str, offset: int, size: int) -> str | None:
        with suppress(FileNotFoundError), open(path, "rb") as file:  # noqa: PTH123 (the path may be empty)
            file.seek(offset)
            return base64.b64encode(file.read(size)).decode()
        return None

    return [part(*one) for one in parts]


def write(path: str, data: str, offset: int | None = None) -> None:
    """Replace a file, or with `offset` write into it. Either may be repeated after a lost answer."""
    if offset is None:
        files.replace(Path(path), base64.b64decode(data))
        return
    with os.fdopen(files.private(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
        file.seek(offset)
        file.write(base64.b64decode(data))


def results(folder: str) -> list[Result]:
    """The files that the job has written so far, on every host."""
    top = Path(folder)
    job, state = files.load(top / JOB), files.load(top / STATE) or {}
    work = work_of(top, job)
    written = files.changed(files.scan(work, top.parent), files.load(top / BASELINE)["files"])
    found = {(name, ""): Result(name, str(work / name), entry) for name, entry in written.items()}
    for copy in sorted((top / COPIES).glob("*"), key=lambda copy: int(copy.name.partition("-")[0])):
        for name, entry in files.scan(copy).items():
            other = found.get((name, ""))
            if not (other and is_same(Path(other.path), copy / name)):
                # While the job runs, a host's newer file takes the place of an earlier attempt's.
                is_newer = other and state.get("phase") == "running" and other.entry.mtime_ns < state["began"] * 1e9
                host = copy.name.partition("-")[2] if other and not is_newer else ""
                found[name, host] = Result(name, str(copy / name), entry, host)
    return [result._replace(entry=_with_relative_link(result, work)) for result in found.values()]


def _with_relative_link(result: Result, work: Path) -> Entry:
    """A link to another of the job's files must still lead there when both have been fetched."""
    if work not in Path(result.entry.link).parents:
        return result.entry
    return result.entry._replace(link=os.path.relpath(result.entry.link, (work / result.name).parent))


def remove(folder: str) -> None:
    """Remove a job's folder, but never its --workdir. The last job takes the cache with it."""
    top = Path(folder)
    for parent, folders, _ in os.walk(top):  # a job may have made its folders read-only
        for path in (Path(parent, name) for name in folders if not Path(parent, name).is_symlink()):
            with suppress(OSError):
                path.chmod(0o700)
    shutil.rmtree(top)
    with suppress(OSError):
        (_path(HOME) / top.name).unlink()
    if not any(top.parent.glob(f"*/{JOB}")):
        shutil.rmtree(_cache(str(top.parent)), ignore_errors=True)


def work_of(folder: Path, job: Job) -> Path:
    return _path(job["workdir"]) if job["workdir"] else folder / WORK


def is_same(one: Path, other: Path) -> bool:
    """Whether two files, links or folders have the same content."""
    first, second = Entry.of(one), Entry.of(other)
    return filecmp.cmp(one, other, shallow=False) if first.is_file and second.is_file else first == second


def _unpack(root: str, manifest: Manifest, top: Path) -> None:
    top.mkdir(exist_ok=True)
    for name, (entry, digests) in manifest.items():
        for number, digest in enumerate(digests or [""]):
            data = (_cache(root) / digest).read_bytes() if digest else b""
            files.receive(top, Piece(name=name, entry=entry, offset=number * files.PIECE_BYTES), data)


def _merge(sent: Path, work: Path, job: str) -> list[str]:
    """Move the sent files into a folder of the user's, losing none of its own. Returns what the user should know."""
    notes = []
    for name, entry in files.scan(sent).items():
        target = work / name
        if os.path.lexists(target):
            if is_same(sent / name, target) or (target.is_dir() and not entry.is_file):
                continue
            if not target.is_file() or target.stat().st_mtime_ns > entry.mtime_ns:
                notes.append(f"{target} is newer than the file that was sent, and stays")
                continue
            notes.append(files.keep_aside(work, name, job))
        if entry.is_file:  # no rename, which a cloud volume may refuse
            target.unlink(missing_ok=True)
            shutil.copyfile(sent / name, target)
            with suppress(OSError):
                shutil.copystat(sent / name, target)
        else:
            target.mkdir()
    shutil.rmtree(sent)
    return notes


def _path(path: str) -> Path:
    return Path(path).expanduser()


def _cache(root: str) -> Path:
    return _path(root) / ".cache"
