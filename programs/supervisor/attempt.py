"""One attempt at a job, as its leader sees it: gathers the supervisors, starts the ranks, and stops them together."""

from __future__ import annotations

import math
import re
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Callable

from ..runtime import tcp
from ..runtime.records import Raised, Unreachable
from . import copies, files
from .folder import Folder
from .link import Link, Message
from .records import SAMPLE, SAMPLES, UV, Ending, Launch, Place, Sampled

ECHO_SECONDS = 1  # after one rank fails, others with the same fault get this long to report it
SPARE_SECONDS = 15  # for a supervisor to report, once the grace period is over
SILENT_SECONDS = 120  # a supervisor that sends no heartbeat for this long is frozen
CUT_OFF, NOT_COLLECTED = "a link to a peer was cut", "its files could not be brought to the job's folder"
LAST_SAMPLE_SECONDS, SHORTEST_SAMPLE_SECONDS, ANSWER_SECONDS = 5, 0.3, 2.5
# What a rank says when its peers have not come, or have gone.
GAVE_UP = re.compile(
    r"(?i)timed out (waiting|after)|collective operation timeout|wait timeout|socket timeout|monitoredBarrier"
    r"|DeadlineExceeded|DEADLINE_EXCEEDED|barrier timed out|Connection (closed|reset) by peer|UnavailableError"
)
MISSING_MODULE = re.compile(r"No module named '?([\w.]+)")


class Member:
    """A supervisor that has connected."""

    def __init__(self, index: int, place: Place, link: Link, hello: Message, kept: copies.Copies) -> None:
        self.index, self.link, self.said = index, link, {"hello": hello}
        self.place: Any = {**hello, **place}
        self.host: str = self.place["host"]
        self.copy = kept.folder_of(index, self.host)  # where its files arrive, if it shares none
        self.clock_ahead: float = hello["clock"]
        self.lost, self.is_frozen = "", False
        self.unsaved = ""  # why one of its files could not be kept
        self.input_wanted: int | None = None

    def has_said(self, kind: str) -> bool:
        return kind in self.said or bool(self.lost)

    def addresses(self) -> list[str]:
        """Where its peers watch it, and then a free port for each of its ranks."""
        return [tcp.join(self.place["address"], port) for port in self.said["ready"]["ports"]]


class Attempt:
    def __init__(self, folder: Folder, launch: Launch, must_end: Callable[[], bool]) -> None:
        self.folder, self.job, self.launch, self._must_end = folder, folder.job, launch, must_end
        self.ending = no_ending()
        self.copies = copies.Copies(folder.path, folder.job)
        self.has_started = self.has_succeeded = False
        self._members: dict[int, Member] = {}
        self._is_gathering, self._lock, self._news = True, threading.Lock(), threading.Event()
        self._cuts: list[tuple[Member, Message]] = []

    @property
    def members(self) -> list[Member]:
        return [member for _, member in sorted(self._members.copy().items())]

    def serve(self, link: Link, hello: Message) -> bool:
        """Take in a supervisor, and read from it until it leaves. False if this attempt is past gathering."""
        with self._lock:
            if not self._is_gathering:
                return False
            names = [place["name"] for place in self.job["places"]]
            if hello["name"] not in names:  # a pod that found room too late
                link.send("close", again=False)
                return True
            index = names.index(hello["name"])
            if index in self._members:
                self._members[index].link.close()
            member = self._members[index] = Member(index, self.job["places"][index], link, hello, self.copies)
        link.connection.settimeout(SILENT_SECONDS * max(self.job["patience"], 0.2))
        try:
            while True:
                self._news.set()
                self._handle(member, link.receive())
        except OSError as error:
            member.is_frozen = error.errno is None and "timed out" in str(error)
            member.lost = error.strerror or str(error)
            self._news.set()
        return True

    def gather(self, seconds: float, has_failed: Callable[[], bool]) -> bool:
        """Wait for a supervisor in every place."""

        def absent() -> list[Place]:
            present = {member.index for member in self.members if not member.lost}
            return [place for index, place in enumerate(self.job["places"]) if index not in present]

        self._wait(lambda: not absent() or has_failed() or self._must_end(), seconds)
        with self._lock:
            self._is_gathering = False
            self.ending["absent"] = [place.get("host") or f"worker {place['name']}" for place in absent()]
            self._members = {member.index: member for member in self.members if not member.lost}
        return not self.ending["absent"]

    def prepare(self, seconds: float) -> bool:
        """Have every host get its GPUs, files and environment."""
        marker = files.temporary_for(self.copies.work / f"{self.job['id']}-{time.time_ns()}")
        deadline = time.monotonic() + seconds
        marker.touch()  # a host that sees it shares the folder
        keepers = list({member.place["identity"]: member for member in reversed(self.members)}.values())
        # The others on a host start from the files that its first supervisor has fetched.
        for wave in (keepers, [member for member in self.members if member not in keepers]):
            for member in wave if not self._is_over() else ():
                member.link.send(
                    "prepare",
                    job=self.job,
                    launch=self.launch,
                    folder=str(self.folder.path),
                    marker=str(marker),
                    began=self.folder.state["first_began"],
                    keeps_copy=wave is keepers,
                    **{key: member.place.get(key) for key in ("host", "ranks", "ports")},
                )
            if not self._wait(partial(self._are_ready, wave), deadline - time.monotonic()):
                self.ending["timed_out"] = True
        marker.unlink()
        if self.copies.is_partial and any("list" in member.said for member in self.members):
            self.folder.say(
                f"{self.copies.work} is too large to copy, so hosts that do not share it lack its earlier files"
            )
        return not self._is_over()

    def run(self, seconds: float) -> None:
        """Start the ranks, and wait until all have ended, one has failed or `seconds` have passed."""
        members = self.members
        owners = [member for member in members for _ in range(member.place["ranks"])]
        # A GPU rank picks its card by LOCAL_RANK, among those of its own supervisor.
        groups = [member.index if self.job["uses_gpus"] else member.place["identity"] for member in owners]
        workers = [address for member in members for address in member.addresses()[1:]]
        self.has_started = True
        self.folder.update(phase="running", ranks=[member.host for member in owners], began=time.time())
        for at, member in enumerate(members):
            member.link.send(
                "start",
                first=sum(one.place["ranks"] for one in members[:at]),
                workers=workers,
                groups=groups,
                peers=[peer.addresses()[0] for peer in members[at + 1 :] + members[:at]],
                restarts=self.folder.state["restarts"],
                seconds=seconds + SPARE_SECONDS,  # in case this process hangs
            )
        self._supervise(seconds)
        if not self._must_end():
            self._wait(
                lambda: self._all_said("ended"), ECHO_SECONDS if self._is_over() and not self.ending["timed_out"] else 0
            )
            if any(GAVE_UP.search(failure["traceback"][-3000:]) for failure in self.ending["failures"][:1]):
                self.ending["samples"] = self._sample(SHORTEST_SAMPLE_SECONDS, self._must_end)
        have_succeeded = all(member.said.get("ended", {}).get("has_succeeded") for member in members)
        self.has_succeeded = have_succeeded and not self.ending["failures"]

    def stop(self) -> None:
        """End all ranks, with time to save, and collect the files of the hosts that have copies."""
        self._note_faults()
        failures = list(self.ending["failures"])
        self.ending["output"] = self.folder.tail.decode(errors="replace")
        modules = [name for failure in failures for name in MISSING_MODULE.findall(last_words(failure))]
        self._tell_all("stop", module="".join(modules[:1]))
        self._wait(lambda: self._all_said("ended"), self.job["grace"] + SPARE_SECONDS * self.job["patience"])
        # Of later failures, only an exception that was on its way is no result of the stop.
        first = min((one["at"] for one in failures), default=0)
        self.ending["failures"] = [one for one in self.ending["failures"] if one in failures or one["at"] < first]
        for member in self.members:
            if "module" in member.said:
                self.ending["has_module"][member.host] = member.said["module"]["is_found"]
            if not member.has_said("ended"):
                self.ending["frozen"].append(member.host)
                member.link.close()
        self._tell_all("finish")
        self._wait(lambda: self._all_said("pushed"))
        self.copies.publish()
        for member in self.members:
            pushed = member.said.get("pushed")
            if pushed and (problem := member.unsaved or "".join(pushed["unread"][:1])):
                error = f"{NOT_COLLECTED}, and stay in {pushed['folder']}: {problem}"
                self.ending["failures"].append(Raised(host=member.host, error=error, traceback="", at=time.time()))
                member.unsaved, self.has_succeeded = problem, False
            elif not pushed and "list" in member.said:
                self.folder.say(f"the last files of {member.host} did not arrive. They stay in its copy of the folder")
                self.ending["lost"].setdefault(member.host, member.lost)
                self.has_succeeded = False

    def close(self, again: bool) -> None:
        for member in self.members:
            member.link.send("close", again=again, has_files=not member.unsaved)
        self._wait(lambda: all(member.lost for member in self.members), 3)

    def _supervise(self, seconds: float) -> None:
        """Answer the controllers' requests for samples, and take some in the last seconds before the time limit."""
        deadline, last_seconds = time.monotonic() + seconds, min(LAST_SAMPLE_SECONDS, seconds / 3)
        request = self.folder.path / SAMPLE

        def has_ended() -> bool:
            return self._is_over() or self._all_said("ended")

        def seconds_to_spare() -> float:
            return deadline - last_seconds - time.monotonic()

        while self._wait(lambda: has_ended() or request.exists(), seconds_to_spare()) and not has_ended():
            with suppress(OSError):
                asked = files.load(request)
                request.unlink()
                samples = self._sample(min(asked["seconds"], seconds_to_spare()), has_ended)
                files.save(self.folder.path / SAMPLES, {"id": asked["id"], "ranks": samples})
        samples = [] if has_ended() else self._sample(deadline - time.monotonic() - 0.2, has_ended)
        if not self._wait(has_ended, deadline - time.monotonic()):
            self.ending.update({"timed_out": True, "samples": samples})

    def _sample(self, seconds: float, gives_up: Callable[[], bool]) -> list[Sampled]:
        """The ranks of a host that does not answer are left out."""
        number = time.time_ns()

        def answers() -> list[Message]:
            return [one.said["samples"] for one in self.members if one.said.get("samples", {}).get("id") == number]

        self._tell_all("sample", id=number, seconds=seconds)
        self._wait(lambda: gives_up() or len(answers()) == len(self.members), seconds + ANSWER_SECONDS)
        return [rank for answer in answers() for rank in answer["ranks"]]

    def _note_faults(self) -> None:
        for member in self.members:
            if member.is_frozen:
                self.ending["frozen"].append(member.host)
            elif member.lost and "ended" not in member.said:
                self.ending["lost"][member.host] = member.lost
        if self._cuts:
            for member in self.members:
                errors = {cut["address"]: cut["error"] for one, cut in self._cuts if one is member}
                address = member.addresses()[0]
                self.ending["unreachable"].append(
                    Unreachable(host=member.host, rank=member.index, address=address, errors=errors)
                )

    def _handle(self, member: Member, message: Message) -> None:
        kind, own = message["kind"], member.copy
        member.said[kind] = message
        if kind == "output":
            self.folder.log(message["data"])
        elif kind == "input":
            member.input_wanted = message["offset"]
        elif kind == "failed":
            failure = message["failure"]
            failure.update(host=member.host, at=failure["at"] - member.clock_ahead)
            self.ending["failures"].append(failure)
        elif kind == "cut":
            self._cuts.append((member, message))
            self.ending["failures"].append(Raised(host=member.host, error=CUT_OFF, traceback="", at=time.time()))
        elif kind == "list":
            member.link.send("list", files={name: entry for name, (_, entry) in self.copies.offer(own).items()})
        elif kind in ("want", "want-uv"):
            offered = self.copies.offer(own)
            paths = {name: offered[name][0] for name in message["names"]}
            copies.send(member.link, {UV: self.folder.path / UV} if kind == "want-uv" else paths)
            member.link.send("sent")
        elif kind == "piece":
            self._receive(member, own, message)
        elif kind == "gone":
            self.copies.forget(own, message["names"])

    def _receive(self, member: Member, own: Path, message: Message) -> None:
        try:
            files.receive(own, message["piece"], message["data"])
        except OSError as error:  # the job goes on, and the host keeps its copy
            member.unsaved = member.unsaved or f"{message['piece']['name']}: {error.strerror}"

    def _are_ready(self, members: list[Member]) -> bool:
        return self._is_over() or all(member.has_said("ready") for member in members)

    def _is_over(self) -> bool:
        is_lost = any(member.lost and "ended" not in member.said for member in self.members)
        return bool(self.ending["failures"]) or self.ending["timed_out"] or is_lost or self._must_end()

    def _all_said(self, kind: str) -> bool:
        return all(member.has_said(kind) for member in self.members)

    def _tell_all(self, kind: str, **fields: Any) -> None:
        for member in self.members:
            member.link.send(kind, **fields)

    def _wait(self, is_done: Callable[[], bool], seconds: float = math.inf) -> bool:
        deadline = time.monotonic() + seconds
        while not is_done():
            if time.monotonic() >= deadline:
                return False
            self._news.wait(0.1)
            self._news.clear()
            self.folder.show_life()
            for member in self.members:
                with suppress(OSError):
                    if member.input_wanted is not None and (data := self.folder.input(member.input_wanted)) is not None:
                        member.input_wanted = None
                        member.link.send("input", data)
        return True


def last_words(failure: Raised) -> str:
    """A rank's uncaught error, or else its last line. It survived all before, and any traceback that it printed."""
    if failure.get("exception"):
        return failure["error"]
    before, _, last = failure["traceback"].rstrip().rpartition("\n")
    return "" if re.search(r'File ".*", line \d+.*(\n .*)*\Z', before) else last


def no_ending() -> Ending:
    return Ending(
        failures=[],
        unreachable=[],
        lost={},
        frozen=[],
        absent=[],
        launcher="",
        output="",
        has_module={},
        timed_out=False,
    )
