"""Drives the Pulumi project in the current folder, through the Automation API."""

import shutil
from typing import TYPE_CHECKING, Any

from clusterproof.errors import CouldNotCheck, require_extra

if TYPE_CHECKING:
    from clusterproof.deploy.stack import Deployment


def open_deployment(name: str, *, create: bool = False) -> "Deployment":
    require_extra("kubernetes", "pulumi")
    if not shutil.which("pulumi"):
        raise CouldNotCheck("pulumi is not on PATH: install it from https://www.pulumi.com/docs/install/")
    from clusterproof.deploy.stack import Deployment

    return Deployment(name, create=create)


def stack_outputs(name: str) -> dict[str, Any]:
    """A deployed stack's outputs, with its secrets in plain text. They always include "target"."""
    return open_deployment(name).outputs()
