"""Rules about a cluster, its executors and the programs that ran on them."""

import re
from collections.abc import Iterable, Iterator

from clusterproof.bundle import Record, of_kind
from clusterproof.explain import suspects
from clusterproof.report.model import Finding
from clusterproof.report.text import counted
from clusterproof.rules import excerpt, rule, unknown

_SHARED_MODES = ("USER_ISOLATION", "DATA_SECURITY_MODE_STANDARD", "LEGACY_TABLE_ACL", "LEGACY_PASSTHROUGH")
# What a worker dies of when a peer has died first.
_LOST_A_PEER = re.compile(r"(Unavailable|Aborted|Cancelled)Error|coordination service", re.IGNORECASE)


def hosts_of(records: Iterable[Record]) -> list[str]:
    return sorted({record["host"] for record in records})


@rule("path-form-or-access-mode", "not-enough-slots")
def fit_for_barriers(cluster: Record) -> Iterator[Finding]:
    """Judged from the cluster's definition, before any money is spent on starting it."""
    if (mode := cluster.get("data_security_mode")) in _SHARED_MODES:
        yield Finding(
            cause="path-form-or-access-mode",
            found=f"the cluster's access mode is {mode}, which withholds the SparkContext and local file access",
            expected="Dedicated (SINGLE_USER) access mode",
            fix="Edit the cluster: set its access mode to Dedicated, for the user or group that trains.",
        )
    scale = cluster.get("autoscale", {})
    if scale.get("min_workers") != scale.get("max_workers"):
        yield Finding(
            cause="not-enough-slots",
            severity="warn",
            found=f"the cluster autoscales from {scale.get('min_workers', 0)} to {scale.get('max_workers')} workers",
            expected="a fixed size: a barrier stage needs all its slots at once, and fails if one is taken away",
            fix="Edit the cluster: turn autoscaling off and set the number of workers.",
        )


@rule("unknown")
def cluster_runs(cluster: Record) -> Iterator[Finding]:
    if cluster.get("state") != "RUNNING":
        reason = cluster.get("termination_reason", {})
        evidence = [reason.get("code"), *reason.get("parameters", {}).values(), cluster.get("state_message")]
        found = f"cluster {cluster['cluster_id']} is {cluster.get('state')}"
        yield unknown(found, "a running cluster", evidence=filter(None, evidence))


@rule("not-enough-slots")
def enough_slots(census: Record, workers: int) -> Iterator[Finding]:
    have = f"{counted(census['executors'], 'executor')} with {counted(census['slots'], 'slot')}"
    if census["dynamic_allocation"]:
        yield Finding(
            cause="not-enough-slots",
            found="spark.dynamicAllocation.enabled is true, and Spark then refuses every barrier stage",
            expected="a fixed number of executors",
            fix="Set spark.dynamicAllocation.enabled=false, and spark.executor.instances to the number of workers.",
        )
    elif census["slots"] < workers:
        yield Finding(
            cause="not-enough-slots",
            found=f"Spark has {have} for {counted(workers, 'worker')}",
            expected="a slot for each worker, all at once",
            fix="Add executors, or lower --workers. If some are missing, see whether another application holds the "
            "cores, and whether spark.executor.memory, spark.task.cpus and spark.task.resource.gpu.amount fit a node.",
        )
    elif census["executors"] < workers:
        yield Finding(
            cause="not-enough-slots",
            severity="warn",
            found=f"Spark has {have}, so some of the {workers} workers share an executor",
            expected="an executor for each worker",
            fix="Add executors, and set spark.task.cpus to the cores of one.",
        )


@rule("workers-never-meet")
def peers_connect(failures: list[Record]) -> Iterator[Finding]:
    """A host that is part of every failed connection is the one to blame; otherwise all that took part are named."""
    if failures:
        ends = [{failure["host"], failure["peer"]} for failure in failures]
        lines = [f"{f['host']} cannot connect to {f['peer']} at {f['address']}: {f['error']}" for f in failures]
        yield Finding(
            cause="workers-never-meet",
            hosts=sorted(set.intersection(*ends) or set.union(*ends)),
            found=lines[0],
            expected="TCP between all executors, on any port",
            fix="Allow all traffic between the executors' addresses, in the firewall or the security group.",
            evidence=lines[1:12],
        )


@rule("strategy-setup", "workers-never-meet", "unknown")
def programs_finished(emitted: list[Record], what: str) -> Iterator[Finding]:
    exits = [record for record in of_kind("exit", emitted) if record["ending"] != "done"]
    if failed := [record for record in exits if record["code"] and not record["stopped"]]:
        first = [record for record in failed if not _LOST_A_PEER.search(record["output"][-2000:])] or failed
        errors = [r["error"] for r in of_kind("exception", emitted) if r["task"] == first[0]["task"]]
        found = f"{what} failed: {errors[0][:400]}" if errors else f"{what} ended with status {first[0]['code']}"
        yield from_output(found, first[0]["output"], hosts_of(first))
    elif late := [record for record in exits if record["stopped"]]:
        stages = {r["task"]: r["stage"] for r in of_kind("progress", emitted) if r["command"] == late[0]["command"]}
        if len(exits) > 1 and all(stages.get(record["task"]) == "joining" for record in exits):
            yield Finding(
                cause="workers-never-meet",
                hosts=hosts_of(late),
                found="the workers started, and were still waiting for each other at the deadline",
                expected="workers that join at once, since plain TCP between their executors works",
                fix="TensorFlow speaks gRPC, which obeys http_proxy and grpc_proxy: put the executors' addresses in "
                "no_proxy. Check too that all have the same version of TensorFlow.",
                evidence=excerpt(late[0]["output"]),
            )
        else:
            expected = "an end before the deadline; on a slow cluster, raise --patience"
            yield unknown(f"{what} was still running", expected, hosts_of(late), excerpt(late[0]["output"]))


def from_output(found: str, output: str, hosts: list[str]) -> Finding:
    """The cause that has left its own mark in `output`, or else `unknown`."""
    for suspect in suspects([output]):
        cause = suspect.cause
        if suspect.weight == 3 and cause.area == "databricks":
            fields = {"expected": cause.expected, "fix": cause.fix}
            return Finding(cause=cause.id, hosts=hosts, found=found, evidence=suspect.evidence, **fields)
    without_frames = "\n".join(line for line in output.splitlines() if not line.startswith(("\tat ", "  ")))
    return unknown(found, "a run that ends well on every executor", hosts, excerpt(without_frames))
