"""Spark standalone with two workers, each with its own host name and mounts."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from unittest import SkipTest

from tests.labs import need
from tests.spark.lab import tools
from tests.spark.lab.sandbox import listens, sandbox
from tests.support import wait_until
from tests.validation.gpu import virtual
from tests.validation.gpu.captures import on_the_path

HERE = Path(__file__).parent
HOSTS = ["worker1", "worker2"]
MASTER = "spark://127.0.0.1:7077"
# Each worker has two cores, so that two applications can each have one executor on it.
DEFAULTS = """\
spark.cores.max 2
spark.executor.cores 1
spark.executor.memory 512m
spark.ui.enabled false
spark.network.timeout 600s
"""
# Two GPUs on each worker, which exist only in Spark's books. It assigns them to an application that asks.
GPUS = [{"id": {"componentName": "spark.worker", "resourceName": "gpu"}, "addresses": ["0", "1"]}]
# Runs first in each program that validation starts on an executor.
SITE_HOOK = """\
import os, socket
path = os.path.join(os.path.dirname(__file__), socket.gethostname() + ".fault")
if "CLUSTERPROOF_RANK" in os.environ and os.path.exists(path):
    exec(open(path).read())
"""


class Cluster:
    def __init__(self, box, python):
        self.sandbox, self.python, self.folder = box, python, box.folder
        self.mount, self.private, self.site = (self.folder / name for name in ("mnt", "private", "site"))
        for name in ("mnt", "private", "site", "backing", "conf", "tmp"):
            (self.folder / name).mkdir()
        (self.folder / "conf/spark-defaults.conf").write_text(DEFAULTS)
        (self.folder / "gpus.json").write_text(json.dumps(GPUS))
        (self.site / "sitecustomize.py").write_text(SITE_HOOK)
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename} {' '.join(HOSTS)}\n")
        self.home = next(python.parent.parent.glob("lib/*/site-packages/pyspark"))
        self.environment = {
            "SPARK_HOME": str(self.home),
            "SPARK_CONF_DIR": str(self.folder / "conf"),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_LOCAL_DIRS": str(self.folder / "tmp"),
            "SPARK_SCALA_VERSION": "2.13",
            "TMPDIR": str(self.folder / "tmp"),
            "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData "
            f"-Djava.io.tmpdir={self.folder / 'tmp'}",
        }

    def start(self):
        start, spark_class = self.sandbox.start, self.home / "bin/spark-class"
        assert self.sandbox.run("mount", "--bind", self.folder / "hosts", "/etc/hosts")[0] == 0
        start("fuse", self.python, HERE / "flaky_mount.py", self.folder / "backing", self.mount)
        start("master", spark_class, "org.apache.spark.deploy.master.Master", "-h", "127.0.0.1", env=self.environment)
        wait_until(self.sandbox.from_outside(self.mount / "founding").is_dir, "the FUSE mount")
        wait_until(lambda: listens(7077), "the Spark master")
        script = 'hostname "$0" && mount -t tmpfs none private && exec "$@"'
        for host in HOSTS:
            worker = [spark_class, "org.apache.spark.deploy.worker.Worker", "-c", 2, "-m", "2g", "-d", host, MASTER]
            environment = {**self.environment, "PYTHONPATH": str(self.site)}
            environment["SPARK_WORKER_OPTS"] = "-Dspark.worker.resource.gpu.amount=2 "
            environment["SPARK_WORKER_OPTS"] += f"-Dspark.worker.resourcesFile={self.folder / 'gpus.json'}"
            start(host, "unshare", "--uts", "--mount", "sh", "-c", script, host, *worker, env=environment)
        log = self.folder / "master.log"
        wait_until(lambda: log.read_text().count("Registering worker") >= len(HOSTS), "the workers")

    @cached_property
    def driver(self):
        environment = {**self.environment, "PYSPARK_PYTHON": str(self.python), "DATABRICKS_RUNTIME_VERSION": "17.3"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return self.sandbox.start("driver", self.python, HERE / "shared_driver.py", MASTER, env=environment, **pipes)

    def execute(self, script, parameters):
        """Run a Python file as Databricks does, on a context that outlives it. Returns its logs and its error."""
        path = self.folder / "task.py"
        path.write_bytes(script)
        print(json.dumps([str(path), *parameters]), file=self.driver.stdin, flush=True)
        return json.loads(self.driver.stdout.readline())

    @contextmanager
    def fault(self, code, hosts=HOSTS):
        for host in hosts:
            (self.site / f"{host}.fault").write_text(code)
        try:
            yield
        finally:
            for host in hosts:
                (self.site / f"{host}.fault").unlink()

    @contextmanager
    def gpus(self, seen, **outputs):
        """Each worker's nvidia-smi prints its output, and each task's framework sees `seen` virtual GPUs."""
        with ExitStack() as stack:
            for host, said in outputs.items():
                (self.folder / f"{host}-bin").mkdir(exist_ok=True)
                environment = on_the_path(self.folder / f"{host}-bin", *said) | {"VIRTUAL_GPUS": str(seen)}
                code = f"os.environ.update({environment}); exec(open({virtual.__file__!r}).read())"
                stack.enter_context(self.fault(code, [host]))
            yield

    def programs(self):
        """The command lines of clusterproof's programs that are running in the lab."""
        lines = []
        for path in self.sandbox.from_outside("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                lines.append(path.read_text().replace("\0", " "))
        return [line for line in lines if "programs.pyz" in line]


@contextmanager
def running(folder):
    need("java", root=True)
    if not Path("/dev/fuse").exists():
        raise SkipTest("this lab needs /dev/fuse")
    python = tools.runtime()
    with sandbox(folder) as box:
        spark = Cluster(box, python)
        spark.start()
        box.create_buckets()
        yield spark
