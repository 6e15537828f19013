from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clusterproof.cli import flags
from clusterproof.common.errors import BadInput, CouldNotCheck
from clusterproof.common.options import Options

if TYPE_CHECKING:
    from clusterproof.jobs.client import Jobs
    from clusterproof.selection import Selection

app, jobs_app = typer.Typer(), typer.Typer(no_args_is_help=True)
app.add_typer(jobs_app, name="jobs", help="List, follow, cancel and fetch the jobs that `run` has started.")
Id = Annotated[str, typer.Argument(metavar="ID", help="The job's id, or its name.")]
STOP_SECONDS = 120  # beyond the grace period


@contextmanager
def _opened(selection: "Selection", options: Options) -> Iterator["Jobs"]:
    from clusterproof.report.terminal import Terminal

    with closing(selection.open(options)) as target:
        target.jobs.terminal = Terminal(stderr=True)
        yield target.jobs


@jobs_app.command("list")
@flags.with_target()
def list_jobs(selection: "Selection", options: Options, json: flags.Json = None) -> None:
    """List the jobs, oldest first."""
    from clusterproof.cli.output import Output
    from clusterproof.jobs.listing import as_json, as_table
    from clusterproof.report.files import write

    output = Output(json, inputs=selection.inputs(options))
    with _opened(selection, options) as jobs:
        states = jobs.list()
    output.terminal.console.print(as_table(states) if states else "There are no jobs.")
    if json:
        write(json, as_json(states))


@jobs_app.command()
@flags.with_target()
def status(
    selection: "Selection",
    options: Options,
    job: Id,
    json: flags.Json = None,
    junit: flags.Junit = None,
    html: flags.Html = None,
    patience: flags.Patience = 1.0,
    gpus: flags.Gpus = None,
) -> None:
    """Say how a job is: where its ranks are and who holds them up, or why it has failed.

    Exits with 0 if it runs or has succeeded, and with 1 if not.
    """
    from dataclasses import replace

    from clusterproof.cli.output import Output
    from clusterproof.jobs.status import report_of

    options = replace(options, quick=True, patience=patience, gpus=gpus)
    output = Output(json, junit, html, selection.inputs(options))
    with closing(selection.open(options)) as target:
        jobs, target.jobs.terminal = target.jobs, output.terminal
        state = jobs.state(jobs.resolve(job))
        report = report_of(state, target, lambda: selection.open(options), selection.command(options))
        if not state.is_active:
            jobs.release(state, is_fetched=False)
    output.finish(report)


@jobs_app.command()
@flags.with_target()
def logs(
    selection: "Selection",
    options: Options,
    job: Id,
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on until the job ends. Ctrl-C leaves it running.")
    ] = False,
) -> None:
    """Print a job's output."""
    import sys

    from clusterproof.jobs.follow import Follower

    with _opened(selection, options) as jobs:
        follower = Follower(jobs, jobs.resolve(job), sys.stdout.buffer)
        (follower.follow if follow else follower.show)()


@jobs_app.command()
@flags.with_target()
def cancel(selection: "Selection", options: Options, job: Id) -> None:
    """Stop a job, and wait while it saves."""
    import time

    with _opened(selection, options) as jobs:
        state = jobs.state(jobs.resolve(job))
        if state.is_active:
            jobs.cancel(state.id)
            deadline = time.monotonic() + state.job["grace"] + STOP_SECONDS
            with jobs.terminal.running(f"Giving it {state.job['grace']:g} s to save"):
                while (state := jobs.state(state.id)).is_active:
                    if time.monotonic() > deadline:
                        raise CouldNotCheck(
                            f"job {state.id} is cancelled, but has not ended yet.", "It may be collecting files."
                        )
                    time.sleep(0.3)
            jobs.release(state, is_fetched=False)
        print(f"Job {state.id}: {state.phase}")


@jobs_app.command()
@flags.with_target()
def fetch(
    selection: "Selection",
    options: Options,
    job: Id,
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to put them; by default, here.")] = Path(),
) -> None:
    """Copy the files that a job has written. None of yours is overwritten."""
    from clusterproof.jobs import fetch as fetching
    from clusterproof.report.terminal import Terminal

    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is no folder", "Give the folder that is to hold the job's files.")
    with _opened(selection, options) as jobs:
        job_id = jobs.resolve(job)
        with jobs.terminal.running("Fetching"):
            notes = list(fetching.fetch(jobs, job_id, jobs.results(job_id), folder).notes(folder))
    Terminal().say("\n".join(notes) or "There is nothing new to fetch.")


@jobs_app.command()
@flags.with_target()
def remove(selection: "Selection", options: Options, job: Id) -> None:
    """Delete an ended job's folder, with its files and log. A --workdir stays."""
    with _opened(selection, options) as jobs:
        state = jobs.state(jobs.resolve(job))
        if state.is_active:
            raise BadInput(f"job {state.id} is {state.phase}", "Cancel it first.")
        for other in jobs.list():
            if f"/{state.id}/" in f"{other.job['workdir']}/":
                raise BadInput(
                    f"job {other.id} has its --workdir in the folder of {state.id}", "Remove that job first."
                )
        jobs.remove(state.id)
        print(f"Job {state.id} is removed")
