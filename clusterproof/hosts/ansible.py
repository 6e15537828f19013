"""Runs Ansible's own tools, from the environment that clusterproof is installed in."""

import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from clusterproof.common.layout import ROOT
from clusterproof.common.threads import ends_within, in_background

Event = Mapping[str, Any]

_SAVE_PID_AND_RUN = 'echo $$ > "$0/pid" && exec ansible-playbook "$@"'
# Watchdog: stops ansible-playbook when this process exits, even by SIGKILL. It waits for its standard input to close.
# It sends SIGTERM, which Ansible passes on to its workers; ansible-runner's own SIGKILL misses them. It then closes the
# ssh connections, which would linger for a minute, and removes the folder, which holds a copy of the environment.
_WATCHDOG = """
read -r _
pid=$(cat "$0/pid") && kill "$pid" && for _ in $(seq 100); do kill -0 "$pid" || break; sleep 0.1; done
for master in "$0"/ssh/*; do ssh -S "$master" -O exit any; done
rm -rf "$0"
"""


def environment() -> dict[str, str]:
    """The environment for Ansible. The user's variables override `defaults`, but not `fixed`."""
    defaults = {
        "ANSIBLE_FORKS": "32",
        "ANSIBLE_SSH_EXTRA_ARGS": "-o ServerAliveInterval=15",
        "ANSIBLE_PYTHON_INTERPRETER": "auto_silent",
    }
    fixed = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "ANSIBLE_ROLES_PATH": str(ROOT / "roles"),
        "ANSIBLE_HOST_KEY_CHECKING": "true",
        "ANSIBLE_INVENTORY_UNPARSED_FAILED": "true",
        "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true",
        "ANSIBLE_MODULE_STRICT_UTF8_RESPONSE": "false",  # or a diff would fail on a file with a Latin-1 comment
        "ANSIBLE_NOCOLOR": "true",
        "LC_ALL": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8",  # Ansible refuses any other encoding
        "PYTHONWARNINGS": "ignore",
    }
    return defaults | dict(os.environ) | fixed


def extra_vars(variables: Iterable[str]) -> list[str]:
    return [f"--extra-vars={variable}" for variable in variables]


def run(on_event: Callable[[Event], None], seconds: float, *arguments: str | Path) -> tuple[str, int]:
    """Run ansible-playbook through ansible-runner. Returns its status and exit code; it never outlives this process."""
    import ansible_runner

    def handle(event: Event) -> bool:
        on_event(event)
        return False  # results can hold secrets, so none is written to disk

    # ssh must fail, not wait, where it would ask about a host key. Under the runner it has a terminal to ask on.
    unattended = {"SSH_ASKPASS": "false", "SSH_ASKPASS_REQUIRE": "force"}
    private = tempfile.mkdtemp(prefix="clusterproof-", dir="/tmp")  # the path of a socket must be short
    silent = subprocess.DEVNULL
    watchdog = ["sh", "-c", _WATCHDOG, private]
    with subprocess.Popen(watchdog, stdin=subprocess.PIPE, stdout=silent, stderr=silent, start_new_session=True) as job:
        running = in_background(
            lambda: ansible_runner.run(
                binary="sh",
                cmdline=shlex.join(["-c", _SAVE_PID_AND_RUN, private, *map(str, arguments)]),
                private_data_dir=private,
                project_dir=str(Path.cwd()),
                envvars=unattended | environment() | {"ANSIBLE_SSH_CONTROL_PATH_DIR": f"{private}/ssh"},
                # With no callback of ours, the runner would take over SIGINT and SIGTERM.
                cancel_callback=lambda: False,
                event_handler=handle,
                settings={"pexpect_timeout": 0.2, "suppress_output_file": True},
                suppress_env_files=True,
                quiet=True,
                timeout=int(seconds),
            )
        )
        try:
            ends_within(running, math.inf)  # the runner has the deadline
            result = running.result()
            Path(private, "pid").unlink(missing_ok=True)  # the process id may be reused from now on
        finally:
            job.communicate(timeout=60)
            # After Ctrl-C the runner still writes its status, and makes the folder again for that.
            ends_within(running, 10)
            shutil.rmtree(private, ignore_errors=True)
    return result.status, result.rc
