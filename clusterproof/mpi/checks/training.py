"""Data-parallel training across all hosts."""

from clusterproof import training
from clusterproof.engine import Check, Outcome, Skip
from clusterproof.mpi.cluster import Cluster
from clusterproof.mpi.job import launch, ran_to_the_end
from clusterproof.report.text import listing


def check(cluster: Cluster) -> Outcome:
    options, build = cluster.options, cluster.build
    gpus = {name: host.gpus if options.gpus is None else options.gpus for name, host in cluster.hosts.items()}
    if lacking := [host for host, found in build.hosts.items() if not found["versions"]["packages"]["tensorflow"]]:
        reason = f"{build.python} has no TensorFlow on {listing(lacking)}"
        if any(gpus.values()):
            return Outcome(f"could not check the GPUs: {reason}", inconclusive=True)
        raise Skip(reason)
    # A worker a GPU, or a host; one host alone gets two, so that gradients are really summed.
    slots = {host: max(count, 2 if len(gpus) == 1 else 1) for host, count in gpus.items()}
    if options.workers:
        shares = {host: len(range(index, options.workers, len(gpus))) for index, host in enumerate(gpus)}
        slots = {host: count for host, count in shares.items() if count}
    arguments = ["--team=mpi", *options.training_arguments()]
    # Importing TensorFlow, or reading the user's data, takes far longer than any step.
    job = launch(cluster, "training", arguments, slots=slots, starting=900 if options.data else 90)
    if not job.finished:
        return Outcome("did not finish", list(ran_to_the_end(job)))
    return training.judge(job.records, job.size, [host for host, count in gpus.items() if count])


CHECK = Check("training", "Training on every host", check, deadline=1800, needs=("mpi.collectives",), quick=False)
