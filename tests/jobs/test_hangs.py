"""The rank that holds up the others, on this machine."""

import subprocess

import pytest

from tests.frameworks import pytorch
from tests.jobs import hangs
from tests.jobs.runs import run
from tests.support import COMMAND, metrics, named

pytestmark = pytest.mark.slow

LOCAL = ["--local"]
# Counts what looking could disturb: an interrupted call, a handler that runs, a changed mask.
DELICATE = """
import ctypes, signal, threading
calls = []
for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGPROF, signal.SIGWINCH):
    signal.signal(number, lambda number, _: calls.append(number))
signal.signal(signal.SIGTERM, lambda *_: exit(print("saw", calls, threading.active_count(), set(results))))
results = []
while not signal.pthread_sigmask(signal.SIG_BLOCK, []):
    results.append(ctypes.CDLL(None).poll(None, 0, 20))
    results.append(ctypes.PyDLL(None).poll(None, 0, 1500 * (len(results) % 20 == 1)))
"""


@pytest.mark.parametrize(
    ("framework", "fault"),
    [("mpi4py", "stuck"), ("mpi4py", "skipped"), ("mpi4py", "slow"), ("tensorflow", "stuck")],
)
def test_status_names_it(tmp_path, framework, fault):
    hangs.assert_named(LOCAL, tmp_path, framework, fault, size=2)


@pytest.mark.lab
@pytest.mark.parametrize("fault", ["stuck", "skipped", "slow"])
def test_status_names_it_under_pytorch(tmp_path, fault):
    hangs.assert_named([*LOCAL, "--python", pytorch.python()], tmp_path, "torch", fault)


def test_a_healthy_job_gets_no_finding(tmp_path):
    report = hangs.status_once_up(LOCAL, tmp_path, "mpi4py", "healthy", 2)
    assert (report["findings"], "stuck" in metrics(report, "run")) == ([], False)
    assert "job.py:" in metrics(report, "run")["places"][0]


def test_ranks_that_loop_over_different_quick_calls_are_not_stuck(tmp_path):
    script = "from mpi4py import MPI\nc = MPI.COMM_WORLD\nwhile c.rank: c.bcast(None)\nwhile True: c.bcast(1)"
    report = run([*LOCAL, "--workers=2", "--timeout=6", "--grace=1"], tmp_path, "python", "-c", script)[0]
    assert [cause for cause, _ in named(report)] == ["time-limit-reached"]


def test_the_time_limit_names_a_rank_that_has_left(tmp_path):
    (tmp_path / "job.py").write_text(script := hangs.SCRIPTS["mpi4py"])
    report = run([*LOCAL, "--workers=2", "--timeout=12"], tmp_path, "python", "job.py", "left")[0]
    stuck = metrics(report, "run")["stuck"]
    assert named(report) == [("rank-stuck", ["localhost"])]
    assert (stuck["rank"], stuck["kind"], stuck["line"]) == (1, "left", hangs.line_of(script, "left"))


def test_a_rank_that_holds_the_gil_is_found_too(tmp_path):
    script = "import re; from mpi4py import MPI\nif MPI.COMM_WORLD.rank: re.match('(a*)*b', 'a' * 99)\n"
    script += "MPI.COMM_WORLD.Barrier()"
    report = run([*LOCAL, "--workers=2", "--timeout=12", "--grace=1"], tmp_path, "python", "-c", script)[0]
    assert [metrics(report, "run")["stuck"][key] for key in ("rank", "line")] == [1, 2]


@pytest.mark.lab
@pytest.mark.parametrize("fault", ["stuck", "left"])
def test_a_collective_that_fails_blames_the_rank_that_never_came(tmp_path, fault):
    script = hangs.SCRIPTS["torch"].replace("'gloo'", "'gloo', timeout=__import__('datetime').timedelta(seconds=15)")
    (tmp_path / "job.py").write_text(script)
    report = run([*LOCAL, "--python", pytorch.python(), "--workers=2"], tmp_path, "python", "job.py", fault)[0]
    stuck = metrics(report, "run")["stuck"]
    assert named(report, "fail") == [("rank-stuck", ["localhost"])]
    assert (stuck["rank"], stuck["kind"], stuck["line"]) == (1, fault, hangs.line_of(script, fault))


def test_a_compiled_program_gives_what_proc_tells(tmp_path):
    report = run([*LOCAL, "--timeout=3"], tmp_path, "sh", "-c", "sleep 600; true")[0]
    assert "sleep is asleep" in report["findings"][0]["evidence"][0]


def test_looking_disturbs_nothing(tmp_path):
    report, lines = run([*LOCAL, "--timeout=9"], tmp_path, "python", "-c", DELICATE)
    assert "<string>:" in report["findings"][0]["evidence"][0]
    assert [text for _, _, text in lines] == ["saw [] 1 {0}"]


def test_an_attached_run_says_so_once_and_goes_on(tmp_path):
    script = f"""
import os, time
from mpi4py import MPI
while MPI.COMM_WORLD.rank and not os.path.exists({str(tmp_path / "go")!r}): time.sleep(0.1)
MPI.COMM_WORLD.Barrier()
"""
    command = [*COMMAND, "run", *LOCAL, "--workers=2", "--patience=0.2", "--", "python", "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as job:
        assert "rank 1" in next(line for line in job.stdout if "Found" in line)
        (tmp_path / "go").touch()
        assert "rank-stuck" not in job.stdout.read()
    assert job.returncode == 0
