"""Reads catalog.toml: regions, VM sizes, their prices, and Databricks runtimes."""

import re
import tomllib
from datetime import date
from pathlib import Path
from typing import Literal

from pydantic import BaseModel


class Size(BaseModel):
    usd: float
    gib: int
    gpus: int = 0
    gpu: str = ""
    databricks: bool | None = None


class Catalog(BaseModel):
    version: Literal[1]
    priced_on: date
    priced_in: str
    oldest_kubernetes: str
    retired: str
    not_nvidia: str
    images_without_gpu_support: re.Pattern[str]
    unsupported_gpus: list[str]
    regions: list[str]
    runtime_with_untested_tensorflow: int
    runtimes: list[str]
    sizes: dict[str, Size]

    def spelling(self, size: str) -> str:
        """The catalog's spelling of a size. Azure ignores the case of the name, but Databricks does not."""
        return next((known for known in self.sizes if known.lower() == size.lower()), size)

    def is_retired(self, size: str) -> bool:
        return bool(re.fullmatch(f"Standard_({self.retired})", size, re.IGNORECASE))

    def has_nvidia_gpu(self, size: str) -> bool:
        return not re.fullmatch(f"Standard_({self.not_nvidia})", size, re.IGNORECASE)

    def has_infiniband(self, size: str) -> bool:
        """Azure marks such a size with an `r` after its number of vCPUs."""
        return bool(re.match(r"Standard_[A-Z]+\d+[a-z]*r", size))

    def gpus(self, size: str) -> int:
        """The number of GPUs of a size. A size that is not in the catalog is assumed to have one."""
        return self.sizes[size].gpus if size in self.sizes else 1

    def vcpus(self, size: str) -> int:
        return int(re.findall(r"\d+", size)[0])


CATALOG = Catalog(**tomllib.loads(Path(__file__).with_name("catalog.toml").read_text(encoding="utf-8")))
