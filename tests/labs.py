"""What the Kubernetes and Spark labs share: their downloads, their networks, and the way in for a maintainer."""

import ctypes
import fcntl
import hashlib
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import SkipTest  # pytest takes it as a skip, and CI uses this module before pytest is installed

from tests.support import CACHE

NO_LAB, NOT_FOUND = 125, 127  # as env and docker use them, so that neither is taken for COMMAND's own


def need(*programs, root=False):
    if root and os.geteuid():
        raise SkipTest("this lab needs root")
    if missing := [program for program in programs if not shutil.which(program)]:
        raise SkipTest(f"this lab needs {', '.join(missing)}")


def run(*command, **options):
    need(str(command[0]))
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=4800, **options
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-4000:]}"
    return done.stdout


def cached(name, pins, build):
    """The folder that `build` makes. An interrupted build is begun again, and one under way is waited for."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(pins).encode()).hexdigest()[:12]}"
    done = Path(f"{folder}.done")
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done.exists() and folder.exists()):
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            done.touch()
    return folder


def from_conda(name, *packages, flags=()):
    command = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge", *flags, *packages]
    return cached(name, list(packages), lambda folder: run(*command, "-p", folder))


def from_debian(name, *packages):
    """The packages, unpacked and not installed."""

    def build(folder):
        folder.mkdir()
        run("apt-get", "download", *packages, cwd=folder)
        for package in folder.glob("*.deb"):
            run("dpkg", "-x", package, folder)
            package.unlink()

    return cached(name, list(packages), build)


@contextmanager
def network_of(pid):
    """Meanwhile the calling thread, and all that it starts, is in the network of that process."""

    def join(namespace):
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(os.strerror(ctypes.get_errno()))

    with Path("/proc/thread-self/ns/net").open() as ours, Path(f"/proc/{pid}/ns/net").open() as theirs:
        join(theirs)
        try:
            yield
        finally:
            join(ours)


def enter(lab, command):
    """Run `command` with the variables that the context manager `lab` yields, and exit with its code."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with lab as variables:
            sys.exit(_run_to_its_end(command, os.environ | variables))
    except SkipTest as reason:
        print(f"error: {reason}", file=sys.stderr)
        sys.exit(NO_LAB)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _run_to_its_end(command, environment):
    if not shutil.which(command[0], path=environment["PATH"]):
        print(f"error: {command[0]} is not a program on PATH", file=sys.stderr)
        return NOT_FOUND
    with subprocess.Popen(["setpriv", "--pdeathsig", "TERM", *command], env=environment) as process:
        try:
            process.wait()
        except KeyboardInterrupt:
            try:  # a terminal's Ctrl-C has reached it too, and it may be tidying up
                process.wait(3)
            except subprocess.TimeoutExpired:
                process.terminate()
                process.wait()
            raise
    return process.returncode if process.returncode >= 0 else 128 - process.returncode
