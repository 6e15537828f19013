"""Runs Ansible's own tools, from the environment that clusterproof is installed in."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from clusterproof.engine import in_background

PACKAGE = Path(__file__).parent
Event = Mapping[str, Any]


def environment() -> dict[str, str]:
    """Ours first, so that the user's own variables win; host keys are checked whatever they say."""
    defaults = {
        "ANSIBLE_FORKS": "32",
        "ANSIBLE_SSH_EXTRA_ARGS": "-o ServerAliveInterval=15",
        "ANSIBLE_PYTHON_INTERPRETER": "auto_silent",
    }
    fixed = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "ANSIBLE_ROLES_PATH": str((PACKAGE / "roles").resolve()),
        "ANSIBLE_HOST_KEY_CHECKING": "true",
        "ANSIBLE_INVENTORY_UNPARSED_FAILED": "true",
        "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true",
        "ANSIBLE_NOCOLOR": "true",
        "LC_ALL": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8",  # Ansible refuses any other encoding
        "PYTHONWARNINGS": "ignore",
    }
    return defaults | dict(os.environ) | fixed


def run(on_event: Callable[[Event], None], seconds: float, **arguments: Any) -> tuple[str, int]:
    """Run a playbook or module through ansible-runner. Returns its status and exit code; Ctrl-C ends it first."""
    import ansible_runner

    def handle(event: Event) -> bool:
        on_event(event)
        return False  # results can hold secrets, so none is written to disk

    cancelled = threading.Event()
    # ssh must fail, not wait, where it would ask about a host key. Under the runner it has a terminal to ask on.
    unattended = {"SSH_ASKPASS": "false", "SSH_ASKPASS_REQUIRE": "force"}
    # In /tmp, because the path of a socket must be short.
    with tempfile.TemporaryDirectory(prefix="clusterproof-", dir="/tmp") as private:
        finished = in_background(
            lambda: ansible_runner.run(
                private_data_dir=private,
                project_dir=str(Path.cwd()),
                envvars=unattended | environment() | {"ANSIBLE_SSH_CONTROL_PATH_DIR": f"{private}/ssh"},
                # With no handler of ours, the runner would take over SIGINT and SIGTERM.
                cancel_callback=cancelled.is_set,
                event_handler=handle,
                settings={"pexpect_timeout": 0.2, "suppress_output_file": True},
                suppress_env_files=True,
                quiet=True,
                timeout=int(seconds),
                **arguments,
            )
        )
        try:
            result = finished.result()
        except KeyboardInterrupt:
            cancelled.set()
            finished.exception(30)
            raise
        finally:
            for master in Path(private, "ssh").glob("*"):  # each would linger for a minute
                subprocess.run(["ssh", "-S", master, "-O", "exit", "any"], capture_output=True, timeout=30)
    return result.status, result.rc
