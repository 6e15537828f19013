"""The Spark driver: counts executors, and runs programs on them in a barrier stage."""

from __future__ import annotations

import argparse
import base64
import importlib
import io
import json
import math
import os
import sys
import tempfile
import time
import types
import zipfile
from typing import Any, Callable, Iterator

from ...runtime import redaction
from ...runtime.records import RAISED, UNREACHABLE, Record, as_line
from ...training.records import TRAINING
from . import task
from .records import CENSUS, EXIT, PLAN_ENDED, Census

SETTLED_SECONDS = 3  # executors register one by one, so a count is final once it has held this long
MEETING_SECONDS = 12  # every task listens before any program starts, so this is only for connecting


def drive(arguments: list[str], bundle: bytes) -> None:
    parser = argparse.ArgumentParser(prog="clusterproof's Spark driver", allow_abbrev=False)
    modes = parser.add_subparsers(dest="mode", required=True)
    modes.add_parser("serve", help="carry out each plan that arrives on standard input")
    modes.add_parser("plan", help="carry out one plan").add_argument("plan")
    job = modes.add_parser("train", allow_abbrev=False, help="train; other options go to the training program")
    job.add_argument("--workers", type=int, required=True)
    job.add_argument("--gpus", type=int, default=0)
    settings, training_options = parser.parse_known_args(arguments)

    context = spark_context()
    if settings.mode == "train":
        train(context, bundle, settings.workers, settings.gpus, training_options)
        return
    for plan in map(json.loads, sys.stdin if settings.mode == "serve" else [settings.plan]):
        try:
            emitted = _show(run_plan(context, bundle, plan))
        except Exception as error:
            PLAN_ENDED.emit(
                {"error": redaction.redact(f"{type(error).__name__}: {error}")[:20000], "records": 0, "volumes": []}
            )
        else:
            PLAN_ENDED.emit(
                {"error": "", "records": len(emitted), "volumes": list(filter(os.path.isdir, plan.get("volumes", [])))}
            )


def spark_context() -> Any:
    """It is never stopped here: on Databricks the context belongs to the cluster."""
    from pyspark.sql import SparkSession

    return SparkSession.builder.appName("clusterproof").getOrCreate().sparkContext


def run_plan(context: Any, bundle: bytes, plan: task.Plan) -> list[Record]:
    if "census" in plan:
        found = census(context, **plan["census"])
        CENSUS.emit(found)
        # Spark refuses a barrier stage with dynamic allocation, or (after ten minutes) with too few slots.
        if found["dynamic_allocation"] or found["slots"] < max(plan["census"]["workers"], 1):
            return []
        plan = {"tasks": min(found["executors"], found["slots"]), "command": []}
    return stage(context, bundle, plan)


def census(context: Any, workers: int, seconds: float) -> Census:
    """Count executors and slots. If there are too few for `workers`, wait until `seconds` pass with no change."""
    scala = context._jsc.sc()
    local = bool(scala.isLocal())
    counts, changed = (0, 0), time.monotonic()
    while True:
        slots = scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile())
        now = (1 if local else scala.getExecutorIds().size(), slots)
        if now != counts:
            counts, changed = now, time.monotonic()
        if slots >= max(workers, 1):
            patience: float = SETTLED_SECONDS
        elif slots:
            patience = seconds
        else:
            patience = 4 * seconds
        if local or 0 < workers <= min(counts) or time.monotonic() - changed > patience:
            break
        time.sleep(0.25)
    setting = context.getConf().get
    return {
        "executors": counts[0],
        "slots": counts[1],
        "addresses": [] if local else _executor_hosts(scala),
        "spark": context.version,
        "task_gpus": float(setting("spark.task.resource.gpu.amount", "0")),
        "dynamic_allocation": not local and setting("spark.dynamicAllocation.enabled", "false").lower() == "true",
        "worker_reuse": setting("spark.python.worker.reuse", "true").lower() == "true",
    }


def _executor_hosts(scala: Any) -> list[str]:
    """Each executor's host as the driver knows it, which may be an address. The driver's entry is left out."""
    own = scala.env().blockManager().blockManagerId()
    return [
        one.host()
        for one in scala.statusTracker().getExecutorInfos()
        if (one.host(), one.port()) != (own.host(), own.port())
    ]


def stage(context: Any, bundle: bytes, plan: task.Plan) -> list[Record]:
    buffer = io.BytesIO(bundle)
    with zipfile.ZipFile(buffer, "a") as archive:
        for name, content in plan.pop("files", {}).items():
            archive.writestr(name, base64.b64decode(content))
    run = _task_function(buffer.getvalue(), plan)
    if _has_dataframe_barriers(context):
        return _as_dataframe(run, plan["tasks"])
    return list(context.parallelize(range(plan["tasks"]), plan["tasks"]).barrier().mapPartitions(run).collect())


def _has_dataframe_barriers(context: Any) -> bool:
    """Whether to use a DataFrame stage, as TorchDistributor does: Databricks has no volumes in RDD tasks."""
    version = tuple(map(int, context.version.split(".")[:2]))
    return "DATABRICKS_RUNTIME_VERSION" in os.environ and version >= (3, 5)


def _as_dataframe(run: Callable[[object], Iterator[Record]], tasks: int) -> list[Record]:
    from pyspark.sql import SparkSession

    def batches(given: Iterator[Any]) -> Iterator[Any]:
        import pyarrow

        records = [json.dumps(record) for record in run(list(given))]
        yield pyarrow.RecordBatch.from_pydict({"record": records})

    frame = SparkSession.builder.getOrCreate().range(0, tasks, 1, tasks)
    return [json.loads(row.record) for row in frame.mapInArrow(batches, "record string", barrier=True).collect()]


def _show(emitted: list[Record]) -> list[Record]:
    print("".join(map(as_line, emitted)), end="", flush=True)
    return emitted


def _task_function(bundle: bytes, plan: task.Plan) -> Callable[[object], Iterator[Record]]:
    """Wrap `task.run` for executors that lack clusterproof. Spark pickles a nested function by value."""

    def run(_partition: object) -> Iterator[Any]:
        # Spark reuses its Python workers, so the package is imported under a unique name, and then unloaded.
        name = f"clusterproof_{time.time_ns()}"
        with tempfile.NamedTemporaryFile(prefix="clusterproof-") as archive:
            archive.write(bundle)
            archive.flush()
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [f"{archive.name}/programs"]
            try:
                loaded = importlib.import_module(f"{name}.platforms.spark.task")
            finally:
                for module in [module for module in sys.modules if module.startswith(name)]:
                    del sys.modules[module]
        yield from loaded.run(bundle, plan)

    return run


def _run_training(context: Any, bundle: bytes, plan: task.Plan) -> list[Record]:
    """Run a plan without a controller. Raises on any failure, because that is what fails a Databricks run."""
    slots = census(context, plan["tasks"], seconds=60)["slots"]
    if slots < plan["tasks"]:
        raise RuntimeError(f"the barrier stage requires {plan['tasks']} slots, but only {slots} are available")
    emitted = stage(context, bundle, {**plan, "team": True, "silence": [math.inf, math.inf, MEETING_SECONDS]})
    for ended in EXIT.of(emitted):
        if ended["code"]:
            output = ended["output"] or "".join(
                one["error"] for one in RAISED.of(emitted) if one["host"] == ended["host"]
            )
            raise RuntimeError(f"{plan['command'][0]} ended with {ended['code']} on {ended['host']}:\n{output}")
        if ended["hung"]:
            errors = {one["host"]: one["errors"] for one in UNREACHABLE.of(emitted)}
            raise RuntimeError(f"the workers cannot connect to each other: {errors}")
    return emitted


def train(context: Any, bundle: bytes, workers: int, gpus_each: int, options: list[str]) -> None:
    gpu_options = ["--gpu"] if gpus_each else []
    command = ["training", *gpu_options, *options]
    emitted = _show(_run_training(context, bundle, task.Plan(tasks=workers, command=command, gpus=gpus_each)))
    for worker in TRAINING.of(emitted):
        if gpus_each and worker["device"] != "GPU":
            raise RuntimeError(f"training ran on the CPU on {worker['host']}, although a GPU was asked for")
