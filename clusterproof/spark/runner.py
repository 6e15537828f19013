"""What the checks need from a way of reaching Spark."""

from dataclasses import dataclass
from typing import Any, Protocol

from clusterproof.bundle import Record, of_kind, records


@dataclass
class Reply:
    """The records of one plan. `failure` says why the driver itself did not carry it out, and `output` shows it."""

    records: list[Record]
    failure: str = ""
    output: str = ""

    @classmethod
    def of(cls, output: str) -> "Reply":
        emitted = records(output)
        done = of_kind("done", emitted)
        if not done:
            return cls(emitted, "the Spark driver ended without a result", output)
        return cls(emitted, "the barrier stage failed" if done[-1]["error"] else "", done[-1]["error"])


class Runner(Protocol):
    def run(self, plan: dict[str, Any], seconds: float) -> Reply:
        """Have the driver in programs/spark carry out `plan`, and stop it if that takes more than `seconds`."""

    def close(self) -> None: ...
