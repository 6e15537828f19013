import re
import shlex

import pytest
import typer

from clusterproof.cli.app import app
from scripts.generate_docs import pages
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_generated_pages_are_current():
    assert [path.name for path, text in pages().items() if path.read_text() != text] == [], "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_have_their_flags(page):
    text = page.read_text()
    assert [link for link in re.findall(r"\]\((?!http|#)([^)#]+)", text) if not (page.parent / link).exists()] == []
    for line in re.findall(r"(?m)^(?:\$ )?clusterproof ([a-z].*)", "".join(re.findall(r"(?s)```.*?```", text))):
        command, words = (
            typer.main.get_command(app),
            shlex.split(line.rstrip("\\").partition(" -- ")[0].partition("&&")[0], True),
        )
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {flag for parameter in command.params for flag in parameter.opts + parameter.secondary_opts}
        assert {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)} <= known, line
