"""Finds the rank that failed first, and reports failures in the user's own code."""

import re
from collections.abc import Iterator
from signal import Signals

from clusterproof.diagnose.causes import catalogue
from clusterproof.diagnose.reading import ECHO, Strength, first_error
from clusterproof.launch import JobResult, JobSpec
from clusterproof.programs.runtime.records import RAISED, Raised
from clusterproof.programs.supervisor.attempt import last_words
from clusterproof.report.findings import excerpt, rule
from clusterproof.report.model import Finding
from clusterproof.report.text import counted, listing

TRACEBACK = "Traceback (most recent call last):"
# Each line may begin with its rank. The frames are indented, and the error is the first line that is not.
_PRINTED_EXCEPTION = re.compile(rf"(?m)^(.*){re.escape(TRACEBACK)}\n(?:\1\s.*\n)*.*")
_WHILE_HANDLING = "During handling of the above exception, another exception occurred:"
_TOO_BIG = re.compile(r"(?i)MPI_ERR_COUNT|mismatch(ed)? .*size|sizes do not match")
_ABORTED = re.compile(r"called MPI_Abort\(.*\) - process (\d+)|MPI_ABORT was invoked on rank (\d+)")
_CRASHES = (Signals.SIGSEGV, Signals.SIGBUS, Signals.SIGILL, Signals.SIGFPE, Signals.SIGABRT)


def without_tracebacks(output: str) -> str:
    """A rank's output without the exceptions that it printed and survived."""
    return _PRINTED_EXCEPTION.sub("", output)


def error_text(raised: Raised) -> str:
    """A rank's uncaught exception, or else its last output, followed by its error."""
    text = raised["traceback"]
    if "at" in raised:  # the user's command, for which that is output
        text = raised.get("exception", "").rpartition(_WHILE_HANDLING)[2] or without_tracebacks(text)
    return f"{text}\n{raised['error']}"


def in_its_own_words(raised: Raised) -> str:
    """A rank's error. Where we saw only its exit code or signal, with the error in its last output."""
    said = (
        None if raised.get("exception") or "at" not in raised else first_error(without_tracebacks(raised["traceback"]))
    )
    is_news = said and said.strength >= Strength.LOGGED and raised["error"] not in said.text
    return raised["error"][:300] + (f", after: {said.words}" if said and is_news else "")


def is_secondary(raised: Raised) -> bool:
    """Whether this error only follows from a peer's failure.

    A SIGABRT can be secondary, because TensorFlow and NCCL abort when they lose a peer.
    """
    killed_or_crashed = raised.get("signal") in {Signals.SIGKILL, *_CRASHES} - {Signals.SIGABRT}
    text = raised["error"] if raised.get("exception") else error_text(raised)[-3000:]
    if "at" in raised and not (raised.get("exception") or "signal" in raised or "Fatal error in" in text):
        text = last_words(raised)
    return not (killed_or_crashed or raised.get("is_first")) and bool(ECHO.search(text))


def first_errors(result: JobResult) -> list[Raised]:
    """The errors that are not secondary. For a user's command, only the earliest and those with the same message."""
    errors = sorted(
        (one for one in RAISED.of(result.records) if not is_secondary(one)), key=lambda one: one.get("at", 0)
    )
    return [one for one in errors if "at" not in one or one["error"] == errors[0]["error"]]


def first_rank(result: JobResult) -> tuple[int, str] | None:
    """The number and host of the rank of a user's command that failed first, if known."""
    if aborted := _ABORTED.search(result.output):  # the launcher kills that rank before it can report an error
        number = int(aborted[1] or aborted[2])
        if number < len(result.ranks):
            return number, result.ranks[number].host
    errors = first_errors(result) or sorted(RAISED.of(result.records), key=lambda one: one.get("at", 0))
    return next(((one["rank"], one["host"]) for one in errors if "rank" in one), None)


def rank_name(errors: list[Raised]) -> str:
    return f"rank {errors[0]['rank']}" if errors and "rank" in errors[0] else "a rank"


@rule("one-rank-raises", "rank-crashed", "message-too-big-or-mismatched")
def user_code_succeeded(job: JobSpec, result: JobResult) -> Iterator[Finding]:
    """Report a failure of the user's code. Runs only after no known cause has matched."""
    too_big = [one for one in RAISED.of(result.records) if _TOO_BIG.search(one["error"]) and "MPI." in one["traceback"]]
    errors, expected = too_big or first_errors(result), f"all {counted(len(result.ranks), 'rank')} to reach the end"
    if not job.runs_user_code:
        return
    if _ABORTED.search(result.output) and (first := first_rank(result)):
        found, fix = f"rank {first[0]} on {first[1]} called MPI_Abort", "Read that rank's output before the abort."
        evidence = [line for line in result.output.splitlines() if line.startswith(f"[{first[1]}:{first[0]}]")][-6:]
        yield Finding(
            cause="one-rank-raises", hosts=[first[1]], found=found, expected=expected, fix=fix, evidence=evidence
        )
    elif errors:
        error, hosts = errors[0], sorted({one["host"] for one in errors})
        if too_big:
            cause = "message-too-big-or-mismatched"
        elif error.get("signal") in _CRASHES:
            cause = "rank-crashed"
        else:
            cause = "one-rank-raises"
        others = f"; likewise {counted(len(errors) - 1, 'other')} on {listing(hosts)}" if len(errors) > 1 else ""
        yield Finding(
            cause=cause,
            hosts=hosts,
            found=f"{rank_name(errors)} failed first, on {error['host']}: {in_its_own_words(error)}{others}",
            expected=expected,
            fix="Fix the error in your code; the evidence is that rank's last output."
            if cause == "one-rank-raises"
            else catalogue()[cause].fix,
            evidence=excerpt(
                "\n".join((error.get("exception") or error["traceback"]).rpartition(TRACEBACK)[2].splitlines()[-8:])
            ),
        )
