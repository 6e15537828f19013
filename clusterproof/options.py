"""What the user asked of a validation. Each target reads the fields that concern it."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class Options:
    quick: bool = False
    patience: float = 1.0  # scales every deadline
    gpus: int | None = None  # GPUs a worker; None leaves it to the target
    workers: int | None = None
    python: str | None = None
    # Training data and checkpoints
    data: str | None = None
    image_feature: str = "image"
    label_feature: str = "label"
    checkpoint_dir: str | None = None
    # MPI
    user: str | None = None
    ssh_config: str | None = None
    mpiexec: str | None = None
    share: str | None = None
    script: str | None = None
    # Kubernetes
    context: str | None = None
    namespace: str | None = None
    image: str | None = None
    # Databricks
    cluster_id: str | None = None

    def relative_paths(self) -> dict[str, str]:
        stores = {"data": self.data, "checkpoint_dir": self.checkpoint_dir}  # these may be URLs
        paths = {option: path for option, path in stores.items() if not re.match(r"\w+:", path or "")}
        paths["script"] = self.script
        return {option: path for option, path in paths.items() if path and not path.startswith("/")}

    def with_full_paths(self) -> Self:
        """Workers have working directories of their own, so a relative path is taken from here."""
        full: dict[str, Any] = {option: str(Path(path).absolute()) for option, path in self.relative_paths().items()}
        return replace(self, **full)

    def training_arguments(self) -> list[str]:
        """The flags that pass the user's data and checkpoint folder on to the training program."""
        features = [f"--image-feature={self.image_feature}", f"--label-feature={self.label_feature}"]
        data = [f"--data={self.data}", *features] if self.data else []
        return data + ([f"--checkpoint-dir={self.checkpoint_dir}"] if self.checkpoint_dir else [])
