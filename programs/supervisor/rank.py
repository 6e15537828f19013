"""One process of the user's command: starts it, forwards its output, and says how it ended."""

from __future__ import annotations

import json
import os
import re
import select
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, Mapping, Sequence

from ..runtime import tools
from ..runtime.records import Raised
from ..runtime.tools import text
from . import processes
from .output import Lines

EXITED = "it exited with"
SAME_FAILURE_SECONDS = 5  # a child's exception is the cause of its wrapper's exit if that follows this soon


class Rank:
    def __init__(self, number: int, lines: Lines, write: Callable[[bytes], None], records: Path) -> None:
        """`write` gets its lines. Its Python processes leave their uncaught exceptions and stacks in `records`."""
        self.number, self.lines, self._write, self.records = number, lines, write, records
        self.process: subprocess.Popen[bytes] | None = None
        self._reader = threading.Thread(target=self._forward, daemon=True)
        self._failed_start = ""

    def start(self, command: Sequence[str], folder: Path, environment: Mapping[str, str], has_input: bool) -> None:
        self.records.mkdir()
        self.command, self.folder, self._environment = command, folder, environment
        try:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env={**environment, "PWD": str(folder), "CLUSTERPROOF_RECORDS": str(self.records)},
                stdin=subprocess.PIPE if has_input else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # Hydra talks to a rank through a descriptor that it must inherit.
                pass_fds=[int(environment["PMI_FD"])] if "PMI_FD" in environment else [],
                start_new_session=True,
            )
        except OSError as error:
            self._failed_start = f"cannot start {command[0]}: {error.strerror}"
            self._write(self.lines.feed(f"clusterproof: {self._failed_start}\n".encode(errors="replace")))
        else:
            self._reader.start()

    @property
    def code(self) -> int | None:
        """Its exit code, once processes.reap has seen it end."""
        return processes.codes.get(self.process.pid) if self.process else 127

    def drain(self, seconds: float) -> None:
        """Wait for the end of its output, which a process that it left running may still hold open."""
        if self.process:
            self._reader.join(seconds)

    def failure(self) -> Raised | None:
        """Why it failed, or is failing. None if it has succeeded, or runs on."""
        code, at = self.code, time.time()
        if code == 0:
            return None
        self.drain(0 if code is None else 0.2)
        output = self.lines.tail()
        failure = Raised(error=self._failed_start or f"{EXITED} {code}", traceback=output, rank=self.number, at=at)
        if code and (number := _signal_of(code, output)):
            name = next((one.name for one in signal.Signals if one == number), f"signal {number}")
            failure.update({"error": f"it died of {name}", "signal": number})
        elif raised := self._uncaught(at):
            failure.update({"error": raised["error"], "exception": raised["traceback"], "at": raised["at"]})
        elif code is None:
            return None
        return failure

    def can_import(self, python: str, module: str) -> bool:
        """Whether its Python finds a module on this host."""
        test = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
        with tools.started([python, "-c", test], cwd=self.folder, env=self._environment) as process:
            return process.wait() == 0

    def _uncaught(self, now: float) -> Raised | None:
        """The exception that ended the rank's own process, or that of a child just before the rank gave up."""
        found = []
        for file in self.records.glob("*.error"):
            with suppress(ValueError):
                raised = json.loads(text(file))
                for key in ("error", "traceback"):
                    raised[key] = self.lines.hide(raised[key].encode(errors="replace")).decode(errors="replace")
                is_last = raised["error"].splitlines()[-1][:200] in "\n".join(self.lines.tail().splitlines()[-4:])
                is_recent = self.code is not None and now - raised["at"] < SAME_FAILURE_SECONDS
                if (self.process and file.stem == str(self.process.pid)) or (is_last and is_recent):
                    found.append(raised)
        return max(found, key=lambda raised: raised["at"], default=None)

    def _forward(self) -> None:
        assert self.process and self.process.stdout
        with self.process.stdout as pipe:
            waiting = select.poll()
            waiting.register(pipe, select.POLLIN)
            while True:
                is_ready = waiting.poll(500)
                data = os.read(pipe.fileno(), 1 << 16) if is_ready else b""
                if lines := self.lines.rest() if is_ready and not data else self.lines.feed(data):
                    self._write(lines)
                if is_ready and not data:
                    return


def _signal_of(code: int, output: str) -> int:
    """The signal that killed the process, or 0. A shell exits with 128 + N for its command, and says so."""
    if 128 < code < 160:
        words = re.escape(signal.strsignal(code - 128) or "?")
        if re.search(
            rf"(?m)^{words}( \(core dumped\))?$|: +\d+ {words} ", "\n".join(output.splitlines()[-3:])
        ):  # dash, bash
            return code - 128
    return max(-code, 0)
