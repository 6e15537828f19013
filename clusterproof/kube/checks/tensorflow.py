"""A pod with a GPU, and a convolution on it."""

from clusterproof.engine import NotChecked, Outcome
from clusterproof.errors import BadInput, CouldNotCheck
from clusterproof.jobs import JobResult, JobSpec
from clusterproof.jobs.validation import Validation
from clusterproof.kube import objects
from clusterproof.kube.rules.tensorflow import convolves
from clusterproof.kube.runner import KubeRunner
from clusterproof.programs.records import CONVOLUTION, UNFIT
from clusterproof.report.text import counted, listing


def gets_a_pod(validation: Validation[KubeRunner]) -> Outcome:
    """Start a pod, unless the notebook already holds the GPUs, for which a second pod might wait for ever."""
    proof = validation.runner.proof
    refuse_passing_checkpoints(validation)  # now, not after the wait for a node
    if proof.notebook:
        notebook = proof.running_notebook()
        if proof.notebook_holds(proof.gpus):
            return Outcome(f"the notebook holds {counted(proof.gpus, 'GPU')} on {listing(objects.hosts(notebook.pod))}")
    if proof.options.gpus is None and proof.gpus and proof.capacity and proof.spare_gpus() == 0:
        proof.gpus_are_busy = True
        validation.leave_out("busy GPUs", "other pods hold them all", validation.gpu_hosts())
    result = _on_one_pod(validation, JobSpec("hello", what="a pod"))
    return Outcome(f"a pod with {counted(proof.gpus, 'GPU') if proof.gpus else 'no GPU'} started on {result.hosts[0]}")


def convolution_runs(validation: Validation[KubeRunner]) -> Outcome:
    proof = validation.runner.proof
    result = _on_one_pod(validation, JobSpec("pod.convolution", what="the convolution", starting=300))
    for unfit in UNFIT.of(result.records):
        if not unfit["has_tensorflow"]:
            proof.without_tensorflow = result.hosts
            if not validation.training_was_asked_for:
                raise NotChecked(f"the image {proof.image} has no TensorFlow", result.hosts)
        raise CouldNotCheck(f"the pod cannot run the convolution: {unfit['reason']}.", "Try another --image.")
    (seen,) = CONVOLUTION.of(result.records)
    validation.gpu_computed = seen["device"] == "GPU"
    summary = f"TensorFlow {seen['tensorflow']} ran a convolution on the {seen['device']}"
    metrics = {key: value for key, value in seen.items() if key in ("tensorflow", "device", "gpus", "relative_error")}
    pod = proof.notebook.pod if proof.notebook and proof.notebook_holds(proof.gpus) else None
    return Outcome(summary, list(convolves(seen, pod, proof.gpus)), metrics)


def refuse_passing_checkpoints(validation: Validation[KubeRunner]) -> None:
    """Data may be in the image, but checkpoints that are on no volume would go with the pod."""
    path, runner = validation.options.checkpoint_dir, validation.runner
    if path and "://" not in path and not runner.is_on_a_volume(path):
        folders = runner.volume_folders()
        hint = f"Give a path under {listing(folders)}." if folders else "Training mounts a notebook's volume claims."
        raise BadInput(f"--checkpoint-dir {path} is on no volume of the pods", hint)


def _on_one_pod(validation: Validation[KubeRunner], job: JobSpec) -> JobResult:
    runner, gpus = validation.runner, validation.runner.proof.gpus
    if runner.proof.notebook_holds(gpus):
        return validation.accept(job, runner.in_notebook(job, gpus, validation.cancel))
    return validation.accept(job, runner.in_pods(job, 1, gpus, validation.cancel))
