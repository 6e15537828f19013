"""What runs in the cluster. These keys are the same for the targets `kubernetes` and `aks`."""

import ipaddress
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from .base import Section
from .values import matching, number_as_text

# The last official image that sees the GPU: from 2.18, TensorFlow wants cuDNN 9 and the images carry 8.
DEFAULT_IMAGE = "tensorflow/tensorflow:2.17.0-gpu-jupyter"
DEFAULT_NODE_PORT = 30888

_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"


def _network(value: str) -> str:
    return str(ipaddress.ip_network(value))


def _not_reserved(name: str) -> str:
    if name in ("HOME", "JUPYTER_TOKEN", "NVIDIA_VISIBLE_DEVICES", "PYTHONUSERBASE"):
        raise ValueError("is set by the stack itself")
    return name


def shm_size(gpus: int) -> str:
    """Each GPU's rank has its own data loader, which passes its batches through /dev/shm."""
    return f"{2 * max(gpus, 1)}Gi"


def gibibytes(size: str) -> float:
    return int(size[:-2]) * {"Mi": 1 / 1024, "Gi": 1, "Ti": 1024}[size[-2:]]


def cores(amount: str) -> float:
    return int(amount[:-1]) / 1000 if amount.endswith("m") else float(amount)


_Text = BeforeValidator(number_as_text)
Name = Annotated[str, matching(_LABEL, "up to 63 lower-case letters, digits and inner hyphens")]
DnsName = Annotated[
    str, matching(rf"(?![\d.]+$){_LABEL}(\.{_LABEL})*", "a lower-case DNS name, with no scheme or port")
]
Size = Annotated[str, _Text, matching(r"[1-9]\d*[MGT]i", "a size with its unit, such as 512Mi, 8Gi or 1Ti", re.UNICODE)]
Cores = Annotated[
    str, _Text, matching(r"(?=.*[1-9])(\d+m|\d+(\.\d{1,3})?)", "a number of cores, such as 2 or 500m", re.UNICODE)
]
Image = Annotated[str, matching(r"[A-Za-z0-9][-\w.:/@]*", f"an image name, such as {DEFAULT_IMAGE}", re.UNICODE)]
Variable = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name"), AfterValidator(_not_reserved)]
Package = Annotated[
    str, matching(r"[A-Za-z0-9/].*", "a requirement such as timm==1.0.9; options go into env, as PIP_...")
]


class Toleration(Section):
    key: str = Field(min_length=1, description="The taint's key.")
    value: str | None = Field(None, description="The taint's value. Left out, any value is tolerated.")
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = Field(
        None, description="The taint's effect. Left out, any effect is tolerated."
    )


class Ingress(Section):
    host: DnsName = Field(description="The name that the notebook is served under.")
    class_name: DnsName | None = Field(None, description="The IngressClass. Left out, the cluster's default.")
    tls_secret: DnsName | None = Field(None, description="A TLS Secret in the namespace. Left out, plain HTTP.")
    annotations: dict[str, str] = Field({}, description="Annotations for the ingress controller.")


class Gateway(Section):
    host: DnsName = Field(description="The name that the notebook is served under.")
    name: DnsName = Field(description="An existing Gateway. Its listener decides whether TLS is used.")
    namespace: Name | None = Field(None, description="The Gateway's namespace. Left out, the notebook's.")
    listener: DnsName | None = Field(None, description="One of the Gateway's listeners. Left out, all that fit.")


class LoadBalancer(Section):
    source_ranges: list[Annotated[str, AfterValidator(_network)]] = Field(
        min_length=1, description="The networks that may connect, such as 203.0.113.0/24."
    )
    annotations: dict[str, str] = Field({}, description="Annotations for the cloud's load balancer.")


class Jupyter(Section):
    gpus: int = Field(1, ge=0, le=16, description="GPUs for the notebook; 0 runs it on the CPU.")
    cpu: Cores = Field("500m", description="Cores reserved for the notebook. It may use more.")
    memory: Size = Field("8Gi", description="Memory reserved for the notebook, and its limit.")
    shm: Size | None = Field(
        None, description="The size of /dev/shm. Left out, 2Gi for each GPU. What is written there counts as memory."
    )
    node_port: int | None = Field(
        None, ge=1, le=65535, description=f"Serve on this port of every node; true means {DEFAULT_NODE_PORT}."
    )
    ingress: Ingress | None = Field(None, description="Serve through an Ingress.")
    gateway: Gateway | None = Field(None, description="Serve through a Gateway API route.")
    load_balancer: LoadBalancer | None = Field(None, description="Serve plain HTTP through a load balancer.")
    wait_seconds: int = Field(
        1800, ge=0, le=86400, description="How long an update waits for the notebook to start; 0 does not wait."
    )
    idle_minutes: int = Field(
        0, ge=0, description="Stop the notebook, and so give back its GPU, after this long with no work; 0 is never."
    )
    env: dict[Variable, Annotated[str, _Text]] = Field(
        {}, description="Environment variables of the notebook and of jobs. They are kept in a Secret."
    )
    packages: list[Package] = Field([], description="What pip installs onto the volume before the notebook starts.")

    @field_validator("node_port", mode="before")
    @classmethod
    def _true_is_the_default_port(cls, value: Any) -> Any:
        word = str(value).lower()
        return {"true": DEFAULT_NODE_PORT, "false": None}.get(word, value)


class Storage(Section):
    size: Size = Field("100Gi", description="The size of the volume for notebooks and checkpoints.")
    class_name: DnsName | None = Field(
        None, description="Target kubernetes: the StorageClass. Left out, the cluster's default."
    )
    access_mode: Literal["ReadWriteOnce", "ReadWriteMany"] = Field(
        "ReadWriteOnce", description="Target kubernetes: whether one node or many may mount the volume."
    )
    keep: bool = Field(True, description="Whether the data stays when the stack is destroyed.")


class Workloads(Section):
    create_namespace: bool = Field(
        True, description="Create the namespace and enforce `restricted` Pod Security in it; false uses it as it is."
    )
    namespace: Name = Field("clusterproof", description="The namespace of the notebook and of training.")
    image: Image = Field(DEFAULT_IMAGE, description="An image with TensorFlow or PyTorch, and `jupyter notebook`.")
    image_pull_secret: DnsName | None = Field(None, description="A Secret in the namespace for pulling the image.")
    jupyter: Jupyter = Field(Jupyter(), description="The notebook's resources, and how it is reached.")
    storage: Storage = Field(Storage(), description="The volume for notebooks and checkpoints.")
    tolerations: list[Toleration] = Field([], description="Taints that the notebook and training tolerate.")
    node_selector: dict[str, str] = Field({}, description="Labels of the nodes that the notebook and training use.")
    device_plugin: bool | None = Field(
        None, description="Install NVIDIA's device plugin. Left out: on aks with a GPU pool, and nowhere else."
    )

    @field_validator("namespace")
    @classmethod
    def _not_a_system_namespace(cls, name: str, info: ValidationInfo) -> str:
        if info.data.get("create_namespace") and (name == "default" or name.startswith("kube-")):
            raise ValueError("every cluster has this namespace already, so set createNamespace to false")
        return name
