"""Writes Pulumi.yaml from the models. Run as a module, it prints the one in the repository's root."""

from typing import Any

import yaml

from .models import TARGETS

NAME = "clusterproof"
_HEADER = """\
# Set values in Pulumi.STACK.yaml, or with `pulumi config set`.
# Pulumi demands a value for each key declared here, so "" stands for "not set".
"""


def keys() -> dict[str, str]:
    """Each top-level key, with its targets, description and default."""
    fields = {field.alias or name: field for model in TARGETS.values() for name, field in model.model_fields.items()}
    described = {}
    for key, field in fields.items():
        targets = [name for name, model in TARGETS.items() if key in {f.alias for f in model.model_fields.values()}]
        described[key] = f"({', '.join(targets)}) {field.description}"
        if not (field.is_required() or field.default_factory) and isinstance(field.default, str | int):
            default = str(field.default).lower() if isinstance(field.default, bool) else field.default
            described[key] += "" if "efault" in described[key] else f" Default: {default}."
    del described["target"]
    return {"target": "What to build: kubernetes (on a cluster that exists), aks or databricks.", **described}


def project_file(virtualenv: str | None, main: str | None = None) -> str:
    project: dict[str, Any] = {
        "name": NAME,
        "description": "A GPU notebook and multi-worker training, on Kubernetes, AKS or Azure Databricks",
        "runtime": {"name": "python", "options": {"virtualenv": virtualenv}} if virtualenv else "python",
        **({"main": main} if main else {}),
        "config": {key: {"description": description, "default": ""} for key, description in keys().items()},
    }
    return _HEADER + yaml.safe_dump(project, sort_keys=False, width=100)


if __name__ == "__main__":
    print(project_file(".venv", "stacks/"), end="")
