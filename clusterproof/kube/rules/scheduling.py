"""Why a pod has no node."""

import re
from collections.abc import Iterator

from clusterproof.kube import objects
from clusterproof.kube.objects import GPU, Object, Scene, kubectl, name, owner
from clusterproof.report.model import Finding
from clusterproof.report.text import counted, listing
from clusterproof.rules import rule

# Kubernetes and autoscalers set these on nodes that are down, leaving or not meant for work. None is to be tolerated.
_SYSTEM_TAINTS = ("node.kubernetes.io/", "node-role.kubernetes.io/", "CriticalAddonsOnly", "ToBeDeleted")
_AFTERTHOUGHTS = re.compile(r" (no new claims to deallocate|preemption:).*")


def reasons(scene: Scene) -> list[str]:
    """What the scheduler and the autoscaler last said."""
    scheduler = _AFTERTHOUGHTS.sub("", objects.condition(scene.pod, "PodScheduled").get("message", ""))
    return list(filter(None, [scheduler, *scene.said("FailedScaleUp")[-1:], *scene.said("NotTriggerScaleUp")[-1:]]))


@rule("gpu-not-advertised", "taint-not-tolerated", "unknown")
def has_a_node(scene: Scene) -> Iterator[Finding]:
    pod = scene.pod
    if objects.hosts(pod):
        return
    wanted = objects.gpus(pod)
    nodes = [node for node in scene.nodes or [] if objects.matches(pod["spec"].get("nodeSelector", {}), node)]
    nodes = [node for node in nodes if _is_for_work(node, pod["spec"])]
    fitting = [node for node in nodes if objects.allocatable_gpus(node) or not wanted]
    gpu_nodes = list(filter(objects.looks_like_gpu_node, nodes))
    # Where pools scale, nodes without a GPU are no fault: the autoscaler's reason for adding none is.
    scaling = scene.said("FailedScaleUp", "NotTriggerScaleUp", "TriggeredScaleUp")
    if fitting and all(objects.untolerated(node, pod["spec"]) for node in fitting):
        yield _repelled(scene, fitting, owner(pod), pod["spec"])
    elif nodes and not fitting and (gpu_nodes or not scaling):
        yield _no_gpu(scene, gpu_nodes or nodes)
    else:
        yield _no_room(scene, fitting)


@rule("rollout-deadlock")
def can_roll_out(scene: Scene) -> Iterator[Finding]:
    pod = scene.pod
    old = [
        other
        for other in scene.neighbours
        if owner(other) == owner(pod)
        and objects.labels(other).get("pod-template-hash") != objects.labels(pod).get("pod-template-hash")
        and objects.hosts(other)
        and not (objects.is_over(other) or objects.is_leaving(other))
    ]
    disk = [message for message in scene.said("FailedAttachVolume") if "Multi-Attach" in message]
    gpu = f"Insufficient {GPU}" in " ".join(reasons(scene)) and any(map(objects.gpus, old))
    if old and (disk or gpu):
        patch = '{"spec":{"strategy":{"type":"Recreate","rollingUpdate":null}}}'
        yield Finding(
            cause="rollout-deadlock",
            hosts=objects.hosts(old[0]),
            found=f"the new pod of {owner(pod)} waits for the {'GPU' if gpu else 'disk'} that its old pod "
            f"{name(old[0])} holds, and the old pod waits for the new one",
            expected="an update that stops the old pod first",
            fix=f"{kubectl(pod)} patch {owner(pod)} -p '{patch}'",
            evidence=reasons(scene) or disk[-1:],
        )


def _is_for_work(node: Object, spec: Object) -> bool:
    return not any(taint["key"].startswith(_SYSTEM_TAINTS) for taint in objects.untolerated(node, spec))


def _repelled(scene: Scene, nodes: list[Object], who: str, spec: Object, effect: str = "") -> Finding:
    taints = {objects.taint_text(taint): taint for node in nodes for taint in objects.untolerated(node, spec)}
    tolerations = [f"{{key: {one['key']}, operator: Exists, effect: {one['effect']}}}" for one in taints.values()]
    return Finding(
        cause="taint-not-tolerated",
        hosts=list(map(name, nodes)),
        found=f"{who} does not tolerate {listing(list(taints))}{effect}",
        expected="a toleration for each taint of the node, on the workload and on the device plugin",
        fix=f"Add to the pod's tolerations in {who}: {', '.join(tolerations)}",
        evidence=reasons(scene),
    )


def _no_gpu(scene: Scene, nodes: list[Object]) -> Finding:
    specs = {name(plugin): plugin["spec"]["template"]["spec"] for plugin in scene.plugins or []}
    closed = [node for node in nodes if specs and all(objects.untolerated(node, spec) for spec in specs.values())]
    if closed:
        plugin, spec = next(iter(specs.items()))
        return _repelled(scene, closed, f"daemonset/{plugin}", spec, ", so no GPU is advertised there")
    if not scene.plugins:
        state = "no NVIDIA device plugin is installed" if scene.plugins == [] else "the device plugin is out of sight"
        fix = "On nodes with a GPU, install NVIDIA's device plugin (in a stack: `devicePlugin: true`). "
        fix += "With no GPU to be had, ask for none (in a stack: `jupyter.gpus: 0`)."
    else:
        first = scene.plugins[0]
        ready = first.get("status", {}).get("numberReady", 0)
        state = f"the device plugin {name(first)} has {counted(ready, 'ready pod')}"
        fix = f"Read `{kubectl(first)} logs daemonset/{name(first)}`. `could not load NVML` means that the node has no "
        fix += "driver, or the plugin runs without the NVIDIA runtime. With no pod, mend its node selector."
    return Finding(
        cause="gpu-not-advertised",
        hosts=list(map(name, nodes)),
        found=f"{owner(scene.pod)} asks for {counted(objects.gpus(scene.pod), 'GPU')}, but no node advertises "
        f"{GPU}, and {state}",
        expected=f"{GPU} among the allocatable resources of each GPU node",
        fix=fix,
        evidence=reasons(scene),
    )


def _no_room(scene: Scene, nodes: list[Object]) -> Finding:
    pod, said = scene.pod, reasons(scene)
    holders = [other for other in scene.neighbours if objects.gpus(other) and objects.hosts(other)]
    holders = [other for other in holders if not objects.is_over(other)]
    if holders and f"Insufficient {GPU}" in " ".join(said):
        said.append(f"GPUs in this namespace are held by {listing(list(map(name, holders)))}")
    return Finding(
        cause="unknown",
        hosts=list(map(name, nodes)),
        found=f"{owner(pod)} has no node: {said[0] if said else 'no scheduler has looked at it'}",
        expected="a node with room for the pod",
        fix="Free or add what the scheduler says is lacking, or ask for less.",
        evidence=said[1:],
    )
