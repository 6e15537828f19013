"""What a validation has made and must remove, even while a check's thread is still making more."""

import sys
import threading
from collections.abc import Callable

from clusterproof.errors import CouldNotCheck
from clusterproof.report.text import safe


class Leftovers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._removals: dict[str, Callable[[], None]] = {}
        self._closed = False

    def make(self, what: str, make: Callable[[], None], remove: Callable[[], None]) -> None:
        """`remove` runs even if `make` failed halfway."""
        with self._lock:
            if self._closed:
                raise CouldNotCheck("the validation has ended.")
            self._removals[what] = remove
            make()

    def remove(self, what: str) -> None:
        with self._lock:
            if remove := self._removals.pop(what, None):
                try:
                    remove()
                except (CouldNotCheck, OSError) as error:
                    print(safe(f"warning: {what} may be left: {error}"), file=sys.stderr)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for what in list(self._removals):
            self.remove(what)
