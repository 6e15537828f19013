"""Runs the CASES table of every cases_*.py, and demands cases for every rule."""

import importlib

import pytest

from clusterproof.diagnose.causes import catalogue
from clusterproof.report.findings import RULES
from tests.support import ROOT

for path in (ROOT / "clusterproof").rglob("*.py"):
    if "\n@rule(" in path.read_text():
        importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"))
CASES = [
    case
    for path in sorted((ROOT / "tests").rglob("cases_*.py"))
    for case in importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)).CASES
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.rule.__name__}: {case.name}")
def test_case(case):
    findings = list(case.rule(*case.arguments))
    assert [(finding.cause, finding.severity, finding.hosts) for finding in findings] == case.expect
    assert case.says in " ".join(f"{f.found} {f.expected} {f.fix} {' '.join(f.evidence)}" for f in findings)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: f"{rule.__module__}.{rule.__name__}")
def test_rule_has_a_healthy_case_and_a_faulty_one_for_each_cause(rule):
    cases = [case for case in CASES if case.rule is rule]
    assert any(not case.expect for case in cases)
    assert {cause for case in cases for cause, _, _ in case.expect} == set(RULES[rule])
    assert set(RULES[rule]) - {"unknown"} <= set(catalogue())


def test_every_cause_has_a_rule_or_a_signature():
    ruled = {cause for causes in RULES.values() for cause in causes}
    assert [cause.id for cause in catalogue().values() if cause.id not in ruled and not cause.signatures] == []
