"""The controller's end of the agent on one host."""

import base64
import contextlib
import itertools
import json
import re
import shlex
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import Any

from clusterproof.common.layout import ROOT
from clusterproof.common.threads import in_background
from clusterproof.hosts.model import Host
from clusterproof.launch.bundle import bundle
from clusterproof.programs.runtime.records import MARKER
from clusterproof.programs.runtime.redaction import redact
from clusterproof.report.model import Finding
from clusterproof.report.text import listing
from clusterproof.targets.mpi.transport.logins import login_semaphore
from clusterproof.targets.mpi.transport.ssh import Login, LoginError, openssh_command

HEARTBEAT_SECONDS = 10
SSH_FAILED = 255
# Failures that OpenSSH would meet too, so it is not tried.
_UNREACHABLE = "timed out|hangs|No route|unreachable|Connection refused|resolve hostname"
# Nothing is sent until sudo or our own Python asks for it. A profile that ends in `exec zsh` would run it as a command.
_WANTS_PASSWORD, _WANTS_PROGRAMS = "@clusterproof-sudo", "@clusterproof-ready"
_BOOTSTRAP = (
    f"import json,sys;print();print({_WANTS_PROGRAMS!r},flush=True);"
    "REQUEST=json.loads(sys.stdin.buffer.readline());exec(REQUEST['loader'])"
)
_PYTHONS = ("/usr/bin/python3", "python3", *(f"python3.{minor}" for minor in range(14, 7, -1)), "python")


class ProbeError(Exception):
    """A probe raised."""


class HostLost(ProbeError):
    """The agent is gone, or never started."""


def host_lost(hosts: list[str], during: str, evidence: Sequence[str] = ()) -> Finding:
    return Finding(
        cause="host-lost",
        hosts=hosts,
        found=f"{listing(hosts)} stopped answering during {during}",
        expected="hosts that stay up under load",
        fix=f"See whether {listing(hosts)} is on and has a link. Then read `journalctl -k` there, and with `-b -1` if "
        "it has rebooted.",
        evidence=list(evidence),
    )


def remote_command(host: Host, python: str | None) -> str:
    """The command that starts the agent, as the MPI user where that user exists. One line, for any login shell."""
    candidates = shlex.join([*_PYTHONS, *filter(None, [python])])
    start = (
        f'for p in {candidates}; do "$p" -ISc "import sys; sys.exit(sys.version_info < (3, 8))" 2>/dev/null '
        f'&& exec "$p" -ISc {shlex.quote(_BOOTSTRAP)}; done; echo "no Python 3.8 or newer was found"'
    )
    command = shlex.join(["exec", "sh", "-c", start])
    if not host.mpi_user:
        return command
    prompt = f"\"$(printf '\\n%s\\n ' {_WANTS_PASSWORD})\""  # on a line of its own
    user, sudo = shlex.quote(host.mpi_user), f"sudo -S -p {prompt}" if host.sudo_password else "sudo -n"
    become = f"su -l {user} -c {shlex.quote(command)}"
    choose = (
        f'if [ "$(id -un)" = {user} ]; then {command}; elif id {user} >/dev/null 2>&1; then '
        f'[ "$(id -u)" = 0 ] && exec {become}; exec {sudo} {become}; else {command}; fi'
    )
    return shlex.join(["exec", "sh", "-c", choose])


@lru_cache(maxsize=1)
def _request(folder: str) -> str:
    """The first message to a host. All hosts share one copy."""
    loader = (ROOT / "programs/probes/agent/loader.py").read_text()
    return json.dumps({"folder": folder, "loader": loader, "bundle": base64.b64encode(bundle()).decode()})


class Agent:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.login = Login(host)
        self._pending: dict[int, Future[Any]] = {0: Future()}
        self._numbers = itertools.count(1)
        self._stray_output: deque[str] = deque(maxlen=20)  # what the login shell or a failed start printed
        self._sending = threading.Lock()
        self._gone = threading.Event()
        self._write: Callable[[bytes], Any] | None = None
        self._hang_up: Callable[[], Any] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None

    def start(self, folder: str, python: str | None, seconds: float) -> None:
        command = remote_command(self.host, sys.executable if self.host.local else python)
        if self.host.local or self.host.prefix:
            self._serve(self._pipe([*self.host.prefix, "sh", "-c", command]), folder, seconds)
            return
        try:
            channel = self.login.run(command, seconds)
        except LoginError as refusal:
            if re.search(_UNREACHABLE, str(refusal)):
                raise
            self.login.close()
            with login_semaphore(self.login.server):
                self._start_by_openssh(command, folder, seconds, refusal)
        else:
            self._write, self._hang_up = channel.sendall, channel.shutdown_write
            self._serve(channel.makefile("rb"), folder, seconds)

    def _start_by_openssh(self, command: str, folder: str, seconds: float, refusal: LoginError) -> None:
        try:
            self._serve(self._pipe(openssh_command(self.host, command, seconds)), folder, seconds)
        except HostLost as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                if self._process and self._process.wait(1) == SSH_FAILED:  # ssh does not name a locked key
                    raise LoginError("\n".join([str(error), *re.findall(".* passphrase", str(refusal))])) from None
            raise

    def _pipe(self, command: list[str]) -> Iterable[bytes]:
        ours, theirs = socket.socketpair()  # one open file, where pipes would take two
        with theirs:  # in a session of its own, it survives Ctrl-C, so that clean-up can finish
            end = theirs.fileno()
            self._process = subprocess.Popen(command, stdin=end, stdout=end, stderr=end, start_new_session=True)
        self._socket, self._write, self._hang_up = ours, ours.sendall, lambda: ours.shutdown(socket.SHUT_WR)
        return ours.makefile("rb")

    def _serve(self, lines: Iterable[bytes], folder: str, seconds: float) -> None:
        ready = self._pending[0]
        in_background(
            self._listen, lines, {_WANTS_PASSWORD: self.host.sudo_password, _WANTS_PROGRAMS: _request(folder)}
        )
        try:
            ready.result(seconds)
        except TimeoutError:
            raise HostLost(
                "\n".join([f"no answer within {seconds:.0f} s of logging in", *self._stray_output])
            ) from None
        in_background(self._heartbeat)

    def ask(self, probe: str, **arguments: Any) -> Future[Any]:
        number = next(self._numbers)
        answer = self._pending[number] = Future()
        request = json.dumps({"id": number, "probe": probe, "arguments": arguments})
        in_background(self._send, request + "\n")  # writing to a host that has gone silent blocks
        if self._gone.is_set():
            self._fail_pending()
        return answer

    def stop(self, seconds: float) -> None:
        """Let the agent clean up, and wait for that."""
        if self._hang_up:
            in_background(self._hang_up)
            self._gone.wait(seconds)
        self.login.close()
        if self._process and not self.host.local:
            self._process.terminate()
        if self._socket:
            self._socket.close()

    def without_connection(self) -> "Agent":
        """A copy without the connection, so that the connection's memory can be freed."""
        record = Agent(self.host)
        record.login.address, record.login.key_was_unknown = self.login.address, self.login.key_was_unknown
        return record

    def _send(self, text: str) -> None:
        with self._sending, contextlib.suppress(OSError, EOFError, ValueError):  # the listener reports a lost host
            if self._write:
                self._write(text.encode())

    def _heartbeat(self) -> None:
        while not self._gone.wait(HEARTBEAT_SECONDS):
            self._send("\n")

    def _listen(self, lines: Iterable[bytes], when_asked: dict[str, str | None]) -> None:
        try:
            for raw in lines:
                line = raw.decode(errors="replace").strip()
                if line.startswith(MARKER):
                    self._deliver(json.loads(line.removeprefix(MARKER)))
                elif line in when_asked:
                    if answer := when_asked[line]:
                        when_asked[line] = None
                        self._send(f"{answer}\n")
                    elif self._hang_up:  # the password was wrong, and sudo will say so
                        self._hang_up()
                elif line:
                    self._stray_output.append(redact(line, [self.host.password, self.host.sudo_password])[:300])
        finally:
            self._gone.set()
            self._fail_pending()

    def _deliver(self, reply: dict[str, Any]) -> None:
        answer = self._pending.pop(reply["id"])
        if "error" in reply:
            answer.set_exception(ProbeError(reply["error"]))
        else:
            self._stray_output.clear()
            answer.set_result(reply["result"])

    def _fail_pending(self) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self._pending.popitem()[1].set_exception(
                    HostLost("\n".join(self._stray_output) or "the connection closed")
                )
