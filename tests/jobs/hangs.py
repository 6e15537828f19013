"""Jobs in which one rank holds up the others. Each lab's suite runs these with its own flags."""

from tests.jobs.runs import detached, jobs
from tests.support import metrics, named, report_of, wait_until

# Rank 1 has the fault that the argument names. Each line that may be blamed ends in its name.
_LOOP = """
import os, sys, time
fault = sys.argv[1] if os.environ["RANK"] == "1" else ""
def load(step):
    if fault == "stuck" and step == 3:
        time.sleep(6000)  # stuck
    time.sleep(0.5 if fault == "slow" else 0.05)  # slow
    return step
{start}
steps = 6 if sys.argv[1] in ("skipped", "left") else 10**6
for step in {batches}:
    if step == 2:
        print("up")
    if not (fault in ("skipped", "left") and step == 5):
        {reduce}  # left
if fault != "left":
    {barrier}  # skipped
"""
SCRIPTS = {
    "mpi4py": _LOOP.format(
        start="from mpi4py import MPI",
        batches="map(load, range(steps))",
        reduce="MPI.COMM_WORLD.allreduce(step)",
        barrier="MPI.COMM_WORLD.Dup().Barrier()",
    ),
    "torch": _LOOP.format(
        start="import torch, torch.distributed as dist\ndist.init_process_group('gloo'); other = dist.new_group()",
        batches="torch.utils.data.DataLoader(range(steps), num_workers=1, prefetch_factor=1, "
        "collate_fn=lambda one: load(*one))",
        reduce="dist.all_reduce(torch.ones(1))",
        barrier="dist.barrier(other)",
    ),
    "tensorflow": _LOOP.format(
        start="import tensorflow as tf\nteam = tf.distribute.MultiWorkerMirroredStrategy()\n"
        "total = lambda: tf.distribute.get_replica_context().all_reduce('sum', tf.ones(1))\n"
        "one, other = (tf.function(lambda: team.run(total)) for _ in range(2))",
        batches="map(load, range(steps))",
        reduce="one()",
        barrier="other()",
    ),
}


def line_of(script, fault):
    return next(number for number, line in enumerate(script.splitlines(), 1) if line.endswith(f"# {fault}"))


def status_once_up(flags, folder, framework, fault, size, **options):
    """The report of `jobs status` for a job that has reached its fault, and that goes on afterwards."""
    (folder / "job.py").write_text(SCRIPTS[framework])
    job = detached([*flags, f"--workers={size}", "--grace=1"], folder, "python", "job.py", fault, **options)
    try:
        wait_until(lambda: jobs("logs", flags, job, **options).count("] up\n") == size, "the job's third step")
        report = report_of("jobs", "status", *flags, job, **options)
    finally:
        assert "cancelled" in jobs("cancel", flags, job, **options)
    assert "Traceback" not in jobs("logs", flags, job, **options).partition("] up\n")[0]
    return report


def assert_named(flags, folder, framework, fault, size=3, **options):
    report = status_once_up(flags, folder, framework, fault, size, **options)
    stuck = metrics(report, "run")["stuck"]
    assert (stuck["rank"], stuck["file"], stuck["line"]) == (1, "job.py", line_of(SCRIPTS[framework], fault))
    assert (stuck["kind"], named(report, "warn")) == (fault, [("rank-stuck", [stuck["host"]])])
    return stuck["host"]
