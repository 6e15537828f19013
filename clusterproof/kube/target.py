"""A Kubernetes cluster as a target, from a kubeconfig or from a stack's outputs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clusterproof.engine import Check
from clusterproof.errors import BadInput
from clusterproof.kube.api import Api
from clusterproof.kube.checks import CHECKS
from clusterproof.kube.cluster import Cluster
from clusterproof.kube.kubeconfig import Kubeconfig
from clusterproof.kube.proof import Proof
from clusterproof.options import Options


class KubernetesTarget(Proof):
    @property
    def checks(self) -> Sequence[Check[Any]]:
        return CHECKS

    def describe(self) -> dict[str, Any]:
        description = {"kind": "kubernetes", "context": self.cluster.api.kubeconfig.context}
        if self.version:
            description |= {"version": self.version, "namespace": self.cluster.namespace, "image": self.image}
        return description

    def close(self) -> None:
        self.leftovers.close()


def from_kubeconfig(path: Path, options: Options) -> KubernetesTarget:
    return _target(Kubeconfig.from_file(path, options.context), options, None)


def from_stack(outputs: dict[str, Any], options: Options) -> KubernetesTarget:
    if "namespace" not in outputs:
        raise BadInput("this stack has no notebook yet", "Finish `pulumi up` first.")
    context = options.context or outputs.get("context")
    if outputs.get("kubeconfig"):
        kubeconfig = Kubeconfig.from_text("the stack's kubeconfig", outputs["kubeconfig"], context)
    elif outputs.get("kubeconfigPath"):
        kubeconfig = Kubeconfig.from_file(Path(outputs["kubeconfigPath"]).expanduser(), context)
    else:
        kubeconfig = Kubeconfig.ambient(context)
    return _target(kubeconfig, options, outputs)


def _target(kubeconfig: Kubeconfig, options: Options, outputs: dict[str, Any] | None) -> KubernetesTarget:
    if options.namespace is not None and not re.fullmatch(r"[a-z0-9][-a-z0-9]{0,62}", options.namespace):
        raise BadInput(f"--namespace {options.namespace!r} is no namespace's name", "Use a-z, digits and hyphens.")
    namespace = options.namespace or (outputs or {}).get("namespace")
    if outputs and namespace != outputs["namespace"]:  # then the stack says nothing about what should be there
        outputs = None
    cluster = Cluster(Api(kubeconfig, options.patience), namespace, options.patience, options.python)
    return KubernetesTarget(cluster, options, outputs)
