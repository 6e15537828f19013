"""A job's leader: `supervisor.leader FOLDER LAUNCH` runs its attempts until one succeeds, and records how it ended."""

from __future__ import annotations

import json
import math
import secrets
import signal
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from ..runtime import tcp
from . import claims, files, link
from .attempt import Attempt
from .folder import Folder
from .launchers import Commands, Launcher
from .records import ACTIVE, JOB, PROGRAMS, UV, Ending, Launch, Phase

PLACES_SECONDS = 3600  # for the controller to say where the job runs
FULL_DISK_SECONDS = 24 * 3600  # the last state is tried again for this long


def main(arguments: list[str]) -> None:
    folder, launch = Folder(Path(arguments[0])), json.loads(Path(arguments[1]).read_bytes())
    lead(folder, launch, Commands(launch) if {"mpiexec", "ssh"} & set(launch) else Launcher())


def lead(folder: Folder, launch: Launch, launcher: Launcher) -> None:
    leader = Leader(folder, launch, launcher)
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)  # an ignored signal would stay ignored in the ranks
    signal.signal(signal.SIGTERM, lambda *_: leader.terminated.set())
    if leader.run() in ACTIVE:
        raise SystemExit(1)  # so that the platform starts another


class Leader:
    def __init__(self, folder: Folder, launch: Launch, launcher: Launcher) -> None:
        self.folder, self.launch, self.launcher = folder, launch, launcher
        self.terminated = threading.Event()
        self._attempt: Attempt | None = None
        self._is_over, self._round = False, 0

    def run(self) -> Phase:
        folder, is_local = self.folder, self.launch["address"] == "127.0.0.1"
        if folder.state["phase"] not in ACTIVE:
            return folder.state["phase"]
        with claims.held(f"leader {folder.job['id']}"), tcp.free_ports(1, self.launch["ports"], is_local)[
            0
        ] as listener:
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
            if folder.state["began"]:
                folder.update(restarts=folder.state["restarts"] + 1)
                folder.say(f"its leader was replaced. Restart {folder.state['restarts']} of {folder.job['restarts']}.")
            folder.update()
            try:
                phase, ending = self._run_attempts(listener.getsockname()[1])
            finally:
                self._is_over = True
                with suppress(OSError):
                    listener.shutdown(socket.SHUT_RDWR)
            if phase != "running":
                (folder.path / UV).unlink(missing_ok=True)
            deadline = time.monotonic() + FULL_DISK_SECONDS
            while (
                not folder.update(phase=phase, ending=ending) and folder.path.exists() and time.monotonic() < deadline
            ):
                time.sleep(5)
        return phase

    def _run_attempts(self, port: int) -> tuple[Phase, Ending | None]:
        folder, launch, ending = self.folder, self.launch, None
        if not self._wait_for_places():
            return "cancelled" if folder.is_cancelled() else "lost", None
        job, state = folder.job, folder.state
        contact = {"addresses": [launch["address"]], "port": port, "token": launch["token"]}
        contact.update(seconds=20 * job["patience"], patience=job["patience"])
        gather_by = time.monotonic() + launch["later_wait" if state["restarts"] else "first_wait"]
        while True:
            self._round += 1
            attempt = self._attempt = Attempt(folder, launch, self._must_end)
            self.launcher.start({**contact, "round": self._round}, job["places"])
            seconds = min(gather_by - time.monotonic(), self._seconds_left() if ending else math.inf)
            if attempt.gather(seconds, self.launcher.has_failed):
                state["first_began"] = state["first_began"] or time.time()
                if attempt.prepare(self._seconds_left()):
                    attempt.run(self._seconds_left())
            attempt.stop()
            is_absent = bool(attempt.ending["absent"])
            if is_absent and ending:  # a lost host may still come back, and the earlier failure stays the reason
                again = time.monotonic() < gather_by
            else:
                ending = attempt.ending
                again = attempt.has_started and not attempt.has_succeeded and state["restarts"] < job["restarts"]
            again = again and self._seconds_left() > 0 and not folder.is_cancelled()
            attempt.close(again)
            attempt.ending["launcher"] = self.launcher.stop()
            if attempt.has_succeeded:
                return "succeeded", None
            if folder.is_cancelled():
                return "cancelled", None
            if self.terminated.is_set():
                ending["lost"][job["leader"]] = "it was told to stop"
                return "running" if again and launch.get("leader_is_replaced") else "failed", ending
            if not again:
                if is_absent and ending is not attempt.ending:
                    folder.say(f"cannot restart: {', '.join(attempt.ending['absent'][:6])} did not come back")
                return "failed", ending
            if is_absent:
                time.sleep(3)
            else:
                folder.update(restarts=state["restarts"] + 1)
                folder.say(f"{reason_of(ending)}. Restart {state['restarts']} of {job['restarts']}.")
                gather_by = time.monotonic() + launch["later_wait"]

    def _wait_for_places(self) -> bool:
        deadline = time.monotonic() + PLACES_SECONDS
        while not self.folder.job["places"]:
            if self._must_end() or time.monotonic() > deadline:
                return False
            time.sleep(0.1)
            self.folder.show_life()
            self.folder.job = files.load(self.folder.path / JOB)
        return True

    def _seconds_left(self) -> float:
        """The time limit counts from when every host first had a supervisor."""
        began = self.folder.state["first_began"]
        return (self.folder.job["timeout"] or math.inf) - (time.time() - began if began else 0)

    def _must_end(self) -> bool:
        return self.terminated.is_set() or self.folder.is_cancelled()

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        """Answer one connection. One that says nothing is a supervisor's watch on the network."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            link.keep_alive(connection, self.folder.job["patience"])
            peer = link.Link(connection)
            try:
                hello = peer.receive(longest=4096)
                if not secrets.compare_digest(hello["token"], self.launch["token"]):
                    return
                if hello["kind"] == "programs":
                    connection.sendall((self.folder.path / PROGRAMS).read_bytes())
                    return
                hello["clock"] -= time.time()  # now an offset, so that waiting below does not count
                # One that an earlier launch started is sent away.
                while not self._is_over and hello.get("round", self._round) == self._round:
                    if self._attempt and self._attempt.serve(peer, hello):
                        return
                    time.sleep(0.05)
                peer.send("close", again=False)
            finally:
                peer.close()


def reason_of(ending: Ending) -> str:
    for host in [*ending["lost"], *ending["frozen"]]:
        return f"{host} stopped answering"
    first = min(ending["failures"], key=lambda failure: failure["at"], default=None)
    if not first:
        return "it reached its time limit" if ending["timed_out"] else ending["launcher"][-300:] or "it did not finish"
    where = f"rank {first['rank']} failed on" if "rank" in first else "on"
    return f"{where} {first['host']}: {first['error'].splitlines()[0][:300]}"
