"""Runs a target's ladder of checks: in order, each under a deadline, skipping what rests on a failure."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Generic, Protocol, TypeVar

from clusterproof.errors import BadInput, CouldNotCheck, suggest
from clusterproof.report.model import CheckResult, Finding, Report, Status, Verdict
from clusterproof.rules import unknown

T = TypeVar("T")


class Skip(Exception):
    """Raised by a check that does not apply here, with the reason."""


@dataclass
class Outcome:
    """What a check saw. A metric's key ends in its unit, as in `latency_us`."""

    summary: str
    findings: list[Finding] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    inconclusive: bool = False


@dataclass(frozen=True)
class Check(Generic[T]):
    id: str
    title: str
    run: Callable[[T], Outcome]
    deadline: float
    needs: tuple[str, ...] = ()  # checks that must have passed
    after: tuple[str, ...] = ()  # checks that run first, whatever their result
    quick: bool = True  # whether --quick includes it


class Target(Protocol):
    """One kind of environment. `close` removes all that the checks made, even while one is still running."""

    @property
    def checks(self) -> Sequence[Check[Any]]: ...

    def describe(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


class Progress(Protocol):
    def running(self, title: str) -> AbstractContextManager[None]: ...

    def finished(self, result: CheckResult) -> None: ...


def in_background(function: Callable[..., T], *args: Any) -> Future[T]:
    """Call `function` in a daemon thread: unlike a pool's, it cannot keep the process alive after Ctrl-C."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def select(checks: Sequence[Check[T]], only: Collection[str], quick: bool) -> list[Check[T]]:
    """The checks asked for and all that they rest on, in ladder order."""
    known = [check.id for check in checks]
    for check_id in only:
        if check_id not in known:
            raise BadInput(f"--only {check_id}: this target has no such check", suggest(check_id, known))
    wanted = set(only) or {check.id for check in checks if check.quick or not quick}
    for check in reversed(checks):
        if check.id in wanted:
            wanted.update(check.needs, check.after)
    return [check for check in checks if check.id in wanted]


def prove(
    target: Target,
    progress: Progress,
    *,
    only: Collection[str] = (),
    quick: bool = False,
    patience: float = 1.0,
    command: str = "",
) -> Report:
    """Run the target's checks and close it. `patience` scales deadlines; `command` is what would rerun this."""
    started, clock = datetime.now(UTC), time.monotonic()
    results: dict[str, CheckResult] = {}
    findings: list[Finding] = []
    try:
        for check in select(target.checks, only, quick):
            unmet = [results[need] for need in check.needs if results[need].status not in ("pass", "warn")]
            if unmet:
                reason = unmet[0].summary if unmet[0].status == "skip" else f"needs {unmet[0].id}"
                results[check.id] = CheckResult(id=check.id, status="skip", summary=reason)
            else:
                with progress.running(check.title):
                    results[check.id], found = _run(check, target, check.deadline * patience)
                recheck = f"{command} --only {check.id}" if command else ""
                findings += [finding.model_copy(update={"check": check.id, "recheck": recheck}) for finding in found]
            progress.finished(results[check.id])
        description = target.describe()
    finally:
        target.close()
    return Report(
        verdict=_verdict(results, only),
        target=description,
        started=started.isoformat(timespec="seconds"),
        seconds=round(time.monotonic() - clock, 2),
        checks=list(results.values()),
        findings=sorted(findings, key=lambda finding: finding.severity != "fail"),
    )


def _run(check: Check[T], target: T, deadline: float) -> tuple[CheckResult, list[Finding]]:
    clock = time.monotonic()
    future = in_background(check.run, target)
    try:
        if wait([future], deadline).done:
            outcome = future.result()
        else:
            hang = unknown(f"{check.id} was still running after {deadline:.0f} s", "an answer before the deadline")
            outcome = Outcome("timed out; on a slow cluster, raise --patience", [hang])
    except Skip as reason:
        return CheckResult(id=check.id, status="skip", summary=str(reason)), []
    except CouldNotCheck as error:
        outcome = Outcome(f"could not check: {error} {error.hint}".strip(), inconclusive=True)
    except BadInput:
        raise
    except Exception as error:  # one broken check must not cost the user the rest of the report
        outcome = Outcome(f"could not check: {type(error).__name__}: {error}", inconclusive=True)
    seconds = round(time.monotonic() - clock, 2)
    result = CheckResult(
        id=check.id, status=_status(outcome), seconds=seconds, summary=outcome.summary, metrics=outcome.metrics
    )
    return result, outcome.findings


def _status(outcome: Outcome) -> Status:
    if outcome.inconclusive:
        return "error"
    if any(finding.severity == "fail" for finding in outcome.findings):
        return "fail"
    return "warn" if outcome.findings else "pass"


def _verdict(results: dict[str, CheckResult], only: Collection[str]) -> Verdict:
    statuses = {result.status for result in results.values()}
    if "fail" in statuses:
        return "fail"
    asked_but_skipped = any(results[check_id].status == "skip" for check_id in only)
    return "inconclusive" if "error" in statuses or statuses <= {"skip"} or asked_but_skipped else "pass"
