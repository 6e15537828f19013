"""Starts the lab, moves the caller into its network, and removes it all again."""

import base64
import ctypes
import json
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from tests.kube.lab import cgroups, image, tools
from tests.kube.lab.tools import run
from tests.support import CACHE

NODE, ADDRESS = "lab", "10.77.0.1"
HERE = Path(__file__).parent
NAMESPACES = ["--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--fork", "--kill-child", "--mount-proc"]
JOIN_CGROUPS = 'for group in $CGROUPS; do echo $$ >"$group/cgroup.procs"; done; exec "$@"'


def until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what} after {seconds} s"
        time.sleep(0.5)
    return result


class Lab:
    def __init__(self, folder, pid):
        self.folder, self.pid = folder, pid
        self.kubeconfig = folder / "etc/kubeconfig"
        self.certificate, self.key = folder / "etc/lab.crt", folder / "etc/lab.key"

    def kubectl(self, *arguments, input=None, check=True):
        command = [tools.kubernetes() / "bin/kubectl", f"--kubeconfig={self.kubeconfig}"]
        command += [f"--cache-dir={self.folder}/kubectl", *arguments]
        done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=240)
        assert not check or done.returncode == 0, done.stderr
        return done

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", input=yaml.safe_dump_all(objects))

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--ignore-not-found", "-o", "json").stdout or "{}")

    def names(self, kinds, namespace):
        return sorted(self.kubectl("get", kinds, "-n", namespace, "-o", "name").stdout.split())

    def on_node(self, *command):
        return run("nsenter", f"--target={self.pid}", "--mount", "--pid", *command)

    def advertise_gpus(self, count):
        """GPUs for the scheduler alone."""
        amounts = {"nvidia.com/gpu": str(count)}
        patch = json.dumps({"status": {"capacity": amounts, "allocatable": amounts}})
        self.kubectl("patch", "node", NODE, "--subresource=status", "-p", patch)

    def add_disk(self, name):
        """A volume that the default StorageClass can bind. Returns its folder."""
        disk = self.folder / "disks" / name
        disk.mkdir(parents=True)
        here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE]}]}
        spec = {
            "storageClassName": "local",
            "capacity": {"storage": "1Ti"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": f"/var/lib/disks/{name}"},  # fsGroup applies to `local`, and not to hostPath
            "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
        }
        self.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})
        return disk

    def is_ready(self):
        query = "jsonpath={.status.conditions[-1].status}{.spec.taints}"
        node = self.kubectl("get", "node", NODE, "-o", query, check=False)
        return node.stdout == "True" and self.get("storageclass", "local")


@contextmanager
def running():
    """A lab that is ready. Meanwhile the calling thread, and all that it starts, can reach the lab and nothing else."""
    store, runtime = image.store(), tools.runtime()
    path = f"{tools.kubernetes()}/bin:{runtime}/usr/bin:{runtime}/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kube-lab-", dir=CACHE)))
        _furnish(folder, store, runtime)
        groups = cgroups.create(folder.name)
        stack.callback(until, lambda: cgroups.remove(groups), "the lab's cgroups to empty")
        # If the tests are killed, the kernel ends `unshare`, and with it PID 1 and all the rest.
        command = ["setpriv", "--pdeathsig", "KILL", "unshare", *NAMESPACES, "catatonit", "sh", HERE / "boot.sh"]
        node = subprocess.Popen(
            ["sh", "-ec", JOIN_CGROUPS, "lab", *command],
            cwd=folder,
            env={"PATH": path, "HOME": "/var/lib", "CGROUPS": " ".join(map(str, groups))},
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context((folder / "log/boot.log").open("w")),
            stderr=subprocess.STDOUT,
        )
        stack.callback(node.wait)
        stack.callback(node.send_signal, signal.SIGKILL)
        try:
            until(lambda: node.poll() is not None or (folder / "log/etcd.log").exists(), "the lab's network")
            assert node.poll() is None, "the lab ended while it started"
            lab = Lab(folder, int(run("pgrep", "-P", node.pid)))
            stack.enter_context(_network_of(lab.pid))
            until(lab.is_ready, "the lab's node")
        except AssertionError as error:
            error.add_note(run("tail", "-n", "8", *sorted(folder.glob("log/*.log"))))
            raise
        yield lab


def _furnish(folder, store, runtime):
    (folder / "log").mkdir()
    (folder / "cni-plugins").symlink_to(runtime / "usr/lib/cni")
    # Layers never change, so links serve; containerd's databases do change.
    run("cp", "-al", store, folder / "containerd")
    for database in store.glob("*/*.db"):
        run("cp", "--remove-destination", database, folder / "containerd" / database.relative_to(store))
    etc = shutil.copytree(HERE / "etc", folder / "etc")
    subject = ["-subj", "/CN=lab", "-addext", f"subjectAltName=IP:{ADDRESS},IP:10.96.0.1,DNS:gpu.k8s"]
    files = ["-keyout", "lab.key", "-out", "lab.crt"]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files, cwd=etc)
    token = secrets.token_hex(16)
    (etc / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    authority = base64.b64encode((etc / "lab.crt").read_bytes()).decode()
    cluster = {"server": f"https://{ADDRESS}:6443", "certificate-authority-data": authority}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
        "current-context": "lab",
    }
    (etc / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))


@contextmanager
def _network_of(pid):
    def enter(namespace):
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(os.strerror(ctypes.get_errno()))

    with Path("/proc/thread-self/ns/net").open() as ours, Path(f"/proc/{pid}/ns/net").open() as theirs:
        enter(theirs)
        try:
            yield
        finally:
            enter(ours)
