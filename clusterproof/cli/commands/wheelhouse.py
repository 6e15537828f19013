from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def wheelhouse(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    python: Annotated[
        list[str] | None, typer.Option(metavar="X.Y", help="The hosts' Python. Repeatable; by default 3.10 to 3.13.")
    ] = None,
    tensorflow: Annotated[bool, typer.Option(help="Include TensorFlow for hosts without a GPU.")] = True,
    torch: Annotated[bool, typer.Option("--torch", help="Include PyTorch.")] = False,
    gpu: Annotated[bool, typer.Option("--gpu", help="Add CUDA TensorFlow, or with --torch CUDA PyTorch.")] = False,
    index_url: Annotated[str | None, typer.Option(metavar="URL", help="Use this index, and not pip's own.")] = None,
    extra_index_url: Annotated[
        str | None, typer.Option(metavar="URL", help="A further index, such as PyTorch's for builds without CUDA.")
    ] = None,
    package: Annotated[list[str] | None, typer.Option(metavar="SPEC", help="A further package. Repeatable.")] = None,
    arch: Annotated[str, typer.Option(metavar="NAME", help="x86_64 or aarch64; by default this machine's.")] = "",
) -> None:
    """Download the hosts' Python packages, for hosts with no route out."""
    from clusterproof.provision.wheelhouse import build
    from clusterproof.report.terminal import Terminal

    indexes = {"PIP_INDEX_URL": index_url, "PIP_EXTRA_INDEX_URL": extra_index_url}
    for version in python or ["3.10", "3.11", "3.12", "3.13"]:
        typer.echo(f"Downloading the wheels for Python {version}")
        with Terminal().running("Downloading"):
            build(folder, version, tensorflow, gpu, package or [], arch, torch, indexes)
    typer.echo(f"Now set this in the inventory: mpi_runtime_wheelhouse={folder.absolute()}")
