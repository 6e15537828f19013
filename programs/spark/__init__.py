"""The Spark driver: counts executors, and runs programs on them in a barrier stage. It touches no storage itself."""

from __future__ import annotations

import argparse
import json
import sys
import time
from functools import partial
from typing import Any

from .. import MARKER, emit, redaction
from . import task

SETTLED_SECONDS = 3  # executors register one by one; a count that has held this long is taken as the whole


def drive(arguments: list[str], bundle: bytes) -> None:
    parser = argparse.ArgumentParser(prog="clusterproof's Spark driver", allow_abbrev=False)
    modes = parser.add_subparsers(dest="mode", required=True)
    modes.add_parser("serve", help="carry out each plan that arrives on standard input")
    modes.add_parser("plan", help="carry out one plan").add_argument("plan")
    job = modes.add_parser("train", allow_abbrev=False, help="train; other options go to the training program")
    job.add_argument("--workers", type=int, required=True)
    job.add_argument("--gpus", type=int, default=0)
    settings, training_options = parser.parse_known_args(arguments)

    from pyspark import cloudpickle
    from pyspark.sql import SparkSession

    for module in (task, redaction):  # so that nothing has to be installed on the executors
        cloudpickle.register_pickle_by_value(module)
    # Never stopped here: on Databricks the context belongs to the cluster.
    context = SparkSession.builder.appName("clusterproof").getOrCreate().sparkContext
    if settings.mode == "train":
        train(context, bundle, settings.workers, settings.gpus, training_options)
        return
    for plan in sys.stdin if settings.mode == "serve" else [settings.plan]:
        try:
            carry_out(context, bundle, json.loads(plan))
        except Exception as error:
            emit("done", error=f"{type(error).__name__}: {error}"[:20000])
        else:
            emit("done", error="")


def carry_out(context: Any, bundle: bytes, plan: dict[str, Any]) -> None:
    if "census" in plan:
        found = census(context, **plan["census"])
        emit("census", **found)
        # Spark would refuse such a stage, the second only after ten minutes of retries.
        if found["dynamic_allocation"] or found["slots"] < max(plan["census"]["workers"], 1):
            return
        plan = {"tasks": min(found["executors"], found["slots"]), "commands": [], "seconds": 0}
    stage(context, bundle, plan)


def census(context: Any, workers: int, seconds: float) -> dict[str, Any]:
    """Count executors and slots. Too few for `workers` are believed only after `seconds` without a change."""
    scala = context._jsc.sc()
    local = bool(scala.isLocal())
    counts, changed = (0, 0), time.monotonic()
    while True:
        slots = scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile())
        now = (1 if local else scala.getExecutorIds().size(), slots)
        if now != counts:
            counts, changed = now, time.monotonic()
        patience = SETTLED_SECONDS if slots >= max(workers, 1) else seconds if slots else 4 * seconds
        if local or 0 < workers <= min(counts) or time.monotonic() - changed > patience:
            break
        time.sleep(0.25)
    setting = context.getConf().get
    return {
        "executors": counts[0],
        "slots": counts[1],
        "spark": context.version,
        "dynamic_allocation": not local and setting("spark.dynamicAllocation.enabled", "false").lower() == "true",
        "worker_reuse": setting("spark.python.worker.reuse", "true").lower() == "true",
    }


def stage(context: Any, bundle: bytes, plan: dict[str, Any]) -> list[dict[str, Any]]:
    tasks = context.parallelize(range(plan["tasks"]), plan["tasks"]).barrier()
    records: list[dict[str, Any]] = tasks.mapPartitions(partial(task.run, bundle, plan)).collect()
    for record in records:
        print(MARKER + json.dumps(record), flush=True)
    return records


def train(context: Any, bundle: bytes, workers: int, gpus: int, options: list[str]) -> None:
    """The training job. It raises on any failure, since that is what fails a Databricks run."""
    slots = census(context, workers, seconds=60)["slots"]
    if slots < workers:
        raise RuntimeError(f"the barrier stage requires {workers} slots, but only {slots} are available")
    plan = {"tasks": workers, "commands": [["training", "--team=strategy", *options]], "seconds": float("inf")}
    for record in stage(context, bundle, {**plan, "connect": True}):
        if record["kind"] == "unreachable":
            raise RuntimeError(f"{record['host']} cannot connect to {record['peer']}: {record['error']}")
        if record["kind"] == "exit" and record["code"] and not record["stopped"]:
            raise RuntimeError(f"training ended with {record['code']} on {record['host']}:\n{record['output']}")
        if record["kind"] == "training" and gpus and record["device"] != "GPU":
            raise RuntimeError(f"TensorFlow trained on the CPU on {record['host']}, although a GPU was asked for")
