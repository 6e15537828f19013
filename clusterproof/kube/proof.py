"""What the preflight learns of a namespace, which the runner then builds on."""

from dataclasses import dataclass, field

from clusterproof.engine import NotChecked, Outcome, Skip
from clusterproof.jobs.leftovers import Leftovers
from clusterproof.jobs.validation import unless_repeated
from clusterproof.kube import objects
from clusterproof.kube.cluster import Cluster
from clusterproof.kube.jupyter import Jupyter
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
    findings: list[Finding] = field(default_factory=list)
    version: str = ""
    nodes: list[Object] = field(default_factory=list)
    has_seen_pods: bool = False
    notebook: Notebook | None = None
    server: Server | None = None
    jupyter: Jupyter | None = None
    gpus_are_busy: bool = False
    without_tensorflow: list[str] = field(default_factory=list)

    @property
    def image(self) -> str:
        theirs = self.notebook.container["image"] if self.notebook else (self.stack or {}).get("image")
        return str(self.options.image or theirs or DEFAULT_IMAGE)

    @property
    def capacity(self) -> int:
        """The GPUs that the cluster has, or that the stack's pools can grow to."""
        return int((self.stack or {}).get("gpuCapacity") or sum(map(objects.allocatable_gpus, self.nodes)))

    @property
    def gpus(self) -> int:
        """GPUs for the pod that proves TensorFlow: as asked, or as the notebook has, or one if any is to be had."""
        if self.options.gpus is not None or self.gpus_are_busy:
            return self.options.gpus or 0
        if self.notebook and self.notebook.gpus:
            return self.notebook.gpus
        return int(bool(self.capacity or (self.stack is None and any(map(objects.looks_like_gpu_node, self.nodes)))))

    def spare_gpus(self) -> int | None:
        """None where the capacity is not known."""
        live = "status.phase!=Succeeded,status.phase!=Failed"
        pods = self.cluster.api.visible("pods", fieldSelector=live) or self.cluster.pods()
        held = sum(objects.gpus(pod) for pod in pods if objects.hosts(pod) and not objects.is_over(pod))
        return max(self.capacity - held, 0) if self.capacity else None

    def notebook_holds(self, gpus: int) -> bool:
        """Whether a job for that many GPUs could run inside the notebook."""
        return bool(self.notebook and self.notebook.gpus >= gpus > 0 and self.notebook.container["image"] == self.image)

    def running_notebook(self) -> Notebook:
        if not self.has_seen_pods:
            raise NotChecked("needs kube.workloads")
        if not self.notebook:
            raise Skip(f"no Jupyter pod in namespace {self.cluster.namespace}")
        if not objects.is_ready(self.notebook.pod):
            raise NotChecked("the notebook does not run")
        return self.notebook

    def failed(self, summary: str, findings: list[Finding]) -> Outcome:
        return Outcome(summary, unless_repeated(findings, self.findings))
