"""The commands `validate` and `explain` as functions. They print nothing, and return the report."""

import os
import time
from collections.abc import Callable, Collection
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any

from clusterproof.common.errors import BadInput, suggest
from clusterproof.common.options import Options
from clusterproof.diagnose.explain import explain_pieces, read_log
from clusterproof.report.baseline import compare, read_report
from clusterproof.report.files import Attempt, ReportFiles
from clusterproof.report.model import Report
from clusterproof.report.terminal import Terminal
from clusterproof.report.text import safe
from clusterproof.selection import Selection, select
from clusterproof.validation.checks.gpu.capture import is_capture, judge_capture
from clusterproof.validation.engine import prove

File = str | os.PathLike[str]


def validate(
    *,
    local: bool = False,
    lab: bool = False,
    inventory: File | None = None,
    machinefile: File | None = None,
    stack: str | None = None,
    kubeconfig: File | None = None,
    databricks: str | None = None,
    spark: str | None = None,
    only: str | Collection[str] = (),
    baseline: File | None = None,
    fix: bool = False,
    fix_as: str | None = None,
    yes: bool = False,
    json: File | None = None,
    junit: File | None = None,
    html: File | None = None,
    prometheus: File | None = None,
    **options: Any,
) -> Report:
    """Prove one target. The keywords are the flags of `clusterproof validate`, such as `quick=True` or `gpus=8`.

    A cluster that fails gives a report whose verdict is "fail". Input that the command would refuse raises BadInput,
    and a missing tool CouldNotCheck.
    """
    files = {"inventory": inventory, "machinefile": machinefile, "kubeconfig": kubeconfig}
    given = {"json": json, "junit": junit, "html": html, "prometheus": prometheus}
    outputs: dict[str, Any] = {kind: os.fspath(path) for kind, path in given.items() if path is not None}
    named = [Path(one) for one in (*files.values(), baseline, *options.values()) if isinstance(one, str | os.PathLike)]
    with Attempt(outputs, named):
        paths = {kind: None if path is None else Path(path) for kind, path in files.items()}
        selection = select(True, local=local, lab=lab, **paths, stack=stack, databricks=databricks, spark=spark)
        known = [option.name for option in fields(Options)]
        if unknown := list(options.keys() - set(known)):
            raise BadInput(f"validate has no option {unknown[0]}", suggest(unknown[0], known))
        if fix and not yes:
            raise BadInput("fix=True changes the hosts, and cannot ask for confirmation", "Pass yes=True as well.")
        settings = Options(**{name: _path_to_str(value) for name, value in options.items()})
        inputs = [*selection.inputs(settings), _path_to_str(baseline)]
        documents = ReportFiles(**outputs, inputs=inputs)
        report = run_validation(
            selection,
            settings,
            Terminal(quiet=True),
            only=[only] if isinstance(only, str) else only,
            baseline=None if baseline is None else Path(baseline),
            confirm_fix=(lambda _: True) if fix else None,
            fix_as=fix_as,
        )
        documents.write(report)
    return report


def explain_log(log: File | None = None, *, text: str | None = None) -> Report:
    """The likely causes of a failure, likeliest first, from the log in the file `log` or from its `text`."""
    if (log is None) == (text is None):
        raise BadInput("explain_log needs either a file or text=")
    clock = time.monotonic()
    source = "text" if log is None else os.fspath(log)
    problems: list[str] = []
    pieces = iter([text or ""]) if log is None else read_log(source, problems)
    first = next(filter(None, pieces), "")
    report = (judge_capture if is_capture(first) else explain_pieces)(chain([first], pieces), source)
    return report.model_copy(
        update={"seconds": round(time.monotonic() - clock, 2), "warnings": list(map(safe, problems))}
    )


def run_validation(
    selection: Selection,
    options: Options,
    terminal: Terminal,
    *,
    only: Collection[str] = (),
    baseline: Path | None = None,
    confirm_fix: Callable[[str], bool] | None = None,
    fix_as: str | None = None,
) -> Report:
    """Validate, showing progress on `terminal`. With `confirm_fix`, repair what it allows and validate again."""
    if confirm_fix and selection.kind not in ("lab", "inventory", "machinefile"):
        raise BadInput("--fix repairs hosts over SSH, so it needs --lab, -i or -f", "Follow each finding's Fix line.")
    earlier = read_report(baseline) if baseline else None
    prove_options: dict[str, Any] = {"quick": options.quick, "strict": options.strict, "patience": options.patience}
    prove_options |= {"only": only, "command": selection.command(options)}
    target = selection.open(options)
    warnings = options.warnings(target.reads)
    for warning in warnings:
        terminal.say(f"warning: {warning}", "yellow")
    report = prove(target, terminal, **prove_options)
    if confirm_fix:
        from clusterproof.provision.fix import repair, withdraw_offers

        if repair(target, terminal, confirm_fix, fix_as):
            report = prove(selection.open(options), terminal, **prove_options)
        withdraw_offers(report)
    report.warnings = warnings
    if earlier:
        report = compare(report, earlier)
        terminal.finished(report.checks[-1])
    return report


def _path_to_str(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value
