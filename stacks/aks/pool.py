"""A pool of GPU nodes."""

import pulumi
from pulumi_azure_native import containerservice

from ..config import GpuPool
from ..config.values import SPOT_KEY
from .cluster import AksCluster

# The autoscaler foresees this label for a pool at zero, which it cannot do for one that a DaemonSet adds.
GPU_NODES = {"kubernetes.azure.com/accelerator": "nvidia"}

# Azure refuses to change these, and the provider knows that only of vmSize.
FIXED_AT_CREATION = [
    "vmSize",
    "scaleSetPriority",
    "scaleSetEvictionPolicy",
    "spotMaxPrice",
    "gpuProfile",
    "maxPods",
    "osDiskSizeGB",
    "osDiskType",
    "osType",
    "vnetSubnetID",
    "availabilityZones",
]


class GpuNodePool(pulumi.ComponentResource):
    """An autoscaled AgentPool of its own, so that pools come and go without touching the cluster."""

    def __init__(
        self, name: str, cluster: AksCluster, pool: GpuPool, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        super().__init__("clusterproof:azure:GpuNodePool", f"{cluster.prefix}-{name}", None, opts)
        agent_pool = containerservice.AgentPool(
            f"{cluster.prefix}-{name}",
            agent_pool_name=name,  # Pulumi's random ending would break the limit of 12 characters
            resource_group_name=cluster.site.resource_group,
            resource_name_=cluster.name,
            mode="User",
            type="VirtualMachineScaleSets",
            orchestrator_version=cluster.version,
            vm_size=pool.vm_size,
            gpu_profile={"driver": "Install"},
            os_type="Linux",
            os_sku="Ubuntu",
            os_disk_type="Managed",  # an ephemeral disk would have to fit the size's local storage
            os_disk_size_gb=pool.os_disk_size_gb,
            vnet_subnet_id=cluster.subnet_id,
            availability_zones=pool.zones or None,
            enable_auto_scaling=True,
            count=pool.min_count,
            min_count=pool.min_count,
            max_count=pool.max_count,
            scale_set_priority="Spot" if pool.spot else "Regular",
            scale_set_eviction_policy="Delete" if pool.spot else None,  # a deallocated node would still use quota
            spot_max_price=(pool.spot_max_price or -1) if pool.spot else None,
            upgrade_settings=None if pool.spot else {"max_surge": "1"},
            # What AKS adds to a spot pool is stated here too, or each refresh would show it as drift.
            node_taints=pool.all_taints,
            node_labels=pool.labels | ({SPOT_KEY: "spot"} if pool.spot else {}),
            tags=cluster.site.tags,
            opts=pulumi.ResourceOptions(
                parent=self,
                ignore_changes=["count"],  # the autoscaler's
                replace_on_changes=FIXED_AT_CREATION,
                delete_before_replace=True,
            ),
        )
        self.id = agent_pool.id
        self.register_outputs({"id": self.id})
