"""Finding the odd hosts out."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import TypeVar

V = TypeVar("V", bound=Hashable)


def odd_ones(values: Mapping[str, V]) -> tuple[V, list[str]]:
    """The most common value, in a tie the first host's, and the hosts that differ from it."""
    usual = Counter(values.values()).most_common(1)[0][0]
    return usual, [host for host, value in values.items() if value != usual]


def grouped(values: Mapping[str, V]) -> dict[V, list[str]]:
    groups: dict[V, list[str]] = {}
    for host, value in values.items():
        groups.setdefault(value, []).append(host)
    return groups
