"""What the checks of one validation share."""

from dataclasses import dataclass, field

from clusterproof.engine import Outcome, Skip
from clusterproof.kube import objects
from clusterproof.kube.cluster import Cluster
from clusterproof.kube.job import Job
from clusterproof.kube.jupyter import Jupyter
from clusterproof.kube.leftovers import Leftovers
from clusterproof.kube.notebook import Notebook, Server
from clusterproof.kube.objects import Object
from clusterproof.options import Options
from clusterproof.report.model import Finding
from clusterproof.stacks.config.workloads import DEFAULT_IMAGE


@dataclass
class Proof:
    cluster: Cluster
    options: Options
    stack: Object | None = None  # the outputs of the stack, where there is one
    leftovers: Leftovers = field(default_factory=Leftovers)
    # Filled in as the checks run.
    version: str = ""
    nodes: list[Object] = field(default_factory=list)
    has_seen_pods: bool = False
    notebook: Notebook | None = None
    server: Server | None = None
    jupyter: Jupyter | None = None
    probe: Job | None = None
    named: set[str] = field(default_factory=set)

    @property
    def image(self) -> str:
        theirs = self.notebook.container["image"] if self.notebook else (self.stack or {}).get("image")
        return str(self.options.image or theirs or DEFAULT_IMAGE)

    @property
    def gpus(self) -> int:
        """GPUs for the pod that proves TensorFlow: as asked, or as the notebook has, or one if any is to be had."""
        if self.options.gpus is not None:
            return self.options.gpus
        if self.notebook and (held := objects.container_gpus(self.notebook.container)):
            return held
        if self.stack is not None:
            return int(bool(self.stack.get("gpuCapacity")))
        return int(any(objects.allocatable_gpus(node) or objects.looks_like_gpu_node(node) for node in self.nodes))

    def running_notebook(self) -> Notebook:
        if not self.has_seen_pods:
            raise Skip("needs kube.workloads")
        if not self.notebook:
            raise Skip(f"no Jupyter pod in namespace {self.cluster.namespace}")
        if not objects.is_ready(self.notebook.pod):
            raise Skip("the notebook does not run")
        return self.notebook

    def launch(self, job: Job, *program: str) -> None:
        self.leftovers.make(f"job/{job.name}", lambda: job.create(*program), job.remove)

    def remove(self, job: Job) -> None:
        self.leftovers.remove(f"job/{job.name}")

    def failed(self, summary: str, findings: list[Finding]) -> Outcome:
        """One fault gives one finding, so a check that fails only as an earlier one did is skipped."""
        causes = {finding.cause for finding in findings if finding.severity == "fail"} - {"unknown"}
        if findings and all(finding.cause in self.named for finding in findings):
            raise Skip(f"stopped by {findings[0].cause} too")
        self.named |= causes
        return Outcome(summary, findings)
