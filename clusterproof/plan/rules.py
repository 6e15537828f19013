"""The config's own objections, which also stop plain `pulumi up`, as findings."""

from collections.abc import Iterable
from dataclasses import asdict

from clusterproof.report.model import Finding
from clusterproof.rules import rule
from clusterproof.stacks.config import AzureConfig, Config, review
from clusterproof.stacks.config.fleet import Cost


def _findings(objections: Iterable[review.Objection]) -> list[Finding]:
    return [Finding(**asdict(objection)) for objection in objections]


@rule("vm-size-unsuitable")
def sizes_suit(config: AzureConfig) -> list[Finding]:
    return _findings(review.sizes(config))


@rule("runtime-unsuitable", "tensorflow-sees-no-gpu")
def software_suits(config: Config) -> list[Finding]:
    return _findings(review.software(config))


@rule("address-ranges-unusable")
def addresses_suffice(config: AzureConfig) -> list[Finding]:
    return _findings(review.addresses(config))


@rule("over-budget")
def within_budget(cost: Cost, limit: float | None) -> list[Finding]:
    return _findings(review.budget(cost, limit))
