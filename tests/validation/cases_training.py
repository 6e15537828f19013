from clusterproof.validation.checks.training import (
    learned_the_data,
    loaders_have_room,
    resumed,
    trained_together,
    used_the_gpu,
)
from tests.case import Case, one

ALL = ["a", "b", "c"]


def team(**changes):
    """Three healthy workers; a change is a list with one value for each."""
    healthy = {
        "size": 3,
        "first_step": 0,
        "start_sha256": "5eed",
        "device": "CPU",
        "gpu": "",
        "framework": "tensorflow",
        "version": "2.22.0",
        "steps": 2,
        "batch": 6,
        "examples": 4,
        "weights_sha256": "f00d",
        "accuracy": 0.95,
        "losses": [2.3, 2.1],
        "reference_losses": [2.3, 2.100001],
    }
    return [
        {**healthy, "host": host, "rank": rank, "first_shard": [rank, rank + 3]}
        | {key: values[rank] for key, values in changes.items()}
        for rank, host in enumerate(ALL)
    ]


def broken(name, hosts, says, **changes):
    return Case(name, trained_together, team(**changes), 3, expect=[("unknown", "fail", hosts)], says=says)


UNLEARNED = {"accuracy": 0.54, "sample_accuracy": 0.9, "guessing": 0.1, "classes": 10}


def loaders(name, cause=None, says="", **second):
    sound = {"host": "a", "needed": 110 << 20, "free": 1 << 30, "total": 1 << 30, "error": ""}
    return Case(
        name,
        loaders_have_room,
        [sound, sound | {"host": "b"} | second],
        expect=one(cause, "b") * bool(cause),
        says=says,
    )


CASES = [
    loaders("room"),
    loaders("Docker's default", "shm-too-small", "--shm-size", free=64 << 20, total=64 << 20),
    loaders("full", "shm-too-small", "dead jobs", free=0),
    loaders("closed", "shm-not-writable", error="PermissionError: [Errno 13] Permission denied"),
    loaders("anything else", "unknown", error="RuntimeError: DataLoader timed out after 60 seconds"),
    Case(
        "PyTorch on the CPU",
        used_the_gpu,
        team(framework=["torch"] * 3),
        True,
        expect=one("torch-sees-no-gpu", "a", "b", "c"),
    ),
    Case("healthy", trained_together, team(), 3),
    Case("each alone", trained_together, team(size=[1] * 3), 3, expect=[("workers-never-meet", "fail", ALL)]),
    Case("nobody reports", trained_together, [], 3, expect=[("unknown", "fail", [])]),
    broken("a rank twice", [], "[0, 1, 1]", rank=[0, 1, 1]),
    broken("an idle worker", ["b"], "trained on nothing", examples=[6, 0, 6]),
    broken("one shard for all", ALL, "2 different", first_shard=[[0, 3]] * 3),
    broken("a batch left out", ALL, "11 examples", examples=[4, 4, 3]),
    broken("one worker drifts", ["c"], "2 different sets", weights_sha256=["f00d", "f00d", "beef"]),
    broken("all drift", ALL, "3 different sets", weights_sha256=["1", "2", "3"]),
    broken("the same wrong sum everywhere", ALL, "step 2", losses=[[2.3, 2.2]] * 3),
    broken("a loss that is no number", ALL, "nan", losses=[[2.3, float("nan")]] * 3),
    broken("nothing to compare with", ALL, "no one-process run", reference_losses=[[]] * 3),
    broken("learns too little", ALL, "89.9%", accuracy=[0.899] * 3),
    Case("not yet due to have learned", trained_together, team(accuracy=[0.5] * 3), 3, False),
    Case("harder data", trained_together, team(accuracy=[0.8] * 3, sample_accuracy=[0.9] * 3, guessing=[0.1] * 3), 3),
    broken("easy data hides nothing", ALL, "89.9%", sample_accuracy=[0.899] * 3, guessing=[0.1] * 3),
    Case("learned", learned_the_data, UNLEARNED | {"accuracy": 0.56}, True),
    Case("not learned", learned_the_data, UNLEARNED, True, expect=[("data-not-learned", "fail", [])], says="55%"),
    Case("other images", learned_the_data, UNLEARNED, False, expect=[("data-not-learned", "warn", [])]),
    Case(
        "many classes", learned_the_data, UNLEARNED | {"classes": 26}, True, expect=[("data-not-learned", "warn", [])]
    ),
    Case("resumes", resumed, team(), team(first_step=[2] * 3, start_sha256=["f00d"] * 3)),
    Case("starts afresh", resumed, team(), team(), expect=[("unknown", "fail", ALL)], says="began at step 0"),
    Case(
        "one resumes with other weights",
        resumed,
        team(),
        team(first_step=[2] * 3, start_sha256=["f00d", "5eed", "f00d"]),
        expect=[("unknown", "fail", ["b"])],
    ),
    Case("no GPU asked for", used_the_gpu, team(), False),
    Case(
        "one falls back",
        used_the_gpu,
        team(device=["GPU", "CPU", "GPU"]),
        True,
        expect=[("tensorflow-sees-no-gpu", "fail", ["b"])],
    ),
]
