from clusterproof.spark.rules import cluster_runs, enough_slots, fit_for_barriers, peers_connect, programs_finished
from clusterproof.spark.storage_rules import same_data, shared, supports_checkpoints
from tests.rules.case import Case

BOTH = ["a", "b"]
RENAME, EDIT = "checkpoint-rename-fails", "fuse-no-append-or-seek"
EIO = {"type": "OSError", "errno": "EIO", "message": "Input/output error"}
DENIED = {**EIO, "service": "azure", "status": 403, "code": "AuthorizationPermissionMismatch"}


def census(executors, slots, dynamic=False):
    return {"executors": executors, "slots": slots, "dynamic_allocation": dynamic}


def mount(name, expect=(), says="", **errors):
    """Host a is healthy, and these operations fail on b."""
    names = ("write", "read", "list", "rename", "replace", "append", "seek", "link", "lock", "delete")
    probes = [
        {"host": host, "results": {n: {"tries": 1, "failures": int(n in own), "error": own.get(n)} for n in names}}
        for host, own in (("a", {}), ("b", errors))
    ]
    return Case(name, supports_checkpoints, "/d", probes, expect=[(*one, ["b"]) for one in expect], says=says)


def views(*seen):
    return [{"host": "abc"[rank], "rank": rank, "sees": sees} for rank, sees in enumerate(seen)]


def listings(*files):
    return [{"host": "abc"[rank], "files": n, "bytes": n, "digest": str(n)} for rank, n in enumerate(files)]


def ended(name, ending, *tasks, stage="training", expect=None, says=""):
    """Each task is its exit code, or None if it had to be stopped, and its output."""
    emitted = []
    for task, (code, output) in enumerate(tasks):
        own = {"host": "abc"[task], "task": task, "command": 0}
        result = {"code": -9 if code is None else code, "stopped": code is None, "ending": ending, "output": output}
        emitted += [{"kind": "progress", **own, "stage": stage}, {"kind": "exit", **own, **result}]
    expected = [(expect[0], "fail", expect[1])] if expect else []
    return Case(name, programs_finished, emitted, "training", expect=expected, says=says)


def blocked(pairs, hosts):
    failures = [{"host": host, "peer": peer, "address": "10.0.0.9", "error": "timed out"} for host, peer in pairs]
    return Case(" ".join(pairs), peers_connect, failures, expect=[("workers-never-meet", "fail", hosts)])


TOO_LATE = "RuntimeError: Collective ops must be configured at program startup"
SCALING = {"autoscale": {"min_workers": 1, "max_workers": 4}}
SHARED_MODE = {"data_security_mode": "USER_ISOLATION"}

CASES = [
    Case("dedicated", fit_for_barriers, {"data_security_mode": "SINGLE_USER", "num_workers": 2}),
    Case("shared", fit_for_barriers, SHARED_MODE, expect=[("path-form-or-access-mode", "fail", [])]),
    Case("autoscaling", fit_for_barriers, SCALING, expect=[("not-enough-slots", "warn", [])], says="from 1 to 4"),
    Case("running", cluster_runs, {"cluster_id": "c", "state": "RUNNING"}),
    Case("late", cluster_runs, {"cluster_id": "c", "state": "PENDING"}, expect=[("unknown", "fail", [])]),
    Case("a slot each", enough_slots, census(2, 2), 2),
    Case("too few", enough_slots, census(2, 2), 3, expect=[("not-enough-slots", "fail", [])], says="2 slots for 3"),
    Case("dynamic", enough_slots, census(2, 2, True), 2, expect=[("not-enough-slots", "fail", [])], says="dynamic"),
    Case("doubled up", enough_slots, census(1, 4), 2, expect=[("not-enough-slots", "warn", [])], says="share"),
    mount("a plain disk"),
    mount("no links or locks", link=EIO, lock=EIO),
    mount("no rename", [(RENAME, "warn")], "In your own code", rename=EIO, replace=EIO),
    mount("no overwrite", [(RENAME, "warn")], "over an existing file", replace=EIO),
    mount("delete denied", [(RENAME, "warn")], "identity to delete", rename=EIO, delete=EIO),
    mount("sequential", [(EDIT, "warn")], "/local_disk0", append=EIO, seek=EIO),
    mount("dead", [("unknown", "fail")], "cannot read /d", read=EIO, rename=EIO, append=EIO),
    mount("a reader's role", [("adls-403", "fail")], "refused to write", write=DENIED),
    Case("shared", shared, "/d", views([0, 1], [0, 1])),
    Case("each its own", shared, "/d", views([0], [1]), expect=[("checkpoint-dir-not-shared", "fail", BOTH)]),
    Case("one apart", shared, "/d", views([0, 2], [1], [0, 2]), expect=[("checkpoint-dir-not-shared", "fail", ["b"])]),
    Case("the same files", same_data, "/d", listings(8, 8)),
    Case("unmounted", same_data, "/d", listings(0, 8, 8), expect=[("path-form-or-access-mode", "fail", ["a"])]),
    Case("all connect", peers_connect, []),
    blocked(["ab", "cb"], ["b"]),
    blocked(["ab", "ba"], BOTH),
    blocked(["ab", "bc", "ca"], ["a", "b", "c"]),
    ended("all well", "done", (0, ""), (0, "")),
    ended("an op came first", "failed", (None, ""), (1, TOO_LATE), expect=("strategy-setup", ["b"])),
    ended("one is killed", "failed", (1, "UnavailableError"), (-9, ""), expect=("unknown", ["b"]), says="status -9"),
    ended("waiting", "late", (None, ""), (None, ""), stage="joining", expect=("workers-never-meet", BOTH)),
    ended("one hangs", "late", (None, ""), (0, ""), expect=("unknown", ["a"]), says="still running"),
]
