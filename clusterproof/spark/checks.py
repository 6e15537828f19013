"""The ladder of checks on Spark, however it is reached."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from clusterproof import training
from clusterproof.bundle import Record, of_kind
from clusterproof.data import rules as data_rules
from clusterproof.data import verify
from clusterproof.data.access import refused
from clusterproof.engine import Check, Outcome, Skip
from clusterproof.errors import CouldNotCheck
from clusterproof.options import Options
from clusterproof.programs.storage_probe import scratch_name
from clusterproof.report.model import Finding
from clusterproof.report.text import counted, listing
from clusterproof.spark import rules, storage_rules
from clusterproof.spark.runner import Runner

# Seconds, before --patience: for one program on an executor, and for what Spark or Databricks adds to a plan.
PROBE_SECONDS = 90
TRAINING_SECONDS = 300
OVERHEAD_SECONDS = 120
FIRST_RUN_STEPS = 150


class SparkTarget:
    """With `data_may_be_empty`, the data path is a stack's own, which is empty until the user fills it."""

    def __init__(self, runner: Runner, options: Options, about: dict[str, Any], data_may_be_empty: bool = False):
        self.runner, self.options, self.about = runner, options, about
        self.data, self.data_may_be_empty, self.gpus = options.data, data_may_be_empty, options.gpus
        self.workers = options.workers or 0
        self.executors: list[Record] = []
        self.token = secrets.token_hex(4)

    @property
    def checks(self) -> Sequence[Check[Any]]:
        return self._ladder()

    def _ladder(self, *first: str) -> list[Check[Any]]:
        kind, up = SparkTarget, ("spark.executors",)
        given = {"spark.checkpoints": self.options.checkpoint_dir, "spark.data": self.options.data}
        ready = (*up, *(check for check, path in given.items() if path))
        # Each runner stops its own plan first, and says more than the engine's deadline could.
        probe, train = 2 * PROBE_SECONDS + 2 * OVERHEAD_SECONDS, 2 * TRAINING_SECONDS + 2 * OVERHEAD_SECONDS
        return [
            Check("spark.executors", "Counting executors and slots", kind.check_executors, probe, first),
            Check("spark.checkpoints", "Trying the checkpoint directory", kind.check_checkpoints, probe, up),
            Check("spark.data", "Reading the data", kind.check_data, probe, up),
            Check("training", "Training, then resuming", kind.check_training, train, ready, quick=False),
        ]

    def describe(self) -> dict[str, Any]:
        return {**self.about, "hosts": rules.hosts_of(self.executors)}

    def close(self) -> None:
        self.runner.close()

    def check_executors(self) -> Outcome:
        plan = {"census": {"workers": self.workers, "seconds": 8 * self.options.patience}}
        emitted, failed = self._run(plan, PROBE_SECONDS, "a trivial barrier stage")
        if failed:
            return Outcome("the stage failed", failed)
        census, self.executors = of_kind("census", emitted)[0], of_kind("executor", emitted)
        self.workers = self.workers or max(len(self.executors), 1)
        summary = f"Spark {census['spark']}, {counted(census['executors'], 'executor')}, "
        metrics = {key: census[key] for key in ("spark", "executors", "slots", "worker_reuse")}
        metrics["executors_probed"] = len({executor["address"] for executor in self.executors})
        metrics["python"] = sorted({executor["python"] for executor in self.executors})
        findings = list(rules.enough_slots(census, self.workers))
        return Outcome(summary + counted(census["slots"], "slot"), findings, metrics)

    def check_checkpoints(self) -> Outcome:
        location = self.options.checkpoint_dir
        if not location:
            raise Skip("no --checkpoint-dir was given, so training saves on an executor's own disk")
        commands = [self._probe("try"), [*self._probe("look"), f"--seconds={5 * self.options.patience}"]]
        emitted, failed = self._stage(
            len(self.executors), commands, PROBE_SECONDS, f"the probe of {location}", clean_up=self._probe("clear")
        )
        if findings := failed or refused(location, of_kind("refusal", emitted)):
            return Outcome("cannot be used", findings)
        probes = of_kind("operations", emitted)
        findings = list(storage_rules.supports_checkpoints(location, probes))
        if all(finding.severity == "warn" for finding in findings):
            findings += storage_rules.shared(location, of_kind("view", emitted))
        tried = list(dict.fromkeys(name for probe in probes for name in probe["results"]))
        lacking = [name for name in tried if storage_rules.failures(probes, name)]
        summary = f"{len(tried) - len(lacking)} of {counted(len(tried), 'operation')} work on every executor"
        table = {
            probe["host"]: {name: _word(result["error"]) for name, result in probe["results"].items()}
            for probe in probes
        }
        return Outcome(
            summary + (f"; {listing(lacking, 10)} failed" if lacking else ""), findings, {"operations": table}
        )

    def check_data(self) -> Outcome:
        if not (location := self.data):
            raise Skip("no --data was given, so training uses the bundled digits")
        command = ["tfrecord_survey", f"--data={location}", f"--seconds={30 * self.options.patience}"]
        emitted, failed = self._stage(len(self.executors), [command], PROBE_SECONDS, f"reading {location}")
        listings, shards = of_kind("listing", emitted), of_kind("shard", emitted)
        findings = failed or refused(location, of_kind("refusal", emitted))
        if findings := findings or list(storage_rules.same_data(location, listings)):
            return Outcome("cannot be read on every executor", findings)
        seen = listings[0]
        if not seen["files"] and self.data_may_be_empty:
            self.data = None
            return Outcome(f"{location} is still empty, so training uses the bundled digits", metrics={"files": 0})
        outcome = verify.judge(location, shards, seen["notes"], seen["files"], seen["bytes"])
        if all(finding.severity == "warn" for finding in outcome.findings):
            outcome.findings += data_rules.trainable(shards, self.options.image_feature, self.options.label_feature)
            outcome.findings += data_rules.enough_shards(seen["files"], self.workers)
        return outcome

    def check_training(self) -> Outcome:
        if lacking := [executor for executor in self.executors if not executor["tensorflow"]]:
            raise CouldNotCheck(
                f"{lacking[0]['interpreter']} has no TensorFlow on {listing(rules.hosts_of(lacking))}.",
                "Install it, or name another Python with --python; on Databricks, use the ML runtime 17.3 LTS.",
            )
        location = self.options.checkpoint_dir
        # A folder of this validation's own: earlier runs cannot spoil it, and nothing of the user's is ever pruned.
        folder = f"{location.rstrip('/')}/{scratch_name(self.token)}" if location else "checkpoints"
        own = replace(self.options, data=self.data, checkpoint_dir=folder)
        command = ["training", "--team=strategy", *own.training_arguments()]
        commands = [[*command, f"--steps={FIRST_RUN_STEPS}"], command]
        clear = self._probe("clear") if location else []
        emitted, failed = self._stage(
            self.workers, commands, TRAINING_SECONDS, "training", clean_up=clear, connect=True
        )
        if failed := failed or list(rules.peers_connect(of_kind("unreachable", emitted))):
            return Outcome("did not finish", failed)
        before, after = ([r for r in of_kind("training", emitted) if r["command"] == run] for run in (0, 1))
        if findings := list(training.trained_together(before, self.workers, finished=False)):
            return Outcome("the run before the checkpoint went wrong", findings)
        outcome = training.judge(after, self.workers, bool(self.gpus))
        outcome.findings += training.resumed(before, after)
        return outcome

    def _probe(self, action: str) -> list[str]:
        return ["storage_probe", action, f"--dir={self.options.checkpoint_dir}", f"--token={self.token}"]

    def _stage(
        self, tasks: int, commands: list[list[str]], seconds: float, what: str, **more: Any
    ) -> tuple[list[Record], list[Finding]]:
        plan = {"tasks": tasks, "commands": commands, "seconds": seconds * self.options.patience}
        return self._run(plan | more, seconds * len(commands), what)

    def _run(self, plan: dict[str, Any], seconds: float, what: str) -> tuple[list[Record], list[Finding]]:
        """A plan's records, and the finding if it did not run to its end."""
        reply = self.runner.run(plan, (seconds + OVERHEAD_SECONDS) * self.options.patience)
        if reply.failure:
            return [], [rules.from_output(f"{what}: {reply.failure}", reply.output, [])]
        return reply.records, list(rules.programs_finished(reply.records, what))


def _word(error: Record | None) -> str:
    return str(error.get("code") or error["errno"] or error["type"]) if error else "ok"
