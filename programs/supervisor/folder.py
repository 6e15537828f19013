"""A job's folder, as its leader keeps it. A full disk is no reason to end the job, so no write here raises."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import files
from .records import CANCEL, INPUT, INPUT_ENDED, JOB, LOG, STATE, Job, State, first_state

ALIVE_SECONDS = 10  # the state is written at least this often
SYNC_SECONDS = 0.5
INPUT_BYTES, KEPT_BYTES = 1 << 16, 1 << 13


class Folder:
    def __init__(self, path: Path, echoes: bool = False) -> None:
        """If it `echoes`, the log goes to standard output too."""
        self.path, self._echoes = path, echoes
        self.job: Job = files.load(path / JOB)
        self.state: State = files.load(path / STATE) or first_state()
        self._log = open(path / LOG, "ab", buffering=0, opener=files.private)  # noqa: SIM115 (open for life)
        self.tail, self._synced = b"", 0.0
        self._logging, self._dropped, self._written, self._input_read = threading.Lock(), 0, 0.0, 0

    def log(self, lines: bytes) -> None:
        with self._logging:
            if self._echoes:
                print(lines.decode(errors="replace"), end="", flush=True)
            self.tail = (self.tail + lines[-KEPT_BYTES:])[-KEPT_BYTES:]
            note = f"\nclusterproof: {self._dropped:,} bytes of output did not fit on the disk\n" * bool(self._dropped)
            written = 0
            with suppress(OSError):
                written = self._log.write(note.encode() + lines)
            self._dropped = 0 if written == len(note) + len(lines) else self._dropped + len(lines)

    def say(self, text: str) -> None:
        self.log(f"clusterproof: {text}\n".encode(errors="replace"))

    def update(self, **changes: Any) -> bool:
        """Change the state. Returns whether that could be written."""
        self.state.update({**changes, "seen": time.time(), "input_read": self._input_read})  # type: ignore[typeddict-item]
        self._written = time.monotonic()
        self._sync()
        with suppress(OSError):
            files.save(self.path / STATE, self.state)
            return True
        return False

    def show_life(self) -> None:
        seconds = ALIVE_SECONDS if self._input_read == self.state["input_read"] else 0.3
        if time.monotonic() - self._written > seconds:
            self.update()
        elif time.monotonic() - self._synced > SYNC_SECONDS:
            self._sync()

    def _sync(self) -> None:
        """On NFS, other hosts see the log once it is closed, and this one sees their new files once it lists them."""
        self._synced = time.monotonic()
        with suppress(OSError):
            os.close(os.dup(self._log.fileno()))
            next(self.path.iterdir(), None)

    def is_cancelled(self) -> bool:
        return (self.path / CANCEL).exists()

    def input(self, offset: int) -> bytes | None:
        """The next of rank 0's standard input: empty at its end, and None until more has come."""
        has_ended, data, self._input_read = (self.path / INPUT_ENDED).exists(), b"", offset
        with suppress(FileNotFoundError), (self.path / INPUT).open("rb") as file:
            file.seek(offset)
            data = file.read(INPUT_BYTES)
        return data or (b"" if has_ended else None)
