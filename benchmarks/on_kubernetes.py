"""The row that needs the Kubernetes lab. `python -m benchmarks.on_kubernetes` is run inside that lab."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.row import BIN, HERE, Row, output, seconds

RUNS = 3


def import_tensorflow_everywhere() -> float:
    container = {"name": "import", "image": os.environ["LAB_IMAGE"], "command": ["python3", "-c", "import tensorflow"]}
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule"}
    pod = {
        "restartPolicy": "Never",
        "containers": [container],
        "topologySpreadConstraints": [spread | {"labelSelector": {"matchLabels": {"job-name": "baseline"}}}],
    }
    spec = {"completionMode": "Indexed", "completions": 3, "parallelism": 3, "template": {"spec": pod}}
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "baseline"}, "spec": spec}, file)
        file.flush()
        wait = "kubectl wait job/baseline --for=condition=complete --timeout=600s"
        took = seconds("sh", "-c", f"kubectl create -f {file.name} && {wait}")
    output("kubectl", "delete", "job/baseline", "--cascade=foreground")
    return took


def validate() -> float:
    target = ("--kubeconfig", os.environ["KUBECONFIG"], "--image", os.environ["LAB_IMAGE"])
    return seconds(BIN / "clusterproof", "validate", *target)


def three_nodes() -> Iterator[Row]:
    lab = (sys.executable, "-m", "tests.kube.lab", "--nodes", "3", "--")
    ours, baseline = json.loads(output(*lab, sys.executable, "-m", __name__, cwd=HERE.parent))
    yield Row("kube-verdict", "s", ours.pop, baseline.pop, (0, 2.5), runs=RUNS, warm_up=False)


GROUPS = {("kube-verdict",): three_nodes}

if __name__ == "__main__":
    import_tensorflow_everywhere()  # so that both sides find the image's files cached
    print(json.dumps(list(zip(*[(validate(), import_tensorflow_everywhere()) for _ in range(RUNS)], strict=True))))
