"""The ladder of checks. Deadlines are backstops: a pod that cannot start is explained long before."""

from clusterproof.engine import Check
from clusterproof.kube.checks import namespace, notebook, tensorflow
from clusterproof.kube.proof import Proof
from clusterproof.kube.rules.pods import LONGEST_WAIT

_START = 2 * LONGEST_WAIT + 300  # a new node, then its first pull of the image
_API, _LOOKED = ("kube.api",), ("kube.workloads",)

CHECKS: list[Check[Proof]] = [
    Check("kube.api", "Asking the API server", namespace.api_answers, 120),
    Check("kube.workloads", "Waiting for the namespace's pods", namespace.pods_run, _START, _API),
    Check("kube.workers", "Looking at TensorFlow workers", namespace.workers_can_meet, 180, _API, _LOOKED),
    Check("jupyter.server", "Looking into the notebook's pod", notebook.is_fit, 180, _API, _LOOKED),
    Check(
        "jupyter.cell", "Running a cell by port-forward", notebook.runs_a_cell_directly, 240, _API, ("jupyter.server",)
    ),
    Check("jupyter.routes", "Running a cell by each route", notebook.runs_a_cell_by_each_route, 600, ("jupyter.cell",)),
    Check("kube.pod", "Waiting for a node and the image", tensorflow.gets_a_pod, _START, _API, _LOOKED),
    Check("kube.tensorflow", "Running a convolution", tensorflow.convolution_runs, 360, ("kube.pod",)),
    Check(
        "training",
        "Training on several pods",
        tensorflow.pods_train,
        _START + tensorflow.TRAINING_SECONDS,
        ("kube.tensorflow",),
        quick=False,
    ),
]
