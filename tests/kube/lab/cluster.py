"""Starts the lab, moves the caller into its network, and removes it all again."""

import base64
import json
import secrets
import shlex
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from tests.kube.lab import cgroups, image, tools
from tests.labs import need, network_of, run
from tests.support import CACHE, wait_until

NODE, ADDRESS = "node1", "10.77.0.1"
HERE = Path(__file__).parent
NAMESPACES = ["--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--fork", "--kill-child", "--mount-proc"]
JOIN_CGROUPS = 'for group in $CGROUPS; do echo $$ >"$group/cgroup.procs"; done; exec "$@"'
ON_NODE = """#!/bin/sh
pid=$(cat {folder}/"$1"/pid 2>/dev/null) && [ $# -gt 1 ] || {{ echo "usage: on-node {names} COMMAND..." >&2; exit 2; }}
shift
exec nsenter --net={proc}/"$pid"/ns/net --uts={proc}/"$pid"/ns/uts "$@"
"""


class Lab:
    def __init__(self, folder, pid, nodes):
        self.folder, self.pid, self.nodes = folder, pid, nodes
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
        """Run `command` among the first node's mounts."""
        inside = ["nsenter", f"--target={(self.folder / NODE / 'pid').read_text().strip()}", "--mount"]
        return run("nsenter", f"--target={self.pid}", "--mount", "--pid", *inside, *command)

    def in_network_of(self, node, *command):
        pid = (self.folder / node / "pid").read_text().strip()
        return run("nsenter", f"--net=/proc/{self.pid}/root/proc/{pid}/ns/net", *command)

    def commands(self):
        """A folder with kubectl and on-node."""
        folder = self.folder / "bin"
        folder.mkdir()
        (folder / "kubectl").symlink_to(tools.kubernetes() / "bin/kubectl")
        places = {"folder": shlex.quote(str(self.folder)), "proc": f"/proc/{self.pid}/root/proc"}
        (folder / "on-node").write_text(ON_NODE.format(names="|".join(self.nodes), **places))
        (folder / "on-node").chmod(0o755)
        return folder

    def advertise_gpus(self, count, node=NODE):
        """GPUs for the scheduler alone."""
        amounts = {"nvidia.com/gpu": str(count)}
        patch = json.dumps({"status": {"capacity": amounts, "allocatable": amounts}})
        self.kubectl("patch", "node", node, "--subresource=status", "-p", patch)

    def image_root(self, node):
        (root,) = (one.parents[2] for one in (self.folder / node).glob("containerd/*/snapshots/*/fs/usr/bin/python"))
        return root

    @contextmanager
    def added_to_image(self, node, files):
        """Meanwhile new containers on that node have these files, as the NVIDIA runtime would add its own."""
        root = self.image_root(node)
        for path, text in files.items():
            (root / path).write_text(text)
            (root / path).chmod(0o755)
        try:
            yield
        finally:
            for path in files:
                (root / path).unlink()

    @contextmanager
    def api_server_away(self):
        """Meanwhile nothing outside the nodes can connect to the API server."""
        rule = (
            "table ip away { chain out { type filter hook output priority 0; tcp dport 6443 tcp flags syn reject; }; }"
        )
        run("nft", rule)
        try:
            yield
        finally:
            run("nft", "delete table ip away")

    def add_disk(self, name):
        """A volume that the default StorageClass can bind. Returns its folder."""
        disk = self.folder / NODE / "disks" / name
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
        query = "jsonpath={range .items[*]}{.status.conditions[-1].status}{.spec.taints}{end}"
        nodes = self.kubectl("get", "nodes", "-o", query, check=False)
        accounts = self.kubectl("get", "serviceaccount", "default", check=False)
        return (
            nodes.stdout == "True" * len(self.nodes) and not accounts.returncode and self.get("storageclass", "local")
        )


@contextmanager
def running(size=1):
    """A lab that is ready. Meanwhile the calling thread, and all that it starts, can reach the lab and nothing else."""
    need("apt-get", "ip", "micromamba", "mmdebstrap", "nft", "openssl", "pgrep", root=True)
    with ThreadPoolExecutor() as pool:
        programs, store = pool.map(lambda fetch: fetch(), [tools.kubernetes, image.store])
    runtime, nodes = tools.runtime(), [f"node{number}" for number in range(1, size + 1)]
    path = f"{programs}/bin:{runtime}/usr/bin:{runtime}/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kube-lab-", dir=CACHE)))
        _furnish(folder)
        groups = cgroups.create(folder.name)
        stack.callback(wait_until, lambda: cgroups.remove(groups), "the lab's cgroups to empty")
        for node in nodes:
            _furnish_node(folder / node, store, runtime)
            cgroups.create(f"{folder.name}/{node}")
        # If the tests are killed, the kernel ends `unshare`, and with it PID 1 and all the rest.
        command = ["setpriv", "--pdeathsig", "KILL", "unshare", *NAMESPACES, "catatonit", "sh", HERE / "boot.sh"]
        holder = subprocess.Popen(
            ["sh", "-ec", JOIN_CGROUPS, "lab", *command, str(size)],
            cwd=folder,
            env={"PATH": path, "HOME": "/var/lib", "CGROUPS": " ".join(map(str, groups))},
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context((folder / "log/boot.log").open("w")),
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that after Ctrl-C it is still there for others to tidy up in
        )
        stack.callback(holder.wait)
        stack.callback(holder.send_signal, signal.SIGKILL)
        try:
            wait_until(lambda: holder.poll() is not None or (folder / "log/etcd.log").exists(), "the lab's network")
            assert holder.poll() is None, "the lab ended while it started"
            lab = Lab(folder, int(run("pgrep", "-P", holder.pid)), nodes)
            stack.enter_context(network_of(lab.pid))
            wait_until(lab.is_ready, "the lab's nodes")
        except AssertionError as error:
            error.add_note(run("tail", "-n", "8", *folder.glob("log/*.log"), *folder.glob("node*/log/*.log")))
            raise
        yield lab


def _furnish_node(folder, store, runtime):
    (folder / "log").mkdir(parents=True)
    (folder / "cni-plugins").symlink_to(runtime / "usr/lib/cni")
    shutil.copytree(folder.parent / "etc", folder / "etc")
    # Layers never change, so links serve; containerd's databases do change.
    run("cp", "-al", store, folder / "containerd")
    for database in store.glob("*/*.db"):
        run("cp", "--remove-destination", database, folder / "containerd" / database.relative_to(store))


def _furnish(folder):
    (folder / "log").mkdir()
    etc = shutil.copytree(HERE / "etc", folder / "etc")
    shutil.copy(HERE / "node.sh", etc)
    shutil.copytree(tools.gateway_api(), etc / "gateway-api")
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
