"""Runs a program on several pods, as an Indexed Job. The programs arrive in a ConfigMap."""

import base64
import json
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from clusterproof.bundle import bundle
from clusterproof.jobs import JobSpec
from clusterproof.kube import objects
from clusterproof.kube.api import Refused, path
from clusterproof.kube.cluster import POLL_SECONDS, Cluster
from clusterproof.kube.notebook import Notebook
from clusterproof.kube.objects import GPU, Object, Scene
from clusterproof.kube.rules.pods import LONGEST_WAIT, diagnose, makes_its_pods, merged
from clusterproof.report.model import Finding

LABEL = "clusterproof/job"
CONTAINER = "program"
USER = 1000
TRAINING_PORT, MEETING_PORT = 2222, 2223
_INDEX = "batch.kubernetes.io/job-completion-index"
_IDENTITY = "azure.workload.identity/use"
_GPU_TOLERATIONS = [
    {"key": GPU, "operator": "Exists"},
    {"key": "sku", "value": "gpu"},
    {"key": "kubernetes.azure.com/scalesetpriority", "value": "spot"},
]


@dataclass
class Job:
    cluster: Cluster
    spec: JobSpec
    image: str
    pods: int
    gpus: int
    notebook: Notebook | None = None  # the pods copy its node selector, tolerations and identity
    with_volumes: bool = False  # whether they mount its volume claims too
    refused: bool = False  # then there is nothing to remove
    name: str = field(default_factory=lambda: f"clusterproof-{secrets.token_hex(4)}")

    def create(self) -> None:
        api, namespace = self.cluster.api, self.cluster.namespace
        try:
            job = api.create("jobs", namespace, self.manifest())
        except Refused as refusal:
            self.refused = refusal.status < 500
            raise
        # Owned by a Job that expires, these go even if this process is killed.
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": job["metadata"]["uid"]}
        metadata = {"name": self.name, "labels": {LABEL: self.name}, "ownerReferences": [owner]}
        # Created, not applied: a last-applied annotation could not hold a copy of it.
        programs = {"programs.pyz": base64.b64encode(bundle(self.spec.program, self.spec.files)).decode()}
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

    def start(self) -> list[Finding]:
        """Wait until all the pods have started, or say why one cannot."""
        while True:
            pods, stuck = self.cluster.settle(self.owns)
            # One whose program has already failed did start, and its output will say why.
            if stuck := [scene for scene in stuck if not _program_failed(scene.pod)]:
                return merged(finding for scene in stuck for finding in diagnose(scene))
            if len(pods) >= self.pods or any(map(objects.is_over, pods)):
                return []
            job = self.cluster.api.get(path("jobs", self.cluster.namespace, self.name))
            if refused := list(makes_its_pods(job, self.cluster.events(job))):
                return refused
            self.cluster.pause()

    def ended_by_kubernetes(self, pods: list[Object]) -> list[Finding]:
        """Why a pod was killed for its memory, was evicted, or could not start its program."""
        failed = [pod for pod in pods if pod["status"].get("phase") == "Failed" or objects.failed_container(pod)]
        scenes = [Scene(pod, self.cluster.events(pod)) for pod in failed if not _program_failed(pod)]
        return [finding for scene in self.cluster.completed(scenes[:1]) for finding in diagnose(scene)]

    def manifest(self) -> Object:
        model = self.notebook.pod["spec"] if self.notebook else {}
        copied = ("nodeSelector", "runtimeClassName", "imagePullSecrets", "serviceAccountName")
        apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {LABEL: self.name}}}
        claims, mounts = self.notebook.volume_claims() if self.notebook and self.with_volumes else ([], [])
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
            "containers": [self._container(mounts)],
            "volumes": [
                {"name": "clusterproof-programs", "configMap": {"name": self.name}},
                {"name": "clusterproof-shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}},
                *claims,
            ],
        }
        if self.notebook and not all(map(self._is_shared, claims)):
            spec["nodeSelector"] = {"kubernetes.io/hostname": self._hostname_label(model["nodeName"])}
        identity = {_IDENTITY: "true"} if self.notebook and _IDENTITY in objects.labels(self.notebook.pod) else {}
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
                "activeDeadlineSeconds": int((3 * LONGEST_WAIT + self.spec.longest) * self.cluster.patience),
                "ttlSecondsAfterFinished": 300,
                "template": template,
            },
        }

    def _environment(self) -> list[Object]:
        own = {"CLUSTERPROOF_HOST": "spec.nodeName", "CLUSTERPROOF_RANK": f"metadata.annotations['{_INDEX}']"}
        values = {"HOME": "/tmp", "CLUSTERPROOF_SIZE": str(self.pods)}
        if not self.gpus:
            values["NVIDIA_VISIBLE_DEVICES"] = "void"
        if self.spec.team:
            names = [f"{self.name}-{index}.{self.name}" for index in range(self.pods)]
            cluster = json.dumps({"worker": [f"{name}:{TRAINING_PORT}" for name in names]})
            values["TF_CONFIG"] = (
                f'{{"cluster": {cluster}, "task": {{"type": "worker", "index": $(CLUSTERPROOF_RANK)}}}}'
            )
            values["CLUSTERPROOF_PEERS"] = " ".join(f"{name}:{MEETING_PORT}" for name in names)
            values["no_grpc_proxy"] = self.name
        return [
            *({"name": name, "valueFrom": {"fieldRef": {"fieldPath": where}}} for name, where in own.items()),
            *({"name": name, "value": value} for name, value in values.items()),
        ]

    def _container(self, mounts: list[Object]) -> Object:
        command = [self.cluster.python, "/clusterproof/programs.pyz", self.spec.program, *self.spec.arguments]
        return {
            "name": CONTAINER,
            "image": self.image,
            "command": [word.replace("$", "$$") for word in command],  # or the kubelet would expand $(NAME)
            "env": self._environment(),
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


def _program_failed(pod: Object) -> bool:
    ended = objects.last_failure(objects.failed_container(pod))
    return ended.get("reason") == "Error" and not pod["status"].get("reason")
