"""Long work says what it is doing, also without a terminal."""

import time

import pytest

from clusterproof.report import terminal
from clusterproof.report.terminal import ProblemsOnly, Terminal
from tests.support import wait_until


@pytest.fixture(autouse=True)
def soon(monkeypatch):
    monkeypatch.setattr(terminal, "FIRST_NOTE_SECONDS", 0.01)
    monkeypatch.setattr(terminal, "NEXT_NOTE_SECONDS", 0.01)


def test_the_current_step_is_named_on_standard_error(capfd):
    with Terminal().running("Starting Ansible") as show:
        wait_until(lambda: "Starting Ansible (" in capfd.readouterr().err)
        show("Copy the wheels")
        wait_until(lambda: "Copy the wheels (" in capfd.readouterr().err)


@pytest.mark.parametrize("quiet", [ProblemsOnly, lambda: Terminal(quiet=True)])
def test_a_quiet_run_stays_silent(quiet, capfd):
    with quiet().running("Checking"):
        time.sleep(0.1)
    assert capfd.readouterr() == ("", "")
