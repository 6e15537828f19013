from contextlib import nullcontext
from typing import Annotated

import typer

from clusterproof.cli import flags

app = typer.Typer()


@app.command()
def explain(
    log: Annotated[str, typer.Argument(metavar="LOG", help="A file or an archive; - is standard input.")] = "-",
    json: flags.Json = None,
) -> None:
    """Give a log's first real error and its likely causes, or judge a saved `nvidia-smi -q -x`.

    Exits with 1 if it names a cause, with 3 if the log points to none, and with 0 for a capture of healthy GPUs.
    """
    from clusterproof.api import explain_log
    from clusterproof.cli.output import Output

    output = Output(json, inputs=["/dev/stdin" if log == "-" else log])
    with output.terminal.running("Reading the log") if log != "-" else nullcontext():
        report = explain_log(log)
    for warning in report.warnings:
        output.terminal.say(f"warning: {warning}", "yellow")
    for result in report.checks:
        output.terminal.finished(result)
    for finding in report.findings:
        output.terminal.finding(finding)
    output.write(report)
    raise typer.Exit(report.exit_code)
