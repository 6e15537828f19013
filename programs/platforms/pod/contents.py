"""The frameworks that this container's Python has."""

from __future__ import annotations

from ...frameworks import installed
from .records import CONTENTS


def main(arguments: list[str]) -> None:
    CONTENTS.emit({"frameworks": installed()})
