"""The pass criteria of the training program, the same on every target."""

import math
from collections import Counter
from collections.abc import Collection, Iterator

from clusterproof.bundle import Record, of_kind
from clusterproof.engine import Outcome
from clusterproof.report.model import Finding
from clusterproof.report.text import counted, listing
from clusterproof.rules import rule, unknown

MINIMUM_ACCURACY = 0.90
# Summing in another order moves a float32 loss by about 1e-6; a shard left out moves it by about 1e-2.
LOSS_TOLERANCE = 1e-3

_METRICS = (
    *("accuracy", "sample_accuracy", "steps", "first_step", "batch", "steps_per_second"),
    *("dataset_examples", "checkpoints", "tensorflow"),
)


def judge(emitted: list[Record], size: int, gpu: bool | Collection[str] = False) -> Outcome:
    """Judge a run of `size` workers. `gpu` says that all must have used a GPU, or names the hosts that must."""
    workers = sorted(of_kind("training", emitted), key=lambda worker: worker["rank"])
    findings = [*trained_together(workers, size), *used_the_gpu(workers, gpu)]
    if not workers:
        return Outcome("no worker finished", findings)
    chief, hosts = workers[0], _hosts(workers)
    summary = (
        f"{counted(len(workers), 'worker')} on {counted(len(hosts), 'host')} ({chief['device']}), "
        f"{chief['accuracy']:.1%} held-out accuracy, {chief['steps_per_second']:.0f} steps/s"
    )
    if "sample_accuracy" in chief:
        summary += f", {chief['sample_accuracy']:.1%} on the bundled digits"
    if chief.get("first_step"):
        summary += f", resumed at step {chief['first_step']}"
    metrics = {key: chief[key] for key in _METRICS if key in chief}
    if "step_spread" in chief:
        metrics["spread"] = round(chief["step_spread"], 3)
    metrics |= {
        "workers": len(workers),
        "hosts": hosts,
        "devices": sorted({worker["device"] for worker in workers}),
        "losses": [round(loss, 4) for loss in chief["losses"]],
    }
    return Outcome(summary, findings, metrics)


@rule("unknown", "workers-never-meet")
def trained_together(workers: list[Record], size: int, finished: bool = True) -> Iterator[Finding]:
    """The criteria rest on each other, so only the first that fails is reported. Accuracy is due once `finished`."""
    if strays := [worker for worker in workers if worker["size"] != size]:
        yield Finding(
            cause="workers-never-meet",
            hosts=_hosts(strays),
            found=f"{counted(len(strays), 'worker')} trained in a team of {strays[0]['size']}",
            expected=f"one team of {size}",
            fix="Give every worker the same list of peers and an index of its own.",
        )
        return
    ranks = sorted(worker["rank"] for worker in workers)
    if ranks != list(range(size)):
        yield unknown(f"results came from ranks {ranks}", f"one result from each of {counted(size, 'worker')}")
        return
    chief = workers[0]
    shards = [index for worker in workers for index in worker["first_shard"]]
    examples = sum(worker["examples"] for worker in workers)
    digests = Counter(worker["weights_sha256"] for worker in workers)
    if idle := [worker for worker in workers if not worker["examples"]]:
        yield unknown(f"{counted(len(idle), 'worker')} trained on nothing", "a shard for each worker", _hosts(idle))
    elif not len(shards) == len(set(shards)) == chief["batch"] or examples != chief["batch"] * chief["steps"]:
        found = f"the workers took {examples} examples, {len(set(shards))} different ones in the first step"
        yield unknown(found, f"disjoint shards of {chief['steps']} batches of {chief['batch']}", _hosts(workers))
    elif len(digests) > 1:
        usual, count = digests.most_common(1)[0]
        odd = [worker for worker in workers if worker["weights_sha256"] != usual or count * 2 <= size]
        yield unknown(
            f"the workers ended with {len(digests)} different sets of weights",
            "the same weights everywhere, as when every step sums all gradients",
            _hosts(odd),
            [f"rank {worker['rank']} on {worker['host']}: {worker['weights_sha256'][:12]}" for worker in odd[:12]],
        )
    elif drift := _first_drift(chief):
        yield unknown(drift, "the losses of one process with the same global batch", _hosts(workers))
    elif finished:
        yield from _learned(chief, _hosts(workers))


@rule("unknown")
def resumed(before: list[Record], after: list[Record]) -> Iterator[Finding]:
    """Every worker of the second run must start from the step and the weights at which the first one stopped."""
    step, weights = before[0]["first_step"] + before[0]["steps"], before[0]["weights_sha256"]
    if odd := [worker for worker in after if (worker["first_step"], worker["start_sha256"]) != (step, weights)]:
        found = f"the second run began at step {odd[0]['first_step']} with weights {odd[0]['start_sha256'][:12]}"
        yield unknown(found, f"step {step} and weights {weights[:12]}, from the first run's checkpoint", _hosts(odd))


@rule("tensorflow-sees-no-gpu")
def used_the_gpu(workers: list[Record], gpu: bool | Collection[str]) -> Iterator[Finding]:
    asked = [worker for worker in workers if (gpu if isinstance(gpu, bool) else worker["host"] in gpu)]
    if hosts := _hosts([worker for worker in asked if worker["device"] != "GPU"]):
        yield Finding(
            cause="tensorflow-sees-no-gpu",
            hosts=hosts,
            found=f"TensorFlow trained on the CPU on {listing(hosts)}",
            expected="training on the GPU that was asked for",
            fix="If nvidia-smi fails there, install the NVIDIA driver. If it works, TensorFlow lacks its CUDA "
            "libraries: install tensorflow[and-cuda] at the same version.",
        )


def _learned(chief: Record, hosts: list[str]) -> Iterator[Finding]:
    """The bar is set for the bundled digits. A team that was given other data trains on both, and must learn both."""
    on_digits = chief["sample_accuracy" if "sample_accuracy" in chief else "accuracy"]
    if not on_digits >= MINIMUM_ACCURACY:
        yield unknown(f"held-out accuracy is {on_digits:.1%}", f"at least {MINIMUM_ACCURACY:.0%}", hosts)
    elif "guessing" in chief and not chief["accuracy"] >= (bar := min((1 + chief["guessing"]) / 2, MINIMUM_ACCURACY)):
        yield unknown(
            f"held-out accuracy is {chief['accuracy']:.1%} on your data and {on_digits:.1%} on the bundled digits, "
            "so the cluster can learn; check that the labels belong to the images",
            f"at least {bar:.0%}, halfway from guessing to perfect",
        )


def _first_drift(chief: Record) -> str:
    if not chief["reference_losses"]:
        return "no one-process run was made to compare the losses with"
    for step, (ours, alone) in enumerate(zip(chief["losses"], chief["reference_losses"], strict=False), 1):
        if not math.isclose(ours, alone, rel_tol=LOSS_TOLERANCE):
            return f"the loss at step {step} is {ours:.5f}, and {alone:.5f} in one process"
    return ""


def _hosts(workers: list[Record]) -> list[str]:
    return list(dict.fromkeys(worker["host"] for worker in workers))
