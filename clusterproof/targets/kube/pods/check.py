"""The API server, and what already runs in the namespace."""

import time
from dataclasses import replace
from itertools import chain

from clusterproof.common.errors import BadInput, CouldNotCheck, suggest
from clusterproof.common.threads import in_background
from clusterproof.programs.platforms.pod.records import PEERS, Peers
from clusterproof.programs.runtime.records import FINISHED
from clusterproof.report.findings import excerpt, unknown
from clusterproof.report.model import Finding
from clusterproof.report.text import counted
from clusterproof.targets.kube import objects
from clusterproof.targets.kube.cluster import Cluster
from clusterproof.targets.kube.nodes.choice import Work
from clusterproof.targets.kube.notebook import power
from clusterproof.targets.kube.notebook.discovery import find_notebook
from clusterproof.targets.kube.notebook.rules import is_stopped
from clusterproof.targets.kube.objects import Object, PodSnapshot, name
from clusterproof.targets.kube.pods.controllers import awaits_new_pod, lacks_pods, makes_its_pods
from clusterproof.targets.kube.pods.rules import diagnose, merged
from clusterproof.targets.kube.pods.scheduling import waits_for_room
from clusterproof.targets.kube.pods.teams import workers_meet
from clusterproof.targets.kube.preflight import ApiServer, Preflight, Workloads
from clusterproof.validation.engine import NotChecked, Outcome, Skip

# A Job can leave many failed pods with the same cause.
MOST_PAST_FAILURES = 5
ROLLOUT_SECONDS = 90
CREATING_SECONDS = 5


def api_answers(preflight: Preflight) -> Outcome:
    api = preflight.cluster.api
    try:
        version = api.get("/version")["gitVersion"]
    except CouldNotCheck:
        if not preflight.is_cluster_stopped():
            raise
        return _stopped(preflight, "the cluster")
    nodes, namespace = api.visible("nodes"), preflight.cluster.namespace
    known = [name(one) for one in api.visible("namespaces") or []]
    if known and namespace not in known:
        raise BadInput(f"context {api.kubeconfig.context} has no namespace {namespace}", suggest(namespace, known))
    if preflight.stack is not None and power.is_another_notebook(preflight.cluster, preflight.stack.get("notebookUid")):
        raise power.wrong_cluster(preflight.cluster)
    if preflight.stack is not None and power.stopped_notebooks(preflight.cluster):
        return replace(_stopped(preflight, "the notebook"), measured=ApiServer(version))
    summary = f"Kubernetes {version}, namespace {namespace}"
    if nodes is None:
        return Outcome(f"{summary}; this user may not list nodes", measured=ApiServer(version))
    ready = list(filter(objects.is_ready, nodes))
    gpus = sum(map(objects.allocatable_gpus, ready))
    summary += f", {len(ready)} of {counted(len(nodes), 'node')} ready, {counted(gpus, 'GPU')}"
    metrics = {"nodes": len(nodes), "ready_nodes": len(ready), "gpus": gpus}
    return Outcome(summary, metrics=metrics, measured=ApiServer(version, nodes))


def _stopped(preflight: Preflight, what: str) -> Outcome:
    """The outcome for a stopped stack. Nothing more is checked, because that would start nodes."""
    findings = list(is_stopped(what, (preflight.stack or {}).get("stack", "NAME")))
    return Outcome(f"{what} is stopped", findings, {"stopped": True}, inconclusive=True)


def pods_run(preflight: Preflight) -> Outcome:
    cluster = preflight.cluster
    refusals = _controller_findings(cluster)
    held = [pod for pod in cluster.pods() if not objects.is_ours(pod) and objects.waits_on_purpose(pod)]
    pods, stuck = cluster.settle(lambda pod: not (objects.is_ours(pod) or objects.waits_on_purpose(pod)))
    held += [snapshot.pod for snapshot in stuck if waits_for_room(snapshot)]
    notebook = find_notebook(pods)
    own = [pod for pod in pods if not objects.owner(pod).startswith("daemonset/")]
    work = Work(own, notebook.pod if notebook else None, (preflight.stack or {}).get("gpuPools", ()))
    findings = [finding for snapshot in stuck if snapshot.pod not in held for finding in diagnose(snapshot)]
    findings += _past_failures(preflight, pods) + refusals
    if preflight.stack is not None and not notebook and not findings:
        findings.append(unknown(f"namespace {cluster.namespace} has no Jupyter pod", "the stack's notebook"))
        findings[0].fix = "pulumi up --refresh"
    live = [pod for pod in pods if not objects.has_ended(pod) and pod not in held]
    summary = f"{sum(map(objects.is_ready, live))} of {counted(len(live), 'pod')} ready" if live else "no pods yet"
    summary += f"; {len(held)} waiting their turn" if held else ""
    return preflight.outcome(summary, merged(findings), Workloads(True, work, notebook))


def _controller_findings(cluster: Cluster) -> list[Finding]:
    """Why controllers lack pods. Waits for them first, because `pulumi up` can return during a rollout."""

    def listed(kind: str) -> list[Object]:
        found = cluster.api.visible(f"{kind.lower()}s", cluster.namespace) or []
        return [one | {"kind": kind} for one in found if not (objects.is_ours(one) or objects.is_terminating(one))]

    start = time.monotonic()
    while True:
        deployments = listed("Deployment")
        short = [one for kind in ("Job", "StatefulSet", "DaemonSet") for one in listed(kind) if lacks_pods(one)]
        findings = [list(makes_its_pods(one, cluster.events(one))) for one in short]
        waited = (time.monotonic() - start) / cluster.patience
        rolling = any(map(awaits_new_pod, deployments)) and waited < ROLLOUT_SECONDS
        if not rolling and (all(findings) or waited > CREATING_SECONDS):
            return [*chain(*findings), *(finding for one in deployments for finding in makes_its_pods(one, []))]
        cluster.pause()


def _past_failures(preflight: Preflight, pods: list[Object]) -> list[Finding]:
    """Warnings about pods that failed earlier and have since ended or recovered."""
    past = [pod for pod in pods if (objects.is_ready(pod) or objects.has_ended(pod)) and objects.failed_container(pod)]
    past.sort(key=lambda pod: pod["metadata"]["creationTimestamp"], reverse=True)
    snapshots = preflight.cluster.add_details([PodSnapshot(pod) for pod in past[:MOST_PAST_FAILURES]])
    return [finding.model_copy(update={"severity": "warn"}) for snapshot in snapshots for finding in diagnose(snapshot)]


def workers_can_meet(preflight: Preflight) -> Outcome:
    workers = [
        (pod, container["name"])
        for pod in preflight.cluster.pods()
        for container in pod["spec"]["containers"]
        if any(variable["name"] == "TF_CONFIG" for variable in container.get("env", []))
        and not (objects.has_ended(pod) or objects.is_terminating(pod) or objects.is_ours(pod))
    ]
    if not workers:
        raise Skip("no pod here sets TF_CONFIG")
    if not all(objects.is_ready(pod) for pod, _ in workers):
        raise NotChecked("a worker does not run")
    seconds = str(10 * preflight.cluster.patience)
    asked = [in_background(preflight.cluster.probe, *worker, "pod.peers", seconds) for worker in workers]
    seen: list[Peers] = []
    for (pod, _), answer in zip(workers, asked, strict=True):
        emitted, output = answer.result()
        if not FINISHED.of(emitted):
            raise CouldNotCheck(f"cannot probe pod {name(pod)}: {' '.join(excerpt(output)[-1:])}.")
        seen += [{**record, "pod": name(pod)} for record in PEERS.of(emitted)]
    teams = _teams(seen)
    findings = merged(finding for team in teams for finding in workers_meet(team))
    return preflight.outcome(f"{counted(len(seen), 'worker')} in {counted(len(teams), 'team')}", findings)


def _teams(workers: list[Peers]) -> list[list[Peers]]:
    """Group the workers by job: those whose TF_CONFIG lists share an address belong together."""
    teams: list[list[Peers]] = []
    for worker in workers:
        joined = [team for team in teams if any({*one["addresses"]} & {*worker["addresses"]} for one in team)]
        teams = [team for team in teams if team not in joined] + [[*(one for team in joined for one in team), worker]]
    return teams
