"""What goes to the cluster with a job, and what comes home."""

import os
import shlex
import subprocess
import zipfile

import pytest

from clusterproof.common.options import Options
from clusterproof.jobs import run as run_command
from clusterproof.jobs.request import Request
from clusterproof.report.terminal import Terminal
from clusterproof.selection import Selection
from tests.jobs import runs
from tests.support import COMMAND, clusterproof, metrics, named, wait_until

pytestmark = pytest.mark.slow

LOCAL = ["--local"]


def test_no_file_of_the_users_is_overwritten(tmp_path, tmp_path_factory):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "data").symlink_to(elsewhere := tmp_path_factory.mktemp("elsewhere"))
    script = (
        "echo theirs > notes; echo new > data/new; mkdir -p a/b; echo deep > a/b/c; ln -s $PWD/a/b/c latest; : > empty"
    )
    job = metrics(runs.run(LOCAL, tmp_path, "sh", "-c", script)[0], "run")["id"]
    aside = tmp_path / ".clusterproof" / job
    texts = [path.read_text() for path in (tmp_path / "notes", aside / "notes", elsewhere / "new", tmp_path / "latest")]
    assert (texts, (tmp_path / "empty").exists()) == (
        ["mine", "theirs\n", "new\n", "deep\n"],
        True,
    )
    assert "nothing new" in runs.jobs("fetch", LOCAL, job, cwd=tmp_path)


def test_what_is_beyond_the_limit_stays_and_is_named(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run_command, "FETCHED_BYTES", 1000)
    request = Request(["sh", "-c", "echo 1 > small; head -c 3000000 /dev/urandom | tee large | cksum > sum"])
    report = run_command.Run(request, Terminal(), None, "--local", "").on(Selection("local", True).open(Options()))
    assert (sorted(path.name for path in tmp_path.iterdir()), "large" in capfd.readouterr().out) == (
        [".clusterproof", "small", "sum"],
        True,
    )
    runs.jobs("fetch", LOCAL, report.check("run").metrics["id"])
    assert os.popen("cksum < large").read() == (tmp_path / "sum").read_text()


def test_a_workdir_keeps_its_newer_files_and_outlasts_the_job(tmp_path, tmp_path_factory):
    work = tmp_path_factory.mktemp("work")
    for folder, name, text, date in [
        (tmp_path, "model", "stale", 1),
        (work, "model", "trained", 2),
        (tmp_path, "code", "new", 2),
        (work, "code", "old", 1),
    ]:
        (folder / name).write_text(text)
        os.utime(folder / name, (date, date))
    report, lines = runs.run([*LOCAL, f"--workdir={work}"], tmp_path, "sh", "-c", "pwd; cat model code; touch result")
    assert ([text for _, _, text in lines], (tmp_path / "result").exists()) == ([str(work), "trainednew"], True)
    runs.jobs("remove", LOCAL, metrics(report, "run")["id"])
    assert sorted(path.name for path in work.iterdir()) == [".clusterproof-replaced", "code", "model", "result"]
    assert [path.read_text() for path in work.glob(".clusterproof-replaced/*/*")] == ["old"]


def test_only_changes_are_sent_again(tmp_path):
    (tmp_path / "data").write_bytes(os.urandom(12 << 20))
    first = clusterproof("run", *LOCAL, "--", "true", cwd=tmp_path).stdout
    with (tmp_path / "data").open("r+b") as file:
        file.write(b"changed")
    second = clusterproof("run", *LOCAL, "--", "head", "-c7", "data", cwd=tmp_path).stdout
    assert ("Sending 12." in first, "Sending 1 MiB of 12." in second, "] changed" in second) == (True, True, True)


def wheel(folder, name, source, requires=""):
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", source)
        archive.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{requires}")
        archive.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{name}-1.dist-info/RECORD", "")


def test_requirements_are_built_once_for_each_content_and_use_the_clusters_mpi(tmp_path):
    def run(file):
        flags = [*LOCAL, "--workers=2", f"--requirements={file}", "--env=UV_OFFLINE=1", "--env=UV_FIND_LINKS=."]
        script = "import extra; from mpi4py import MPI; print(extra.N * MPI.COMM_WORLD.allreduce(1))"
        report, lines = runs.run(flags, tmp_path, "python", "-c", script)
        return [text for _, _, text in lines], "building" in (tmp_path / metrics(report, "run")["log"]).read_text()

    wheel(tmp_path, "extra", "N = 1", "Requires-Dist: mpich\n")
    (tmp_path / "requirements.txt").write_text("./extra-1-py3-none-any.whl\nmpi4py\n")
    assert [run("requirements.txt"), run("requirements.txt")] == [(["2", "2"], True), (["2", "2"], False)]
    wheel(tmp_path, "extra", "N = 10")
    assert run("requirements.txt") == (["20", "20"], True)
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"\ndependencies = ["extra"]\n')
    assert run("pyproject.toml") == (["20", "20"], True)


def test_requirements_that_cannot_be_met_are_named(tmp_path):
    (tmp_path / "requirements.txt").write_text("no-such-package\n")
    report = runs.run([*LOCAL, "--requirements=requirements.txt", "--env=UV_OFFLINE=1"], tmp_path, "true")[0]
    assert named(report) == [("requirements-not-installed", ["localhost"])]
    assert "no-such-package" in " ".join(report["findings"][0]["evidence"])


def test_a_checkpoint_that_is_being_replaced_is_never_fetched_torn(tmp_path):
    script = "import os\nfor n in range(1, 255): open('new', 'wb').write(bytes([n]) * (9_000_000 + n)); "
    script += "os.replace('new', 'ckpt'); print(n); os.system('sleep 0.1')"
    job = runs.detached(LOCAL, tmp_path, "python", "-c", script)
    wait_until(lambda: "] 2" in runs.jobs("logs", LOCAL, job))
    runs.jobs("fetch", LOCAL, job, tmp_path / "fetched")
    runs.jobs("cancel", LOCAL, job)
    assert all(len(set(path.read_bytes())) == 1 for path in tmp_path.glob("fetched/ckpt"))
    runs.jobs("fetch", LOCAL, job, tmp_path / "later")
    assert len(set((tmp_path / "later/ckpt").read_bytes())) == 1


def test_a_folder_in_which_a_later_job_works_is_not_removed(tmp_path):
    first = metrics(runs.run(LOCAL, tmp_path, "true")[0], "run")
    runs.run([*LOCAL, f"--workdir={first['folder']}"], tmp_path, "true")
    assert "Remove that job first" in clusterproof("jobs", "remove", *LOCAL, first["id"]).stderr


def test_an_ignored_folder_that_the_command_names_is_sent(tmp_path):
    (tmp_path / "data").mkdir()
    for name, text in {".gitignore": "data/\n*.csv", "data/a": "1", "b.csv": "2"}.items():
        (tmp_path / name).write_text(text)
    assert runs.run(LOCAL, tmp_path, "sh", "-c", "cat data/a b.csv", "data", "--input=b.csv")[1][0][2] == "12"


def test_a_failing_mpi_rank_still_closes_its_archives(tmp_path):
    script = "import zipfile; from mpi4py import MPI; z = zipfile.ZipFile('r.zip', 'w'); z.writestr('a', 'b')\n"
    runs.run([*LOCAL, "--workers=1"], tmp_path, "python", "-uc", script + "raise SystemExit(3)")
    assert zipfile.ZipFile(tmp_path / "r.zip").read("a") == b"b"


def test_a_save_in_the_background_and_a_slow_pipe_are_waited_for(tmp_path):
    run = f"(sleep 5; echo hi) | {shlex.join(COMMAND)} run --local --detach --name=slow -- "
    subprocess.run(
        run + "sh -c 'read x; (sleep 2; echo $x > saved) >/dev/null 2>&1 &'", shell=True, cwd=tmp_path, check=True
    )
    runs.final_report(LOCAL, "slow")
    runs.jobs("fetch", LOCAL, "slow", tmp_path)
    assert (tmp_path / "saved").read_text() == "hi\n"


def test_a_damaged_record_stops_no_listing(tmp_path, home):
    job = metrics(runs.run(LOCAL, tmp_path, "true")[0], "run")["id"]
    (home / ".clusterproof/jobs" / job / "state.json").write_text("")
    assert runs.listed(LOCAL)[job]["state"] == "lost"
