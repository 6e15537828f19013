"""What a validation has made and must remove, even while a check's thread is still making more."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from clusterproof.errors import CouldNotCheck
from clusterproof.report.text import safe

T = TypeVar("T")


class Leftovers:
    """Each is known by the way to remove it by hand, which is what the user is told if we cannot."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._removals: dict[str, Callable[[], object]] = {}
        self._closed = False

    def make(self, by_hand: str, make: Callable[[], T], remove: Callable[[], object]) -> T:
        """`remove` runs even if `make` failed halfway. Closing waits for `make`."""
        with self._lock:
            if self._closed:
                raise CouldNotCheck("the validation has ended.")
            self._removals[by_hand] = remove
            return make()

    def forget(self, by_hand: str) -> None:
        with self._lock:
            self._removals.pop(by_hand, None)

    def remove(self, by_hand: str) -> None:
        with self._lock:
            if remove := self._removals.pop(by_hand, None):
                try:
                    remove()
                except (CouldNotCheck, OSError, ValueError) as error:
                    reason = str(error).partition("\n")[0]
                    logging.getLogger(__name__).warning(safe(f"could not clean up ({reason}). {by_hand}"))

    def close(self) -> None:
        """Remove what is left, the latest first."""
        with self._lock:
            self._closed = True
            for by_hand in reversed(list(self._removals)):
                self.remove(by_hand)
