"""A stack's typed config, and what can be said about it without asking Azure. Nothing here imports Pulumi."""

from .models import AksConfig, AzureConfig, Config, DatabricksConfig, GpuPool, KubernetesConfig
from .parse import parse

__all__ = ["AksConfig", "AzureConfig", "Config", "DatabricksConfig", "GpuPool", "KubernetesConfig", "parse"]
