"""The launcher alone: one process on each host, with no MPI in it."""

from clusterproof.engine import Check, Outcome
from clusterproof.mpi.cluster import Cluster
from clusterproof.mpi.job import launch, ran_to_the_end

_BETWEEN_HOSTS = ("mpi.names", "mpi.network", "mpi.peers")


def check(cluster: Cluster) -> Outcome:
    cluster.require_no_failure(*_BETWEEN_HOSTS)
    job = launch(cluster, "hello", quiet=10)
    return Outcome(
        f"{cluster.build.mpiexec} started {job.summary}" if job.finished else "did not start", [*ran_to_the_end(job)]
    )


CHECK = Check(
    "mpi.launch",
    "Starting a process on every host",
    check,
    deadline=120,
    needs=("mpi.ssh", "mpi.software", "mpi.hostfile"),
    after=_BETWEEN_HOSTS,
)
