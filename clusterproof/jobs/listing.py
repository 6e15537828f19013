"""The output of `jobs list`."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from rich.table import Table
from rich.text import Text

from clusterproof.jobs.client import JobState
from clusterproof.programs.runtime.redaction import HIDDEN, redact
from clusterproof.report.text import listing, safe


def as_json(states: Sequence[JobState]) -> str:
    return json.dumps({"jobs": list(map(_row, states))}, indent=2) + "\n"


def as_table(states: Sequence[JobState]) -> Table:
    table = Table("ID", "NAME", "USER", "STATE", "STARTED", "HOSTS", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for state, row in zip(states, map(_row, states), strict=True):
        started = f"{datetime.fromisoformat(row['started']).astimezone():%b %d %H:%M}"
        cells = [row["id"], row["name"], row["user"], state.words, started, listing(row["hosts"], 3)]
        table.add_row(*(Text(safe(cell)) for cell in cells))
    return table


def _row(state: JobState) -> dict[str, Any]:
    job = state.job
    row = {"id": state.id, "name": job["name"], "user": job["user"], "state": state.phase}
    row |= {key: value for key in ("reason", "slurm_id") if (value := getattr(state, key))}
    return row | {"command": _redacted(job["command"]), "hosts": state.hosts, "started": job["started"]}


def _redacted(command: Sequence[str]) -> list[str]:
    """A word is hidden also if it is secret only after the word before it, as in `--token WORD`."""
    pairs = zip(["", *command], command, strict=False)
    return [redact(word) if redact(f"{before} {word}").endswith(redact(word)) else HIDDEN for before, word in pairs]
