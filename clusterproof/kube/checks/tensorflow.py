"""A pod with a GPU, a convolution on it, and training on several."""

import time
from pathlib import PurePosixPath

from clusterproof import training
from clusterproof.bundle import Record, of_kind, records
from clusterproof.engine import Outcome
from clusterproof.errors import BadInput, CouldNotCheck
from clusterproof.kube import objects
from clusterproof.kube.cluster import POLL_SECONDS
from clusterproof.kube.job import Job
from clusterproof.kube.objects import Object, name
from clusterproof.kube.proof import Proof
from clusterproof.kube.rules.pods import LONGEST_WAIT
from clusterproof.kube.rules.tensorflow import convolves, workers_meet
from clusterproof.report.model import Finding
from clusterproof.report.text import counted, listing
from clusterproof.rules import excerpt, unknown

WORKERS = 2
TRAINING_SECONDS = 3600
MEETING_SECONDS = 45  # cluster DNS may remember for 30 s that a name did not exist
SILENCE_SECONDS = 300  # the first step on a new kind of GPU compiles its kernels


def gets_a_pod(proof: Proof) -> Outcome:
    """A notebook that holds the GPUs is the proof, and a second pod might wait for them for ever."""
    gpus = proof.gpus
    needs_volumes(proof)  # a bad path is refused now, not after the wait for a node
    if proof.notebook:
        notebook = proof.running_notebook()
        if objects.container_gpus(notebook.container) >= gpus > 0 and notebook.container["image"] == proof.image:
            return Outcome(f"the notebook holds {counted(gpus, 'GPU')} on {listing(objects.hosts(notebook.pod))}")
    proof.probe = job = _job(proof, 1, gpus)
    proof.launch(job, "pod.convolution")
    pods, findings = job.start()
    if findings:
        return proof.failed("no pod started", findings)
    return Outcome(f"a pod with {counted(gpus, 'GPU') if gpus else 'no GPU'} started on {listing(_nodes_of(pods))}")


def convolution_runs(proof: Proof) -> Outcome:
    if job := proof.probe:
        pods, output = job.look()
        while pods and not objects.is_over(pods[0]):
            time.sleep(POLL_SECONDS)
            pods, output = job.look()
        failures = job.failures(pods)
        proof.remove(job)
        if failures or not pods:
            return proof.failed("the pod failed", failures or [_vanished()])
        pod, emitted = pods[0], records(output)
    else:
        notebook = proof.running_notebook()
        pod = notebook.pod
        emitted, output = proof.cluster.run_in(pod, notebook.container["name"], "pod.convolution", seconds=300)
    for unfit in of_kind("unfit", emitted):
        raise CouldNotCheck(f"pod {name(pod)} cannot run the convolution: {unfit['reason']}.", "Try another --image.")
    for seen in of_kind("convolution", emitted):
        summary = f"TensorFlow {seen['tensorflow']} ran a convolution on the {seen['device']}"
        metrics = {key: seen[key] for key in ("tensorflow", "device", "gpus", "relative_error")}
        return Outcome(summary, list(convolves(seen, pod, proof.gpus)), metrics)
    error = next((one["error"] for one in of_kind("exception", emitted)), "it gave no result")
    finding = unknown(f"the convolution failed: {error[:300]}", "a result", objects.hosts(pod), excerpt(output))
    return Outcome("no result", [finding])


def pods_train(proof: Proof) -> Outcome:
    workers = proof.options.workers or WORKERS
    live = "status.phase!=Succeeded,status.phase!=Failed"
    others = proof.gpus and (proof.cluster.api.visible("pods", fieldSelector=live) or proof.cluster.pods())
    gpus, note = training_gpus(proof, workers, others or [])
    job = _job(proof, workers, gpus)
    job.with_volumes = needs_volumes(proof)
    proof.launch(job, "pod.worker", job.name, str(workers), *proof.options.training_arguments())
    _, findings = job.start()
    if findings:
        return proof.failed("not all pods started", findings)
    emitted, findings = _follow(job)
    if findings:
        return proof.failed("training did not finish", findings)
    outcome = training.judge(emitted, workers, gpu=gpus > 0)
    outcome.summary += note
    return outcome


def _job(proof: Proof, pods: int, gpus: int) -> Job:
    lifetime = (3 * LONGEST_WAIT + TRAINING_SECONDS) * proof.cluster.patience
    return Job(proof.cluster, proof.image, pods, gpus, proof.notebook, lifetime=lifetime)


def training_gpus(proof: Proof, workers: int, pods: list[Object]) -> tuple[int, str]:
    """GPUs a worker. Unless --gpus insists, a cluster with too few to spare trains on the CPU, and says so."""
    if proof.options.gpus is not None or not proof.gpus:
        return proof.gpus, ""
    held = sum(objects.gpus(pod) for pod in pods if objects.hosts(pod) and not objects.is_over(pod))
    capacity = (proof.stack or {}).get("gpuCapacity") or sum(map(objects.allocatable_gpus, proof.nodes))
    spare = max(int(capacity) - held, 0)
    return (1, "") if spare >= workers else (0, f"; on the CPU, with {counted(spare, 'GPU')} to spare")


def needs_volumes(proof: Proof) -> bool:
    mounts = proof.notebook.volume_claims()[1] if proof.notebook else []
    folders = [mount["mountPath"] for mount in mounts]
    paths = {"--data": proof.options.data, "--checkpoint-dir": proof.options.checkpoint_dir}
    local = {flag: path for flag, path in paths.items() if path and "://" not in path}
    on_volume = {flag for flag, path in local.items() if any(map(PurePosixPath(path).is_relative_to, folders))}
    if "--checkpoint-dir" in local.keys() - on_volume:  # data may be in the image; checkpoints would go with the pod
        hint = (
            f"Give a path under {listing(folders)}." if folders else "Training mounts the volume claims of a notebook."
        )
        raise BadInput(f"--checkpoint-dir {local['--checkpoint-dir']} is on no volume of the pods", hint)
    return bool(on_volume)


def _follow(job: Job) -> tuple[list[Record], list[Finding]]:
    """Watch started pods until they all end, one fails, or they stop getting anywhere."""
    patience = job.cluster.patience
    began = heard = time.monotonic()
    last = ""
    while True:
        pods, output = job.look()
        emitted, now = records(output), time.monotonic()
        if failures := job.failures(pods):
            return emitted, failures
        if len(pods) < job.pods:
            return emitted, [_vanished()]
        if all(map(objects.is_over, pods)):
            return emitted, []
        latest = list({record["pod"]: record for record in of_kind("peers", emitted)}.values())
        if any(worker["errors"] for worker in latest) and now - began > MEETING_SECONDS * patience:
            return emitted, list(workers_meet(latest))
        if output != last:
            last, heard = output, now
        elif now - heard > SILENCE_SECONDS * patience:
            found = f"the workers have printed nothing for {now - heard:.0f} s"
            return emitted, [unknown(found, "steady progress", _nodes_of(pods), excerpt(output))]
        time.sleep(POLL_SECONDS)


def _vanished() -> Finding:
    return unknown("a pod was deleted while it ran, as when a spot node is taken back", "pods that run to their end")


def _nodes_of(pods: list[Object]) -> list[str]:
    return list(dict.fromkeys(host for pod in pods for host in objects.hosts(pod)))
