"""The user's own script, once the cluster is proven: what fails now is the script's fault."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from clusterproof.bundle import of_kind
from clusterproof.engine import Check, Outcome
from clusterproof.mpi.checks.world import every_slot
from clusterproof.mpi.cluster import Cluster
from clusterproof.mpi.job import Job, launch, ran_to_the_end
from clusterproof.mpi.paths import missing_somewhere
from clusterproof.report.model import Finding
from clusterproof.report.text import counted, listing
from clusterproof.rules import excerpt, rule

_TOO_BIG = (
    r"(?i)truncat|does not fit in 'int'|Negative size passed|MPI_ERR_COUNT|mismatch(ed)? .*size|sizes do not match"
)


@rule("one-rank-raises", "message-too-big-or-mismatched", "python-env-differs")
def no_rank_raises(job: Job) -> Iterator[Finding]:
    raised = of_kind("exception", job.records)
    # When one rank dies, its peers' MPI calls fail too; the first cause is the error that is not such an echo.
    too_big = [one for one in raised if re.search(_TOO_BIG, one["error"])]
    errors = too_big or [one for one in raised if "mpi4py.MPI.Exception" not in one["traceback"]]
    if not errors:
        return
    error, hosts = errors[0]["error"], list(dict.fromkeys(one["host"] for one in errors))
    cause = "one-rank-raises"
    fix = "Mend the script. Under `python -m mpi4py`, it aborts instead of hanging."
    if too_big:
        cause, fix = (
            "message-too-big-or-mismatched",
            "Size each buffer for its message; over 2 GiB, use mpi4py.util.pkl5.",
        )
    elif error.startswith(("ModuleNotFoundError", "ImportError")):
        cause, fix = "python-env-differs", f"Install the missing package on {listing(hosts)}."
    trace = errors[0]["traceback"]
    own_frames = trace[trace.find("\n  File", trace.rfind("runpy")) :]
    yield Finding(
        cause=cause,
        hosts=hosts,
        found=f"the cluster is sound, and the script raised on {listing(hosts)}: {error.splitlines()[0][:300]}",
        expected=f"all {counted(job.size, 'rank')} to reach the end",
        fix=fix,
        evidence=excerpt(own_frames, 8),
    )


def check(cluster: Cluster) -> Outcome:
    path = PurePosixPath(cluster.options.script or "")
    if missing := missing_somewhere(cluster, str(path)):
        return missing
    job = launch(cluster, "script", [str(path)], slots=every_slot(cluster), cwd=str(path.parent), quiet=60)
    return Outcome(f"{path} on {job.summary}", list(no_rank_raises(job)) or list(ran_to_the_end(job)))


CHECK = Check("mpi.script", "Running your script", check, deadline=3600, needs=("mpi.collectives",))
