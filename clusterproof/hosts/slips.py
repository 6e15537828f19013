"""Slips in an inventory that Ansible would take without a word, and then ignore or misread."""

import difflib
import re
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from clusterproof.errors import BadInput
from clusterproof.layout import ROOT


def refuse_slips(path: Path, variables: Mapping[str, Mapping[str, Any]], also_known: Collection[str]) -> None:
    """`variables` are each host's. Besides the roles' variables, those in `also_known` are looked after."""
    known = frozenset([*_role_variables(), *also_known])
    for host, values in variables.items():
        for name, value in values.items():
            meant = _meant(name, known)
            if meant and meant not in values:
                hint = f"If {name} is a variable of your own, rename it or set {meant} as well."
                raise BadInput(f"{path}: {host} has the variable {name}. Did you mean {meant}?", hint)
            if name in known and "pass" not in name and isinstance(value, str) and re.search(r" #( |$)", value):
                hint = "Under [GROUP:vars], Ansible takes a comment only on a line of its own."
                raise BadInput(f"{path}: {name} of {host} has a comment as part of its value", hint)


@cache
def _meant(name: str, known: frozenset[str]) -> str | None:
    """Ansible has variables beyond those known here, so only the roles' are matched loosely."""
    if name.lower() in known:
        return name.lower()
    return next(iter(difflib.get_close_matches(name.lower(), _role_variables(), n=1, cutoff=0.9)), None)


@cache
def _role_variables() -> set[str]:
    specs = [yaml.safe_load(file.read_text()) for file in ROOT.glob("roles/*/meta/argument_specs.yml")]
    return {name for spec in specs for name in spec["argument_specs"]["main"].get("options", {})}
