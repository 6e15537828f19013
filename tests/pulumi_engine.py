"""The real Pulumi engine for tests: fetched once, with a file backend, and downloading no plugin."""

import fcntl
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import CACHE, ROOT

VERSION = "3.125.0"
KUBELOGIN_ANSWER = {
    "apiVersion": "client.authentication.k8s.io/v1beta1",
    "kind": "ExecCredential",
    "status": {"token": "from-kubelogin"},
}


def install():
    """The folder that holds `pulumi` and its Python language host."""
    prefix = CACHE / f"pulumi-{VERSION}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "pulumi.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            if not shutil.which("micromamba"):
                pytest.skip("micromamba is needed to fetch the Pulumi CLI")
            shutil.rmtree(prefix, ignore_errors=True)
            command = ["micromamba", "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge"]
            packages = [f"pulumi-core={VERSION}", f"pulumi-sdk-python={VERSION}"]
            subprocess.run([*command, "--no-deps", *packages], check=True, timeout=600)
            (prefix / "complete").touch()
    return prefix / "bin"


def environment(home, plugins=()):
    """Variables that keep Pulumi's state under `home`. `plugins` are folders of pulumi-resource-NAME programs."""
    (home / "state").mkdir(parents=True, exist_ok=True)
    path = [*plugins, install(), Path(sys.executable).parent, os.environ["PATH"]]
    return {
        "PATH": os.pathsep.join(map(str, path)),
        "PULUMI_HOME": str(home / "pulumi"),
        "PULUMI_BACKEND_URL": (home / "state").as_uri(),
        "PULUMI_CONFIG_PASSPHRASE": "test",
        "PULUMI_SKIP_UPDATE_CHECK": "true",
        "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
        "PULUMI_IGNORE_AMBIENT_PLUGINS": "false",
    }


def stand_in(folder, name, **variables):
    """Put tests/stacks/standins' provider `name` into the plugin folder `folder`, with these environment variables."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = [f"{key}={value}" for key, value in {"PYTHONPATH": ROOT, **variables}.items()]
    server = ["env", *settings, sys.executable, "-m", "tests.stacks.standins", name]
    script(folder / f"pulumi-resource-{name}", f"exec {shlex.join(server)}")
    if name == "azure-native":
        script(folder / "kubelogin", f"echo {shlex.quote(json.dumps(KUBELOGIN_ANSWER))}")


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def pulumi(*arguments, cwd, env, check=True, timeout=600):
    result = subprocess.run(
        ["pulumi", "--non-interactive", "--color=never", *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **env},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
