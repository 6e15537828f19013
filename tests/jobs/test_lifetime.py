"""Jobs on this machine that go on without the command that started them."""

import os
import signal
from pathlib import Path

import pytest

from tests.jobs import runs
from tests.support import clusterproof, metrics, named, processes_with, wait_until

pytestmark = pytest.mark.slow

LOCAL, TWO = ["--local"], ["--workers=2"]


def pids_of(program, home):
    """The processes of this test's jobs that run one of our programs."""
    return [
        int(one.name)
        for one in processes_with(f"HOME={home}\0")
        if program.encode() in Path(one, "cmdline").read_bytes()
    ]


def test_a_job_outlives_its_client(tmp_path_factory):
    runs.assert_a_job_outlives_its_client(LOCAL, tmp_path_factory, 2, TWO)


def test_a_restart_finds_the_working_folder(tmp_path):
    runs.assert_a_restart_finds_the_working_folder([*LOCAL, *TWO], tmp_path, 2)


def test_a_death_is_diagnosed_later(tmp_path):
    runs.assert_a_death_is_diagnosed_later(LOCAL, tmp_path, TWO)


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGTERM])
def test_a_closed_terminal_ends_nothing(tmp_path, ending):
    with runs.started(LOCAL, tmp_path, 1) as client:
        client.send_signal(ending)
        assert "goes on" in client.stdout.read()
    (job,) = runs.listed(LOCAL).values()
    assert job["state"] == "running"
    runs.jobs("cancel", LOCAL, job["id"])


def test_a_run_reconnects_and_blames_no_host(tmp_path, home):
    with runs.started(LOCAL, tmp_path, 1, "echo up; sleep 4; echo later; exit") as client:
        (agent,) = pids_of("REQUEST=", home)
        os.kill(agent, signal.SIGTERM)
        output = client.stdout.read()
    assert (client.returncode, "Reconnected" in output, output.count("] later")) == (0, True, 1)


def test_ranks_get_time_to_save_when_their_leader_is_killed_and_the_job_is_lost(tmp_path, home):
    job = runs.detached(LOCAL, tmp_path, "python", "-c", runs.SAVES_ON_SIGTERM)
    wait_until(lambda: "] up" in runs.jobs("logs", LOCAL, job))
    os.kill(*pids_of("supervisor.leader", home), signal.SIGKILL)
    wait_until(lambda: not processes_with(f"CLUSTERPROOF_JOB={job}"), "the ranks to end")
    report = runs.final_report(LOCAL, job)
    assert (metrics(report, "run")["state"], named(report, "fail")) == ("lost", [("host-lost", ["localhost"])])
    runs.jobs("fetch", LOCAL, job, cwd=tmp_path)
    assert (tmp_path / "model-0").read_text() == "weights"


def test_the_time_limit_holds_when_a_supervisor_is_frozen(tmp_path, home):
    job = runs.detached([*LOCAL, "--timeout=6", "--grace=0", "--patience=0.3"], tmp_path, "sleep", "600")
    for pid in (frozen := pids_of("supervisor.host", home)):
        os.kill(pid, signal.SIGSTOP)
    report = runs.final_report(LOCAL, job)
    for pid in frozen:
        os.kill(pid, signal.SIGCONT)
    assert named(report, "fail") == [("rank-frozen", ["localhost"]), ("time-limit-reached", ["localhost"])]
    wait_until(lambda: not processes_with(f"CLUSTERPROOF_JOB={job}"), "the ranks to end")


def test_without_mpi_a_job_still_runs(tmp_path):
    report, lines = runs.run([*LOCAL, *TWO, "--mpiexec=/absent"], tmp_path, "printenv", "RANK")
    assert (report["verdict"], sorted(text for _, _, text in lines)) == ("pass", ["0", "1"])


def test_an_unknown_job_is_bad_input():
    result = clusterproof("jobs", "status", *LOCAL, "../*")
    assert (result.returncode, "has no job ../*" in result.stderr) == (2, True)
