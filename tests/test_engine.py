import threading
from dataclasses import dataclass

import pytest

from clusterproof.engine import Check, Outcome, Skip, prove
from clusterproof.errors import BadInput
from clusterproof.report.terminal import Terminal
from clusterproof.rules import unknown


@dataclass
class Ladder:
    checks: list
    closed: bool = False

    def describe(self):
        return {"kind": "ladder"}

    def close(self):
        self.closed = True


def passes(_):
    return Outcome("fine")


def fails(_):
    return Outcome("broken", [unknown("this", "that")])


def raises(error):
    def run(_):
        raise error

    return run


def run(*checks, **options):
    report = prove(
        Ladder([Check(id, id, run, **{"deadline": 60, **more}) for id, run, more in checks]), Terminal(), **options
    )
    return report, {check.id: check.status for check in report.checks}


def test_what_rests_on_a_failure_is_skipped_and_the_rest_runs():
    report, statuses = run(
        ("a", fails, {}),
        ("b", fails, {"needs": ("a",)}),
        ("c", fails, {"needs": ("b",)}),
        ("d", passes, {"after": ("a",)}),
        command="again",
    )
    assert statuses == {"a": "fail", "b": "skip", "c": "skip", "d": "pass"}
    assert (report.exit_code, [finding.recheck for finding in report.findings]) == (1, ["again --only a"])


def test_only_brings_in_what_it_rests_on_and_quick_leaves_out_the_slow():
    ladder = [("a", passes, {}), ("b", passes, {}), ("c", passes, {"needs": ("a",), "quick": False})]
    assert list(run(*ladder, only=["c"])[1]) == ["a", "c"]
    assert list(run(*ladder, quick=True)[1]) == ["a", "b"]
    with pytest.raises(BadInput, match="no such check"):
        run(*ladder, only=["e"])


def test_checking_nothing_is_never_a_pass():
    skipped = ("b", raises(Skip("not here")), {"after": ("a",)})
    assert run(("a", passes, {}), skipped)[0].exit_code == 0
    assert run(("a", passes, {}), skipped, only=["b"])[0].exit_code == 3
    assert run(("a", raises(Skip("not here")), {}))[0].exit_code == 3


def test_a_check_that_breaks_is_inconclusive_and_the_next_still_runs():
    report, statuses = run(("a", raises(KeyError("x")), {}), ("b", passes, {}))
    assert (report.exit_code, statuses) == (3, {"a": "error", "b": "pass"})


def test_a_hang_is_a_finding():
    release = threading.Event()
    report, statuses = run(("a", lambda _: release.wait(), {"deadline": 0.01}))
    release.set()
    assert (statuses, report.findings[0].cause) == ({"a": "fail"}, "unknown")


def test_the_target_is_closed_on_an_interrupt():
    ladder = Ladder([Check("a", "a", raises(KeyboardInterrupt()), 60)])
    with pytest.raises(KeyboardInterrupt):
        prove(ladder, Terminal())
    assert ladder.closed
