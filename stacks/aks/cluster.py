"""The managed cluster, with its network, its identity and its administrators."""

import asyncio
from typing import Any

import pulumi
from pulumi_azure_native import authorization, containerservice, managedidentity

from ..config import AksConfig
from ..config.models import SystemPool
from ..config.review import subnet_ranges
from ..foundation import Network, Site, grant, name_once_made
from .access import unattended, wait_for_access

SYSTEM_TAINT = "CriticalAddonsOnly=true:NoSchedule"


class AksCluster(pulumi.ComponentResource):
    """A cluster with a system pool and Entra sign-in only. `kubeconfig` is secret, and resolves once it works."""

    def __init__(self, name: str, site: Site, config: AksConfig, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__("clusterproof:azure:AksCluster", name, None, opts)
        child = pulumi.ResourceOptions(parent=self)
        self.site, self.prefix, self.version = site, name, config.kubernetes_version
        self.network = Network(name, site, config.address_space, child)
        self.subnet_id = self.network.subnet("nodes", subnet_ranges(config.address_space)[0]).id
        # An identity of our own can have its right on the subnet before the cluster needs it.
        identity = managedidentity.UserAssignedIdentity(name, **site.arguments, opts=child)
        joining = grant(f"{name}-network", "Network Contributor", self.subnet_id, identity.principal_id, opts=child)
        # The nodes reach the API server from the gateway's address. An empty list lifts an earlier limit.
        allowed: list[pulumi.Input[str]] = [str(addresses) for addresses in config.api_allow_list]
        if allowed:
            allowed.append(self.network.egress_address.apply(lambda address: f"{address}/32"))
        cluster = containerservice.ManagedCluster(
            name,
            **site.arguments,
            kubernetes_version=self.version,
            dns_prefix="clusterproof",
            identity={
                "type": containerservice.ResourceIdentityType.USER_ASSIGNED,
                "user_assigned_identities": [identity.id],
            },
            agent_pool_profiles=[self._system_pool(config.system_pool)],
            network_profile={
                "network_plugin": "azure",
                "network_plugin_mode": "overlay",
                "network_dataplane": "cilium",
                "network_policy": "cilium",
                "load_balancer_sku": "standard",
                "outbound_type": "userAssignedNATGateway",
                "pod_cidr": str(config.pod_cidr),
                "service_cidr": str(config.service_cidr),
                "dns_service_ip": str(config.service_cidr.network_address + 10),
            },
            api_server_access_profile={"authorized_ip_ranges": allowed},
            enable_rbac=True,
            aad_profile={"managed": True, "enable_azure_rbac": True},
            disable_local_accounts=True,
            oidc_issuer_profile={"enabled": True},
            security_profile={"workload_identity": {"enabled": True}},
            auto_upgrade_profile={"node_os_upgrade_channel": config.node_os_upgrades},
            # A refresh pulls the separate pools into the inline list, and editing that list rescales every pool.
            opts=pulumi.ResourceOptions(parent=self, depends_on=[joining], ignore_changes=["agentPoolProfiles"]),
        )
        self.id, self.name = cluster.id, cluster.name
        # A preview echoes the profile without its URL, so the issuer is unknown for as long as the id is.
        url: pulumi.Output[str] = cluster.oidc_issuer_profile.apply(lambda oidc: oidc.issuer_url if oidc else "")
        self.issuer: pulumi.Output[str] = pulumi.Output.all(url, cluster.id).apply(lambda known: str(known[0]))
        cluster.agent_pool_profiles.apply(lambda pools: self._warn_if_ignored(config.system_pool, pools or []))
        self.kubeconfig = self._kubeconfig(cluster, config)
        self.register_outputs({"id": self.id, "name": self.name, "kubeconfig": self.kubeconfig})

    def _system_pool(self, pool: SystemPool) -> containerservice.ManagedClusterAgentPoolProfileArgsDict:
        return {
            "name": "system",
            "mode": "System",
            "type": "VirtualMachineScaleSets",
            "os_type": "Linux",
            "os_sku": "Ubuntu",
            "vm_size": pool.vm_size,
            "count": pool.count,
            "vnet_subnet_id": self.subnet_id,
            "node_taints": [SYSTEM_TAINT],
            "upgrade_settings": {"max_surge": "1"},
            "tags": self.site.tags,
        }

    def _warn_if_ignored(self, wanted: SystemPool, pools: Any) -> None:
        for pool in pools:
            if pool.name == "system" and (pool.vm_size.lower(), pool.count) != (wanted.vm_size.lower(), wanted.count):
                actual = f"{pool.count:.0f} x {pool.vm_size}"
                pulumi.warn(f"systemPool is read only at creation, so the pool stays {actual}", self)

    def _kubeconfig(self, cluster: containerservice.ManagedCluster, config: AksConfig) -> pulumi.Output[str]:
        admins = {admin.id.lower(): admin.type for admin in config.admins}
        lookup = pulumi.InvokeOptions(parent=self)
        if not admins:
            deployer = authorization.get_client_config(opts=lookup).object_id
            admins[deployer.lower()] = "User" if config.login == "azurecli" else "ServicePrincipal"
        # Named by principal, so that listing the deployer in `admins` later keeps the assignment that exists.
        child = pulumi.ResourceOptions(parent=self)
        roles = [
            grant(f"{self.prefix}-admin-{principal}", "AKS RBAC Cluster Admin", cluster.id, principal, kind, child).id
            for principal, kind in admins.items()
        ]
        credentials = containerservice.list_managed_cluster_user_credentials_output(
            resource_group_name=self.site.resource_group,
            resource_name=name_once_made(cluster),
            format="exec",
            opts=lookup,
        )

        async def usable(values: list[Any]) -> str:
            kubeconfig = unattended(values[0].kubeconfigs[0].value, config.login)
            if not pulumi.runtime.is_dry_run():
                await asyncio.to_thread(wait_for_access, kubeconfig)
            return kubeconfig

        return pulumi.Output.secret(pulumi.Output.all(credentials, *roles).apply(usable))
