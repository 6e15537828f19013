"""Data-parallel training across all hosts."""

from collections.abc import Iterator

from clusterproof import training
from clusterproof.bundle import of_kind
from clusterproof.engine import Check, Outcome, Skip
from clusterproof.explain import explain
from clusterproof.mpi.cluster import Cluster
from clusterproof.mpi.job import Job, launch, ran_to_the_end
from clusterproof.mpi.paths import missing_somewhere
from clusterproof.report.model import Finding
from clusterproof.report.text import listing
from clusterproof.rules import rule

_DATA_CAUSES = ("tfrecord-schema-mismatch", "tfrecord-unreadable")


@rule(*_DATA_CAUSES)
def data_was_usable(job: Job) -> Iterator[Finding]:
    """The first rank to fail ends the job, so the hosts that got as far as saying so may be only some of them."""
    raised = next(iter(of_kind("exception", job.records)), None)
    if raised and (known := [one for one in explain([raised["error"]]) if one.cause in _DATA_CAUSES]):
        found = raised["error"].splitlines()[0][:300]
        yield known[0].model_copy(update={"hosts": [raised["host"]], "found": found, "evidence": []})


def check(cluster: Cluster) -> Outcome:
    options, build = cluster.options, cluster.build
    gpus = {name: host.gpus if options.gpus is None else options.gpus for name, host in cluster.hosts.items()}
    if lacking := [host for host, found in build.hosts.items() if not found["versions"]["packages"]["tensorflow"]]:
        reason = f"{build.python} has no TensorFlow on {listing(lacking)}"
        if any(gpus.values()):
            return Outcome(f"could not check the GPUs: {reason}", inconclusive=True)
        raise Skip(reason)
    if options.data and options.data.startswith("/") and (missing := missing_somewhere(cluster, options.data)):
        return missing
    # A worker a GPU, or a host; one host alone gets two, so that gradients are really summed.
    slots = {host: max(count, 2 if len(gpus) == 1 else 1) for host, count in gpus.items()}
    if options.workers:
        shares = {host: len(range(index, options.workers, len(gpus))) for index, host in enumerate(gpus)}
        slots = {host: count for host, count in shares.items() if count}
    arguments = ["--team=mpi", *options.training_arguments()]
    # Importing TensorFlow, or reading the user's data, takes far longer than any step.
    job = launch(cluster, "training", arguments, slots=slots, starting=900 if options.data else 90)
    if not job.finished:
        return Outcome("did not finish", list(data_was_usable(job)) or list(ran_to_the_end(job)))
    return training.judge(job.records, job.size, [host for host, count in gpus.items() if count])


CHECK = Check("training", "Training on every host", check, deadline=1800, needs=("mpi.collectives",), quick=False)
