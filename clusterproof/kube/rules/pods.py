"""Why a pod does not run, and how long to wait before asking."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from clusterproof.explain import suspects
from clusterproof.kube import objects
from clusterproof.kube.objects import Object, Scene, kubectl, name, owner
from clusterproof.kube.rules.scheduling import can_roll_out, has_a_node, reasons
from clusterproof.report.model import Finding, Severity
from clusterproof.rules import excerpt, rule

# An autoscaler gives a node 15 minutes to join, and a GPU image is several gigabytes.
LONGEST_WAIT = 1200.0
_ON_ITS_WAY = ("", "ContainerCreating", "PodInitializing")
_RECOGNISED = (
    *("azure-files-semantics", "azure-quota-or-sku", "driver-too-old", "gpu-lost-while-running", "pod-shm-64mb"),
    *("service-named-jupyter", "workers-never-meet"),
    *("scheme-not-implemented", "strategy-setup", "tfrecord-schema-mismatch", "tfrecord-unreadable"),
)


class Wait(NamedTuple):
    state: str
    seconds: float  # how long a healthy pod may stay in that state


def waiting_for(scene: Scene, autoscaler: bool, now: datetime) -> Wait | None:
    """None once the pod is up or has ended."""
    pod = scene.pod
    if objects.is_over(pod):
        return None
    if not objects.hosts(pod):
        return _waiting_for_a_node(scene, autoscaler)
    failed = objects.failed_container(pod)
    if failed and (since := failed["state"].get("running", {}).get("startedAt")):
        # Without a readiness probe, a container that keeps crashing is ready between its crashes.
        if now - datetime.fromisoformat(since) < timedelta(seconds=20):
            return Wait("restarted", 30)
    elif failed:
        return Wait("crashed", 0)
    if objects.is_ready(pod):
        return None
    if _waiting(pod):
        return Wait("refused", 10)
    if pod["status"].get("phase") == "Running":
        return Wait("not ready", 180)
    if scene.events and scene.events[-1].get("type") == "Warning":
        return Wait("hindered", 120)
    return Wait("starting", LONGEST_WAIT)


def _waiting_for_a_node(scene: Scene, autoscaler: bool) -> Wait:
    attempts = [event["reason"] for event in scene.events if event.get("reason", "").endswith(("ScaleUp", "Nominated"))]
    decisive = [reason for reason in attempts if reason != "NotTriggerScaleUp"]
    if decisive and decisive[-1] != "FailedScaleUp":
        return Wait("a new node", LONGEST_WAIT)
    said = " ".join(reasons(scene))
    if not said or "unbound" in said or any(map(objects.is_leaving, scene.neighbours)):
        return Wait("the scheduler", 60)
    return Wait("the autoscaler", 90) if autoscaler else Wait("nothing", 3)


def is_between_pods(deployment: Object) -> bool:
    """Whether it has yet to make a pod from its latest template."""
    spec, status = deployment["spec"], deployment["status"]
    if spec.get("paused") or not spec["replicas"] or objects.condition(deployment, "ReplicaFailure"):
        return False
    return status.get("observedGeneration", 0) < deployment["metadata"]["generation"] or "updatedReplicas" not in status


def diagnose(scene: Scene) -> list[Finding]:
    """The one finding that best explains the pod."""
    for explanation in (names_its_fault, can_roll_out, has_a_node, containers_run):
        if found := list(explanation(scene)):
            return found
    return []


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each fault, however many pods it stops."""
    faults: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        key = (finding.cause, finding.found if finding.cause == "unknown" else finding.severity)
        first = faults.setdefault(key, finding)
        first.hosts = list(dict.fromkeys(first.hosts + finding.hosts))
        if finding.found != first.found:
            first.evidence = list(dict.fromkeys([*first.evidence, f"also: {finding.found}"]))
    return list(faults.values())


@rule(*_RECOGNISED)
def names_its_fault(scene: Scene) -> Iterator[Finding]:
    """The kubelet, the autoscaler or a failed container said what only one cause makes them say."""
    failure = objects.last_failure(objects.failed_container(scene.pod))
    said = [*reasons(scene), _waiting(scene.pod).get("message", ""), failure.get("message", ""), scene.log]
    for suspect in suspects(["\n".join(said)]):
        cause = suspect.cause
        if suspect.weight == 3 and cause.id in _RECOGNISED:
            yield Finding(
                cause=cause.id,
                severity=_severity(scene.pod),
                hosts=objects.hosts(scene.pod),
                found=f"{owner(scene.pod)} failed. {cause.summary}",
                expected=cause.expected,
                fix=cause.fix,
                evidence=excerpt("\n".join(line for _, _, line in suspect.matches.values())),
            )
            return


@rule("kernel-out-of-memory", "unknown")
def containers_run(scene: Scene) -> Iterator[Finding]:
    pod = scene.pod
    container = objects.failed_container(pod)
    failure, waiting = objects.last_failure(container), _waiting(pod)
    warnings = [event.get("message", "") for event in scene.events if event.get("type") == "Warning"]
    if failure.get("reason") == "OOMKilled":
        specs = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
        resources = next(spec for spec in specs if spec["name"] == container["name"]).get("resources", {})
        limit = resources.get("limits", {}).get("memory", "what the node had")
        yield out_of_memory(pod, f"container {container['name']} of {owner(pod)}", limit, _severity(pod))
        return
    if objects.is_ready(pod) or pod["status"].get("phase") == "Succeeded":
        return
    if failure:
        reason = f"container {container['name']} ended with exit code {failure['exitCode']}"
        evidence = f"{failure.get('message', '')}\n" + "\n".join(scene.log.splitlines()[-8:])
    else:
        state = waiting or pod["status"]
        reason = state.get("reason") or (warnings[-1] if warnings else f"it is {state.get('phase')} and not ready")
        evidence = "\n".join([state.get("message", ""), *warnings[-3:]])
    yield Finding(
        cause="unknown",
        hosts=objects.hosts(pod),
        found=f"{owner(pod)} does not run: {' '.join(excerpt(reason))}",
        expected="a pod that starts and stays up",
        fix=f"Start from the kubelet's reason; `{kubectl(pod)} describe pod {name(pod)}` has more while it exists.",
        evidence=excerpt(evidence),
    )


@rule("unknown")
def makes_its_pods(controller: Object, events: list[Object]) -> Iterator[Finding]:
    """A quota or Pod Security can refuse a Deployment's or a Job's pods, which then never exist."""
    refusals = [event["message"] for event in events if event.get("reason") == "FailedCreate"]
    if refusal := objects.condition(controller, "ReplicaFailure").get("message") or "".join(refusals[-1:]):
        yield Finding(
            cause="unknown",
            found=f"{name(controller)} may not create its pods: {refusal}",
            expected="pods that the namespace admits",
            fix="Meet the rule that the message names, or use another namespace.",
        )


def out_of_memory(pod: Object, victim: str, limit: str, severity: Severity) -> Finding:
    return Finding(
        cause="kernel-out-of-memory",
        severity=severity,
        hosts=objects.hosts(pod),
        found=f"{victim} was killed for using more memory than {limit}",
        expected="a memory limit above what the work needs",
        fix=f"Raise resources.limits.memory of {owner(pod)} (in a stack: `jupyter.memory`), and shut idle kernels.",
    )


def _waiting(pod: Object) -> Object:
    states = [status["state"].get("waiting", {}) for status in objects.container_statuses(pod)]
    return next((state for state in states if state.get("reason", "") not in _ON_ITS_WAY), {})


def _severity(pod: Object) -> Severity:
    return "warn" if objects.is_ready(pod) else "fail"
