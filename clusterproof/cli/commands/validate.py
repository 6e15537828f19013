from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clusterproof.cli import flags
from clusterproof.common.options import Options

if TYPE_CHECKING:
    from clusterproof.selection import Selection

app = typer.Typer()


@app.command()
@flags.with_target(or_allocation=True)
def validate(
    selection: "Selection",
    options: "Options",
    quick: flags.Quick = False,
    strict: flags.Strict = False,
    only: Annotated[list[str] | None, flags.text("ID", "Run this check and those it needs. Repeatable.")] = None,
    fix: Annotated[
        bool,
        typer.Option("--fix", help="Show the safe repairs, ask, make them, check again.", rich_help_panel=flags.MPI),
    ] = False,
    fix_as: Annotated[str | None, flags.text("USER", "The login that has root or sudo for --fix.", flags.MPI)] = None,
    yes: flags.Yes = False,
    baseline: Annotated[Path | None, flags.text("FILE", "An earlier JSON report to compare speeds with.")] = None,
    json: flags.Json = None,
    junit: flags.Junit = None,
    html: flags.Html = None,
    prometheus: Annotated[
        str | None, flags.text("PATH", "Write metrics for node_exporter's textfile collector.")
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only what is wrong.")] = False,
    patience: flags.Patience = 1.0,
    gpus: flags.Gpus = None,
    soak: Annotated[float | None, flags.text("SECONDS", "Also load all GPUs together for this long.")] = None,
    framework: Annotated[
        str | None, flags.text("tensorflow|torch", "Prove this one; by default, each that the workers have.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, metavar="N", help="How many workers train.")] = None,
    data: Annotated[str | None, flags.text("PATH", "TFRecords to train on, instead of the bundled digits.")] = None,
    image_feature: Annotated[str, flags.text("NAME", "The feature of --data that holds the image.")] = "image",
    label_feature: Annotated[str, flags.text("NAME", "The feature of --data that holds the label.")] = "label",
    checkpoint_dir: Annotated[str | None, flags.text("PATH", "Where training keeps its checkpoints.")] = None,
    script: Annotated[str | None, flags.text("PATH", "Also run this Python script of yours, on every worker.")] = None,
) -> None:
    """Prove a cluster with real work, and name what is wrong."""

    from clusterproof.api import run_validation
    from clusterproof.cli.output import Output

    options = replace(
        options,
        quick=quick,
        strict=strict,
        patience=patience,
        gpus=gpus,
        soak=soak,
        framework=framework,
        workers=workers,
        data=data,
        image_feature=image_feature,
        label_feature=label_feature,
        checkpoint_dir=checkpoint_dir,
        script=script,
    )
    output = Output(json, junit, html, [*selection.inputs(options), baseline], prometheus, quiet=quiet)
    confirm = partial(output.confirm, yes=yes) if fix else None
    terminal = output.terminal
    output.finish(
        run_validation(
            selection, options, terminal, only=only or (), baseline=baseline, confirm_fix=confirm, fix_as=fix_as
        )
    )
