"""A report never takes the place of something that the command reads."""

import pytest

from tests.support import ROOT, clusterproof

FILES = {
    "mf": "node1:2\n",
    "job.log": "Stale file handle\n",
    "job.py": "",
    "group_vars/all.yml": "mpi_slots: 2\n",
    "data/train-0": "",
    "Pulumi.yaml": "name: clusterproof\nruntime: python\n",
    "Pulumi.dev.yaml": "config:\n  clusterproof:kubeconfig: cluster.yaml\n",
    "cluster.yaml": "",
    "good.json": (ROOT / "tests/stored/report-1.json").read_text(),
}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "link").symlink_to("mf")
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "hosts mf --json mf",
        "hosts mf --json data/../link",
        "explain job.log --json ./job.log",
        "explain --json job.log",
        "data verify data --json data/train-0",
        "validate -f link --html mf",
        "validate -i mf --junit group_vars/all.yml",
        "validate --local --baseline good.json --json good.json",
        "validate --local --script job.py --json job.py",
        "validate --kubeconfig cluster.yaml --json cluster.yaml",
        "validate --stack dev --json cluster.yaml",
        "plan --stack dev --offline --json Pulumi.dev.yaml",
        "up -i mf -e @job.py --json job.py",
    ],
)
def test_an_input_is_no_output(folder, command):
    with (folder / "job.log").open() as log:
        result = clusterproof(*command.split(), cwd=folder, stdin=log)
    assert (result.returncode, "is an input of this command" in result.stderr) == (2, True), result.stderr
    assert {name: (folder / name).read_text() for name in FILES} == FILES


def test_two_spellings_of_one_output_are_refused(folder):
    result = clusterproof("validate", "--local", "--json", "out", "--html", "data/../out", cwd=folder)
    assert (result.returncode, "the same place" in result.stderr) == (2, True)


def test_an_earlier_report_among_the_data_is_replaced(folder):
    for _ in range(2):
        assert clusterproof("data", "verify", "data", "--json", "data/report.json", cwd=folder).returncode == 1


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode(folder, mode):
    (folder / "good.json").chmod(mode)
    assert clusterproof("hosts", "mf", "--json", "good.json", cwd=folder).returncode == 0
    assert "hydra_objections" in (folder / "good.json").read_text()
    assert (folder / "good.json").stat().st_mode & 0o777 == mode
