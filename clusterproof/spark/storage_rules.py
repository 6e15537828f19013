"""Rules about what the executors saw of the checkpoint directory and the data."""

from collections import Counter
from collections.abc import Iterator

from clusterproof.bundle import Record
from clusterproof.data.access import refused
from clusterproof.report.model import Finding
from clusterproof.report.text import counted, listing
from clusterproof.rules import rule
from clusterproof.spark.rules import hosts_of

_NEEDED = ("write", "read", "list", "delete")


def failures(probes: list[Record], *operations: str) -> list[Record]:
    return [
        {"host": probe["host"], "operation": name, **probe["results"][name]}
        for probe in probes
        for name in operations
        if probe["results"].get(name, {}).get("failures")
    ]


@rule("checkpoint-rename-fails", "fuse-no-append-or-seek", "adls-403", "unknown")
def supports_checkpoints(location: str, probes: list[Record]) -> Iterator[Finding]:
    """clusterproof's checkpoints need only whole-file operations. The others are warnings for the user's own code."""
    renames, needed = failures(probes, "rename", "replace"), failures(probes, *_NEEDED)
    # A mount renames by copying and deleting, so a refused delete and a failed rename are one fault.
    no_delete = bool(renames and needed) and all(failure["operation"] == "delete" for failure in needed)
    if needed and not no_delete:
        yield from refused(location, needed)
        return
    if renames:
        first = renames[0]
        how = "a rename" if first["operation"] == "rename" else "a rename over an existing file"
        yield Finding(
            cause="checkpoint-rename-fails",
            severity="warn",
            hosts=hosts_of(renames),
            found=f"in {location}, {how} failed {first['failures']} of {first['tries']} times with {_errno(first)}"
            f"{', and deleting fails too' if no_delete else ''}. clusterproof's checkpoints never rename; "
            "TensorFlow's do, and die here, as in `graph.pbtxt.tmp...; Input/output error`",
            expected="a working rename, for tf.train.Checkpoint, SavedModel, Keras callbacks and Estimator",
            fix=("Allow the mount's identity to delete. " if no_delete else "")
            + "In your own code, save to a local folder, copy whole files, and write a manifest last: "
            "`with Checkpoints(DIR).save(step) as folder:` from clusterproof.programs.checkpoints does that "
            "(docs/checkpoints.md).",
            evidence=[first["error"]["message"]],
        )
    if edits := failures(probes, "append", "seek"):
        names = dict.fromkeys(f"{edit['operation']} fails with {_errno(edit)}" for edit in edits)
        yield Finding(
            cause="fuse-no-append-or-seek",
            severity="warn",
            hosts=hosts_of(edits),
            found=f"in {location}, {listing(list(names))}. clusterproof's checkpoints use neither",
            expected="append and seek, for .keras and .h5 files, TensorBoard and logs",
            fix="In your own code, write those to the local disk (/local_disk0), and copy each file when it is closed.",
        )


@rule("checkpoint-dir-not-shared")
def shared(location: str, views: list[Record]) -> Iterator[Finding]:
    if any(len(view["sees"]) < len(views) for view in views):
        usual, count = Counter(tuple(view["sees"]) for view in views).most_common(1)[0]
        odd = [view for view in views if tuple(view["sees"]) != usual or count * 2 <= len(views)] or views
        names = {view["rank"]: view["host"] for view in views}
        yield Finding(
            cause="checkpoint-dir-not-shared",
            hosts=hosts_of(odd),
            found=f"{location} is not the same directory on all {len(views)} executors",
            expected="every executor reads what the others wrote there, so that training can resume anywhere",
            fix="Use a volume, s3:// or abfss://, or mount one share at that path on every executor.",
            evidence=[
                f"{view['host']} sees the files of {listing([names[rank] for rank in view['sees']]) or 'nobody'}"
                for view in views[:12]
            ],
        )


@rule("path-form-or-access-mode")
def same_data(location: str, listings: list[Record]) -> Iterator[Finding]:
    fullest = max(listings, key=lambda seen: (seen["files"], seen["bytes"]))
    if odd := [seen for seen in listings if seen["digest"] != fullest["digest"]]:
        sizes = [f"{counted(s['files'], 'file')} of {s['bytes']:,} bytes on {s['host']}" for s in (odd[0], fullest)]
        yield Finding(
            cause="path-form-or-access-mode",
            hosts=hosts_of(odd),
            found=f"{location} holds {sizes[0]}, and {sizes[1]}",
            expected="the same files on every executor",
            fix="The path is local to each machine, or a mount is missing. Use a volume, s3:// or abfss://.",
        )


def _errno(failure: Record) -> str:
    return str(failure["error"]["errno"] or "a wrong result")
