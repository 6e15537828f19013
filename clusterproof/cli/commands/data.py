import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from clusterproof.cli import flags

app = typer.Typer()
data = typer.Typer(no_args_is_help=True, help="Make and verify TFRecords, in a folder, a volume, s3:// or abfss://.")
app.add_typer(data, name="data")

Profile = Annotated[
    str | None,
    typer.Option("--databricks", metavar="PROFILE", help="Reach /Volumes paths through this Databricks CLI profile."),
]


@data.command()
def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A folder of IDX files, or `sample` for 5,000 digits.")],
    destination: Annotated[str, typer.Argument(metavar="DST", help="Gets a folder of shards for each split.")],
    shards: Annotated[int, typer.Option(min=1, max=200, metavar="N", help="Files for each split.")] = 8,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the shards of an earlier run.")] = False,
    databricks: Profile = None,
) -> None:
    """Turn MNIST-format IDX files, or the bundled sample, into sharded TFRecords."""
    import tempfile
    from itertools import count

    from clusterproof.data import idx
    from clusterproof.data.convert import earlier_shards, publish, write_shards
    from clusterproof.data.locations import open_location, storage_errors
    from clusterproof.report.terminal import Terminal
    from clusterproof.report.text import counted

    store = open_location(destination, databricks)
    with (
        tempfile.TemporaryDirectory(prefix="clusterproof-") as scratch,
        Terminal(stderr=True).running(f"Reading {source}") as show,
    ):

        def counting(what: str, total: int) -> Callable[[], None]:
            numbers = count(1)
            return lambda: show(f"{what} {next(numbers):,} of {total:,}")

        with storage_errors(source):
            sample = source == "sample"
            splits = [idx.sample()] if sample else idx.splits(open_location(source, databricks), Path(scratch, "idx"))
        with storage_errors(destination):
            earlier = earlier_shards(store, splits, overwrite)
        with storage_errors(scratch):
            advance = counting("Converting record", sum(split.count for split in splits))
            written = [write_shards(split, shards, Path(scratch, "shards"), advance) for split in splits]
        with storage_errors(destination):
            names = [name for files in written for name in files]
            advance = counting("Copying file", len(names))
            publish(Path(scratch, "shards"), names, store, earlier, advance)
    for split, files in zip(splits, written, strict=True):
        Terminal().say(f"{counted(split.count, 'record')} in {counted(len(files), 'file')}: {store.path(split.name)}")


@data.command()
def verify(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A TFRecord file, or a folder of them.")],
    json: flags.Json = None,
    databricks: Profile = None,
) -> None:
    """Check the checksums and the schema of every record, and name the file and offset of what is wrong."""

    from clusterproof.cli.output import Output
    from clusterproof.data.connection import profiles_file
    from clusterproof.data.locations import open_location
    from clusterproof.data.verify import DataTarget
    from clusterproof.validation.engine import prove

    output = Output(json, inputs=[path.removeprefix("file://"), profiles_file()])
    report = prove(DataTarget(open_location(path, databricks)), output.terminal)
    for finding in report.findings:
        profile = ["--databricks", databricks] if databricks else []
        finding.recheck = shlex.join(["clusterproof", "data", "verify", path, *profile])
    output.finish(report)
