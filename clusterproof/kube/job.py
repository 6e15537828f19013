"""Runs a program on several pods, as an Indexed Job. The programs and the digits arrive in a ConfigMap."""

import base64
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from clusterproof.bundle import bundle
from clusterproof.kube import objects
from clusterproof.kube.api import Refused, path
from clusterproof.kube.cluster import POLL_SECONDS, Cluster
from clusterproof.kube.notebook import Notebook
from clusterproof.kube.objects import GPU, Object, Scene
from clusterproof.kube.rules.pods import diagnose, makes_its_pods, merged
from clusterproof.report.model import Finding

LABEL = "clusterproof/job"
CONTAINER = "program"
USER = 1000
_IDENTITY = "azure.workload.identity/use"
_GPU_TOLERATIONS = [
    {"key": GPU, "operator": "Exists"},
    {"key": "sku", "value": "gpu"},
    {"key": "kubernetes.azure.com/scalesetpriority", "value": "spot"},
]


@dataclass
class Job:
    cluster: Cluster
    image: str
    pods: int
    gpus: int
    like: Notebook | None = None  # the pods run where it may, and as who it is
    with_volumes: bool = False  # whether they mount its volume claims too
    lifetime: float = 3600
    refused: bool = False  # then there is nothing to remove
    name: str = field(default_factory=lambda: f"clusterproof-{secrets.token_hex(4)}")

    def create(self, *program: str) -> None:
        api, namespace = self.cluster.api, self.cluster.namespace
        try:
            job = api.create("jobs", namespace, self.manifest(*program))
        except Refused as refusal:
            self.refused = refusal.status < 500
            raise
        # Owned by a Job that expires, these go even if this process is killed.
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": job["metadata"]["uid"]}
        metadata = {"name": self.name, "labels": {LABEL: self.name}, "ownerReferences": [owner]}
        # Created, not applied: a last-applied annotation could not hold a copy of it.
        programs = {"programs.pyz": base64.b64encode(bundle(with_data=True)).decode()}
        api.create("configmaps", namespace, {"metadata": metadata, "binaryData": programs})
        service = {"clusterIP": "None", "selector": {LABEL: self.name}, "publishNotReadyAddresses": True}
        api.create("services", namespace, {"metadata": metadata, "spec": service})

    def remove(self) -> None:
        """Returns once the pods have gone, so that their GPUs are free."""
        api, namespace = self.cluster.api, self.cluster.namespace
        deadline = time.monotonic() + 30
        if self.refused or not api.delete("jobs", namespace, self.name, propagationPolicy="Foreground"):
            return
        api.delete("services", namespace, self.name)
        api.delete("configmaps", namespace, self.name)
        while api.items("jobs", namespace, labelSelector=f"{LABEL}={self.name}") and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 4)

    def owns(self, pod: Object) -> bool:
        return objects.labels(pod).get(LABEL) == self.name

    def start(self) -> tuple[list[Object], list[Finding]]:
        """Wait until all the pods have started, or say why one cannot."""
        while True:
            pods, stuck = self.cluster.settle(self.owns)
            if stuck:
                return pods, merged(finding for scene in stuck for finding in diagnose(scene))
            if len(pods) >= self.pods or any(map(objects.is_over, pods)):
                return pods, []
            job = self.cluster.api.get(path("jobs", self.cluster.namespace, self.name))
            if refused := list(makes_its_pods(job, self.cluster.events(job))):
                return pods, refused
            time.sleep(POLL_SECONDS / 2)

    def look(self) -> tuple[list[Object], str]:
        """The pods, and then all that they have printed."""
        pods = list(filter(self.owns, self.cluster.pods()))
        return pods, "\n".join(self.cluster.api.log(pod, CONTAINER, 2000) for pod in pods)

    def failures(self, pods: list[Object]) -> list[Finding]:
        """Why the first pod failed. Its peers follow it down, with errors that explain nothing."""

        def ended(pod: Object) -> tuple[bool, str]:
            failure = objects.last_failure(objects.failed_container(pod))
            return failure.get("exitCode") == 1, failure.get("finishedAt") or ""

        failed = sorted((pod for pod in pods if pod["status"].get("phase") == "Failed"), key=ended)
        scenes = self.cluster.completed([Scene(pod, self.cluster.events(pod)) for pod in failed[:1]])
        return [finding for scene in scenes for finding in diagnose(scene)]

    def manifest(self, *program: str) -> Object:
        model = self.like.pod["spec"] if self.like else {}
        copied = ("nodeSelector", "runtimeClassName", "imagePullSecrets", "serviceAccountName")
        apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {LABEL: self.name}}}
        claims, mounts = self.like.volume_claims() if self.like and self.with_volumes else ([], [])
        user = model.get("securityContext", {}).get("runAsUser") or USER
        spec: dict[str, Any] = {key: model[key] for key in copied if key in model} | {
            "restartPolicy": "Never",
            "subdomain": self.name,
            "enableServiceLinks": False,
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 1,
            "tolerations": model.get("tolerations", []) + (_GPU_TOLERATIONS if self.gpus else []),
            "affinity": {
                "nodeAffinity": model.get("affinity", {}).get("nodeAffinity"),
                "podAntiAffinity": {
                    "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]
                },
            },
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": user,
                "runAsGroup": model.get("securityContext", {}).get("runAsGroup", user),
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [self._container(program, mounts)],
            "volumes": [
                {"name": "clusterproof-programs", "configMap": {"name": self.name}},
                {"name": "clusterproof-shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}},
                *claims,
            ],
        }
        if self.like and not all(map(self._is_shared, claims)):
            spec["nodeSelector"] = {"kubernetes.io/hostname": self._hostname_label(model["nodeName"])}
        identity = {_IDENTITY: "true"} if self.like and _IDENTITY in objects.labels(self.like.pod) else {}
        template = {
            "metadata": {
                "labels": {LABEL: self.name, "sidecar.istio.io/inject": "false", **identity},
                "annotations": {
                    "linkerd.io/inject": "disabled",
                    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
                },
            },
            "spec": spec,
        }
        return {
            "metadata": {"name": self.name, "labels": {LABEL: self.name}},
            "spec": {
                "completionMode": "Indexed",
                "completions": self.pods,
                "parallelism": self.pods,
                "backoffLimitPerIndex": 0,  # unlike backoffLimit, it leaves the other pods and their logs
                "activeDeadlineSeconds": int(self.lifetime),
                "ttlSecondsAfterFinished": 300,
                "template": template,
            },
        }

    def _container(self, program: tuple[str, ...], mounts: list[Object]) -> Object:
        environment = {"HOME": "/tmp"} | ({} if self.gpus else {"NVIDIA_VISIBLE_DEVICES": "void"})
        return {
            "name": CONTAINER,
            "image": self.image,
            # The kubelet expands $(NAME) in a command, unless the dollar is doubled.
            "command": [
                word.replace("$", "$$") for word in (self.cluster.python, "/clusterproof/programs.pyz", *program)
            ],
            "env": [
                {"name": "CLUSTERPROOF_HOST", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
                *({"name": key, "value": value} for key, value in environment.items()),
            ],
            "resources": {
                "requests": {"cpu": "250m", "memory": "1Gi"},
                "limits": {GPU: str(self.gpus)} if self.gpus else {},
            },
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [
                {"name": "clusterproof-programs", "mountPath": "/clusterproof"},
                {"name": "clusterproof-shm", "mountPath": "/dev/shm"},
                *mounts,
            ],
        }

    def _is_shared(self, volume: Object) -> bool:
        where = path("persistentvolumeclaims", self.cluster.namespace, volume["persistentVolumeClaim"]["claimName"])
        return any(mode.endswith("Many") for mode in self.cluster.api.get(where)["spec"]["accessModes"])

    def _hostname_label(self, node: str) -> str:
        found = self.cluster.api.visible("nodes", fieldSelector=f"metadata.name={node}")
        return objects.labels(found[0]).get("kubernetes.io/hostname", node) if found else node
