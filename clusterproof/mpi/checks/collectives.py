"""Collectives on every slot, with every element checked."""

from clusterproof.engine import Check, Outcome
from clusterproof.jobs import JobSpec
from clusterproof.jobs.validation import Validation
from clusterproof.mpi.runner import MpiRunner
from clusterproof.programs.records import COLLECTIVE, Collective
from clusterproof.report.text import size_in_bytes

OPERATIONS = (
    "Bcast Scatter Gather Allgather Reduce Allreduce Reduce_scatter Alltoall Scatterv Gatherv Allgatherv Alltoallv"
)
QUICK_SIZES = [8, 2**10, 2**16]
SIZES = [*QUICK_SIZES, 2**20, 2**24]


def bus_factor(operation: str, ranks: int) -> float:
    """As in nccl-tests: it makes bytes over time comparable with the speed of one link."""
    if operation in ("Bcast", "Reduce"):
        return 1
    return (2 if operation == "Allreduce" else 1) * (ranks - 1) / ranks


def timing(record: Collective, ranks: int) -> dict[str, object]:
    bandwidth = record["bytes"] / record["seconds"] * bus_factor(record["operation"], ranks)
    return {
        "operation": record["operation"].lower(),
        "size_bytes": record["size"],
        "time_us": round(record["seconds"] * 1e6, 1),
        "bus_bandwidth_mb_s": float(f"{bandwidth / 1e6:.4g}"),
        "spread": record["spread"] and round(record["spread"], 3),
    }


def check(validation: Validation[MpiRunner]) -> Outcome:
    cluster = validation.runner.cluster
    sizes, repeats = (QUICK_SIZES, 0) if cluster.options.quick else (SIZES, 9)
    arguments = ["--operations", *OPERATIONS.split(), "--sizes", *map(str, sizes), "--repeats", str(repeats)]
    # A slow network is no hang: all of a host's ranks may send the largest size, a few times over, through one link.
    transfer = 4 * max(map(cluster.slots, cluster.facts)) * sizes[-1] / 1e6 / cluster.slowest_link_mb_s
    job = validation.run(JobSpec("collectives", arguments, per="slot", starting=15 + transfer))
    timings = [timing(record, len(job.ranks)) for record in COLLECTIVE.of(job.records)]
    summary = f"{len(OPERATIONS.split())} operations, 8 B to {size_in_bytes(sizes[-1])}, {job.summary}"
    for row in timings:
        if (row["operation"], row["size_bytes"]) == ("allreduce", SIZES[-1]):
            summary += f"; allreduce {row['bus_bandwidth_mb_s']:,.0f} MB/s"
    return Outcome(summary, metrics={"ranks": len(job.ranks), "hosts": job.hosts, "timings": timings})


CHECK = Check(
    "mpi.collectives",
    "Running collectives and checking every element",
    check,
    deadline=1800,
    needs=("mpi.world",),
    unless=("mpi.links",),
)
