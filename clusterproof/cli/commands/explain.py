from typing import Annotated

import typer

from clusterproof.cli import flags

app = typer.Typer()


@app.command()
def explain(
    log: Annotated[str, typer.Argument(metavar="LOG", help="A file, plain or gzip; - is standard input.")] = "-",
    json: flags.Json = None,
) -> None:
    """List the likely causes of a failure from its log.

    Exits with 1 if it names a cause, and with 3 if the log points to none.
    """
    import time

    from clusterproof.cli.output import Output, write
    from clusterproof.explain import explain_file
    from clusterproof.report.model import Report

    terminal, clock = Output(json, inputs=["/dev/stdin" if log == "-" else log]).terminal, time.monotonic()
    findings = explain_file(log)
    for finding in findings:
        terminal.finding(finding)
    report = Report(
        verdict="inconclusive" if findings[0].cause == "unknown" else "fail",
        target={"kind": "log", "source": log},
        seconds=round(time.monotonic() - clock, 2),
        findings=findings,
    )
    if json:
        write(json, report.to_json())
    raise typer.Exit(report.exit_code)
