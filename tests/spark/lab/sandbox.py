"""The lab's namespaces, and the object stores in them."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import SkipTest

from tests.data.stores import ABFSS, S3, credentials
from tests.labs import need, network_of
from tests.spark.lab import tools
from tests.support import wait_until

S3_PORT, BLOB_PORT = 8333, 10000


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Sandbox:
    """All that it starts lives in one PID and mount namespace, and ends with that namespace's first process."""

    def __init__(self, folder, init):
        self.folder, self.init, self.processes = folder, init, []
        self.environment = credentials(f"http://127.0.0.1:{S3_PORT}", f"http://127.0.0.1:{BLOB_PORT}")

    def start(self, name, *command, env=None, **streams):
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                ["nsenter", f"--target={self.init}", "--mount", "--pid", f"--wdns={self.folder}", *map(str, command)],
                env={**os.environ, **self.environment, **(env or {})},
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **streams},
            )
        self.processes.append(process)
        return process

    def run(self, *command, env=None):
        process = self.start("run", *command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        output = process.communicate(timeout=600)[0]
        return process.returncode, output

    def from_outside(self, path):
        """A path through which this process sees the lab's mounts."""
        return Path(f"/proc/{self.init}/root{path}")

    def start_stores(self, weed, azurite):
        # SeaweedFS keeps sockets in /tmp, so it gets a /tmp of its own.
        options = "-dir=/tmp -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -admin.ui=false -webdav=false"
        script = f'cd "$0" && mount -t tmpfs none /tmp && exec ./weed mini {options} -s3.port={S3_PORT}'
        self.start("s3", "unshare", "--mount", "sh", "-c", script, weed.parent)
        options = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
        self.start("azurite", azurite, f"--blobPort={BLOB_PORT}", *options)

    def create_buckets(self):
        wait_until(lambda: listens(S3_PORT) and listens(BLOB_PORT), "the stores")
        script = (
            "import fsspec\n"
            f"for url in {S3!r}, {ABFSS!r}:\n"
            "    fs, root = fsspec.core.url_to_fs(url)\n"
            "    fs.exists(root) or fs.mkdir(root)\n"
            "    fs.pipe_file(root + '/_ready', b'1')\n"
        )
        wait_until(lambda: self.run(sys.executable, "-c", script)[0] == 0, "the buckets")


@contextmanager
def sandbox(folder):
    """Moves this thread, and so all that it starts, into a network with no route out, until the block ends."""
    need("ip", "unshare", root=True)
    weed, azurite = tools.seaweedfs(), tools.azurite()
    # The shell reaps orphans, and ends when this process does, however that happens.
    first = "ip link set lo up && echo && cat; true"
    command = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc", "sh", "-c", first]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as holder:
        if not holder.stdout.readline():
            raise SkipTest("this lab needs namespaces")
        lab = Sandbox(folder, int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text()))
        try:
            with network_of(lab.init):
                lab.start_stores(weed, azurite)
                yield lab
        finally:
            holder.stdin.close()
            for process in lab.processes:
                process.wait(60)
