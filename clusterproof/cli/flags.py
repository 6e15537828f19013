"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Local = Annotated[bool, typer.Option("--local", help="This machine, as a one-host MPI cluster.")]
Lab = Annotated[bool, typer.Option("--lab", help="The hosts started by `clusterproof lab up`.")]
Inventory = Annotated[
    Path | None, typer.Option("--inventory", "-i", metavar="INVENTORY", help="An Ansible inventory with a group mpi.")
]
Machinefile = Annotated[
    Path | None,
    typer.Option("--machinefile", "-f", metavar="MACHINEFILE", help="A Hydra, Open MPI or Slurm host list."),
]
Stack = Annotated[str | None, typer.Option("--stack", metavar="NAME", help="A stack of the Pulumi project here.")]
Kubeconfig = Annotated[Path | None, typer.Option("--kubeconfig", metavar="FILE", help="Any Kubernetes cluster.")]
Databricks = Annotated[str | None, typer.Option("--databricks", metavar="PROFILE", help="A Databricks CLI profile.")]
Spark = Annotated[str | None, typer.Option("--spark", metavar="MASTER", help="A Spark master URL.")]
Context = Annotated[str | None, typer.Option("--context", metavar="NAME", help="Kubernetes: the kubeconfig context.")]
Namespace = Annotated[str | None, typer.Option("--namespace", metavar="NAME", help="Kubernetes: the namespace.")]

Json = Annotated[str | None, typer.Option("--json", metavar="PATH", help="Write JSON; - is standard output.")]
Junit = Annotated[str | None, typer.Option("--junit", metavar="PATH", help="Write JUnit XML; - is standard output.")]
Html = Annotated[str | None, typer.Option("--html", metavar="PATH", help="Write one HTML page; - is standard output.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before making changes.")]
Quick = Annotated[
    bool, typer.Option("--quick", help="Leave out the large message sizes, and training unless GPUs need it.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Exit with 3 if anything that applies was not checked.")]
Gpus = Annotated[
    int | None,
    typer.Option("--gpus", min=0, metavar="N", help="GPUs that each host must have; 0 proves the CPUs alone."),
]
ExtraVars = Annotated[
    list[str] | None, typer.Option("--extra-vars", "-e", metavar="KEY=VALUE", help="MPI: an Ansible variable.")
]
Patience = Annotated[
    float,
    typer.Option(
        "--patience", min=0.1, max=100, metavar="FACTOR", envvar="CLUSTERPROOF_PATIENCE", help="Scale every deadline."
    ),
]
