"""How a leader starts its supervisors."""

from __future__ import annotations

import json
import os
import secrets
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from typing import Any

from .library import source
from .records import Launch, Place

KEPT_OUTPUT = 8000


class Launcher:
    """Starts nothing. This serves a platform that starts the supervisors itself, as Kubernetes does."""

    def start(self, contact: dict[str, Any], places: list[Place]) -> None:
        """Start a supervisor in each place, with the settings of bootstrap.py."""

    def has_failed(self) -> bool:
        return False

    def stop(self) -> str:
        """End what is left of it. Returns its last output."""
        return ""


class Commands(Launcher):
    """Starts the supervisors under mpiexec or srun or, where there is neither, by ssh."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, contact: dict[str, Any], places: list[Place]) -> None:
        self._output, self._processes = tempfile.TemporaryFile(dir="."), []  # noqa: SIM115 (`stop` closes it)
        program = source("supervisor/bootstrap.py")
        if "mpiexec" in self._launch:
            contact = {**contact, "slots": [place["ranks"] for place in places], "launch": secrets.token_hex(8)}
            contact["in_two_steps"] = "supervisors" in self._launch
            variables = {"CLUSTERPROOF_CONTACT": json.dumps(contact), "CLUSTERPROOF_BOOTSTRAP": program.hex()}
            run = "import os; exec(bytes.fromhex(os.environ['CLUSTERPROOF_BOOTSTRAP']))"
            if "supervisors" in self._launch:
                self._run([*self._launch["supervisors"], "-ISc", run, "supervisor"], variables, "")
            self._run([*self._launch["mpiexec"], "-ISc", run], variables, "")
            return
        for command, place in zip(self._launch["ssh"], places):
            self._run(command, {}, script_for({**contact, "name": place["name"]}))

    def has_failed(self) -> bool:
        return any(process.poll() for process in self._processes)

    def stop(self) -> str:
        deadline = time.monotonic() + 2
        for process in self._processes:
            for number in (signal.SIGTERM, signal.SIGKILL):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0.3))
                with suppress(OSError):
                    os.killpg(process.pid, number)
        with self._output as output:
            output.seek(max(output.seek(0, os.SEEK_END) - KEPT_OUTPUT, 0))
            return output.read().decode(errors="replace")

    def _run(self, command: list[str], variables: dict[str, str], stdin: str) -> None:
        process = subprocess.Popen(
            command,
            env={**os.environ, **self._launch["launcher_environment"], **variables},
            cwd="/",  # mpiexec looks for its own folder on every host
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            start_new_session=True,
        )
        self._processes.append(process)
        assert process.stdin
        with suppress(OSError), process.stdin:
            process.stdin.write(stdin.encode())


def script_for(contact: dict[str, Any]) -> str:
    """A program for Python's standard input that starts a supervisor, so that the token is on no command line."""
    program = source("supervisor/bootstrap.py")
    return f"import os; os.environ['CLUSTERPROOF_CONTACT'] = {json.dumps(contact)!r}; exec({program!r})\n"
