"""Collectives on every slot, with every element checked."""

from clusterproof.bundle import Record, of_kind
from clusterproof.engine import Check, Outcome
from clusterproof.mpi.checks.world import every_slot
from clusterproof.mpi.cluster import Cluster
from clusterproof.mpi.job import data_arrived_whole, launch, ran_to_the_end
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


def timing(record: Record, ranks: int) -> dict[str, object]:
    bandwidth = record["bytes"] / record["seconds"] * bus_factor(record["operation"], ranks)
    return {
        "operation": record["operation"].lower(),
        "size_bytes": record["size"],
        "time_us": round(record["seconds"] * 1e6, 1),
        "bus_bandwidth_mb_s": float(f"{bandwidth / 1e6:.4g}"),
        "spread": record["spread"] and round(record["spread"], 3),
    }


def check(cluster: Cluster) -> Outcome:
    sizes, repeats = (QUICK_SIZES, 0) if cluster.options.quick else (SIZES, 9)
    cluster.require_no_failure("mpi.links")
    arguments = ["--operations", *OPERATIONS.split(), "--sizes", *map(str, sizes), "--repeats", str(repeats)]
    slots = every_slot(cluster)
    # A slow network is no hang: all of a host's ranks may send the largest size, a few times over, through one link.
    transfer = 4 * max(slots.values()) * sizes[-1] / 1e6 / cluster.slowest_link_mb_s
    job = launch(cluster, "collectives", arguments, slots=slots, quiet=15 + transfer)
    findings = [*data_arrived_whole(job.records), *ran_to_the_end(job)]
    timings = [timing(record, job.size) for record in of_kind("collective", job.records)]
    summary = f"{len(OPERATIONS.split())} operations, 8 B to {size_in_bytes(sizes[-1])}, {job.summary}"
    for row in timings:
        if (row["operation"], row["size_bytes"]) == ("allreduce", SIZES[-1]):
            summary += f"; allreduce {row['bus_bandwidth_mb_s']:,.0f} MB/s"
    return Outcome(summary, findings, {"ranks": job.size, "hosts": list(job.slots), "timings": timings})


CHECK = Check(
    "mpi.collectives",
    "Running collectives and checking every element",
    check,
    deadline=1800,
    needs=("mpi.world",),
    after=("mpi.links",),
)
