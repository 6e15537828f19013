"""Reads catalog.toml: VM sizes, their prices, and Databricks runtimes."""

import re
import tomllib
from datetime import date
from pathlib import Path
from typing import Literal

from pydantic import BaseModel


class Size(BaseModel):
    usd: float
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
    blind_images: re.Pattern[str]
    runtimes: dict[str, str]
    sizes: dict[str, Size]

    def spelling(self, size: str) -> str:
        """Azure ignores the case of a size's name, but Databricks does not."""
        return next((known for known in self.sizes if known.lower() == size.lower()), size)

    def is_retired(self, size: str) -> bool:
        return bool(re.fullmatch(f"Standard_({self.retired})", size, re.IGNORECASE))

    def has_nvidia_gpu(self, size: str) -> bool:
        return not re.fullmatch(f"Standard_({self.not_nvidia})", size, re.IGNORECASE)


CATALOG = Catalog(**tomllib.loads(Path(__file__).with_name("catalog.toml").read_text(encoding="utf-8")))
