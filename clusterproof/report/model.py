"""The report format. Its keys are a promise: add to them, never rename or remove one."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Status = Literal["pass", "warn", "fail", "skip", "error"]
Severity = Literal["fail", "warn"]
Verdict = Literal["pass", "fail", "inconclusive"]

EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3}


class Finding(BaseModel):
    cause: str
    severity: Severity = "fail"
    hosts: list[str] = []
    found: str
    expected: str
    fix: str
    evidence: list[str] = []
    check: str = ""
    recheck: str = ""
    # The hosts that a repair must touch, where those are not the hosts at fault. Not part of the report.
    mend_on: list[str] | None = Field(default=None, exclude=True)


class CheckResult(BaseModel):
    id: str
    status: Status
    seconds: float = 0.0
    summary: str = ""
    metrics: dict[str, Any] = {}


class Report(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    schema_version: Literal[1] = Field(default=1, alias="schema")
    verdict: Verdict
    target: dict[str, Any]
    started: str = ""
    seconds: float = 0.0
    checks: list[CheckResult] = []
    findings: list[Finding] = []

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    def check(self, check_id: str) -> CheckResult | None:
        return next((check for check in self.checks if check.id == check_id), None)

    def to_json(self) -> str:
        return self.model_dump_json(by_alias=True, indent=2) + "\n"
