"""Finds the checks that every target shares, and fits them to one target."""

import importlib
import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from clusterproof.common.options import Options, flag
from clusterproof.launch import Runner
from clusterproof.validation import checks
from clusterproof.validation.engine import Check, Outcome, Skip
from clusterproof.validation.target import Validation


@dataclass(frozen=True)
class SharedCheck:
    """A check that runs on every target. Each module of `checks` defines one, as CHECK."""

    name: str  # its id, after the target's prefix; with `prefixed` false, the whole id
    title: str
    run: Callable[[Validation[Runner]], Outcome]
    deadline: float = 600
    position: int = 50  # among the shared checks
    option: str = ""  # the option without which it is left out
    unless: tuple[str, ...] = ()  # shared checks that must not have failed
    after: tuple[str, ...] = ()  # shared checks that run first, whatever their result
    quick: bool = True
    prefixed: bool = True
    uses_a_framework: bool = False
    applies: Callable[[Validation[Runner]], bool] = lambda _: True  # whether leaving it out leaves anything unchecked


def shared_checks(
    prefix: str,
    options: Options,
    *,
    needs: str,
    with_a_framework: tuple[str, ...] = (),
    overhead: float = 0,
    always_listed: Collection[str] = (),
) -> list[Check[Any]]:
    """The shared checks for one target, to follow its preflight, whose last step is `needs`.

    Those that use a framework are also skipped if a check in `with_a_framework` failed.
    `overhead` is how long its platform may take to start a check's jobs. A check that is `always_listed` shows as
    skipped when its option is not given.
    """
    names = [module.name for module in pkgutil.walk_packages(checks.__path__, f"{checks.__name__}.")]
    declared = [module.CHECK for module in map(importlib.import_module, names) if hasattr(module, "CHECK")]
    every: list[SharedCheck] = sorted(declared, key=lambda check: check.position)
    asked = [check for check in every if not check.option or getattr(options, check.option)]
    ids = {check.name: f"{prefix}.{check.name}" if check.prefixed else check.name for check in every}
    return [
        Check(
            ids[check.name],
            check.title,
            check.run if check in asked else partial(_not_asked_for, check),
            check.deadline + overhead + (options.soak or 0),
            needs=(needs,),
            unless=(
                *(with_a_framework if check.uses_a_framework else ()),
                *(ids[one.name] for one in asked if one.name in check.unless),
            ),
            after=tuple(ids[name] for name in check.after),
            quick=check.quick,
            applies=check.applies if check in asked else lambda _: False,
        )
        for check in every
        if check in asked or check.name in always_listed
    ]


def _not_asked_for(check: SharedCheck, _: Validation[Runner]) -> Outcome:
    raise Skip(f"no {flag(check.option)} was given")
