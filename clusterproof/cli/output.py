"""Where a command's results go: the terminal, files, or standard output alone."""

import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import typer

from clusterproof.errors import BadInput
from clusterproof.report.junit import to_junit
from clusterproof.report.model import Report
from clusterproof.report.terminal import Terminal
from clusterproof.textfile import write_text


@dataclass
class Output:
    json: str | None = None
    junit: str | None = None
    html: str | None = None

    def __post_init__(self) -> None:
        paths = [path for path in (self.json, self.junit, self.html) if path is not None]
        if len(set(paths)) < len(paths):
            raise BadInput("two of --json, --junit and --html name the same place", "Give each a path of its own.")
        for path in paths:  # found now, not after a long run
            if Path(path).is_dir():
                raise BadInput(f"{path or '.'} is a folder", "Give the path of a file to write.")

    @cached_property
    def terminal(self) -> Terminal:
        return Terminal(stderr="-" in (self.json, self.junit, self.html))

    def confirm(self, question: str, yes: bool) -> bool:
        if not yes and not sys.stdin.isatty():
            raise BadInput(f"there is no terminal to ask: {question}", "Pass --yes to go ahead without asking.")
        return yes or typer.confirm(question, err=True)

    def finish(self, report: Report) -> NoReturn:
        """Show and write the report, and exit with its code."""
        self.terminal.report(report)
        if self.json:
            write(self.json, report.to_json())
        if self.junit:
            write(self.junit, to_junit(report))
        if self.html:
            from clusterproof.report.html import to_html

            write(self.html, to_html(report))
        raise typer.Exit(report.exit_code)


def write(path: str, document: str) -> None:
    if path == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(document.encode())
    else:
        write_text(Path(path), document)
