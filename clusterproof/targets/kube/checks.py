"""The Kubernetes checks. Their deadlines are a last resort: a pod that cannot start is diagnosed much earlier."""

from clusterproof.targets.kube.nodes import check as nodes
from clusterproof.targets.kube.nodes import frameworks, services
from clusterproof.targets.kube.notebook import check as notebook
from clusterproof.targets.kube.pods import check as pods
from clusterproof.targets.kube.pods.rules import LONGEST_WAIT
from clusterproof.targets.kube.preflight import Preflight, Workloads
from clusterproof.validation.checks.gpu.compute import SECONDS
from clusterproof.validation.engine import Check

START_SECONDS = 2 * LONGEST_WAIT + 300  # a new node, then its first pull of the image
_API, _WORKLOADS = ("kube.api",), ("kube.workloads",)


def _may_have_notebook(preflight: Preflight) -> bool:
    return bool(preflight.notebook) or not preflight.measured[Workloads].were_seen


# These inspect what already exists, and are given the Preflight.
PROBES: list[Check[Preflight]] = [
    Check("kube.api", "Asking the API server", pods.api_answers, 120),
    Check("kube.workloads", "Waiting for the namespace's pods", pods.pods_run, START_SECONDS, _API),
    Check("kube.nodes", "Looking at the nodes", nodes.nodes_are_usable, 120, _API, after=_WORKLOADS),
    Check("kube.workers", "Looking at TensorFlow workers", pods.workers_can_meet, 180, _API, after=_WORKLOADS),
    Check(
        "jupyter.server",
        "Looking into the notebook's pod",
        notebook.server_is_usable,
        180,
        _API,
        after=_WORKLOADS,
        applies=_may_have_notebook,
    ),
    Check(
        "jupyter.cell",
        "Running a cell by port-forward",
        notebook.runs_a_cell_directly,
        240,
        _API,
        after=("jupyter.server",),
        applies=_may_have_notebook,
    ),
    Check(
        "jupyter.routes",
        "Running a cell by each route",
        notebook.runs_a_cell_by_each_route,
        600,
        ("jupyter.cell",),
        applies=_may_have_notebook,
    ),
]
# These run jobs, and are given the Validation.
PODS = Check("kube.pod", "Starting a pod on every node", nodes.pods_start, START_SECONDS, _API, after=("kube.nodes",))
SERVICES = Check("kube.services", "Calling a Service from every node", services.check, 240, (PODS.id,))
FRAMEWORKS = Check("kube.tensorflow", "Computing in every pod", frameworks.check, 2 * SECONDS, (PODS.id,))
