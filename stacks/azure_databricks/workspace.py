"""The workspace, in a network of its own."""

from collections.abc import Sequence
from ipaddress import IPv4Network

import pulumi
import pulumi_databricks
from pulumi_azure_native import databricks, network

from ..config.review import subnet_ranges
from ..foundation import Network, Site


class DatabricksWorkspace(pulumi.ComponentResource):
    """A Premium workspace whose nodes have no public address. `provider` manages what is inside it."""

    def __init__(
        self,
        name: str,
        site: Site,
        address_space: IPv4Network,
        *,
        after: Sequence[pulumi.Resource] = (),
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("clusterproof:azure:DatabricksWorkspace", name, None, opts)
        child = pulumi.ResourceOptions(parent=self)
        self.network = Network(name, site, address_space, child)
        # Databricks adds its own rules to this group, and Azure refuses an update that lacks them.
        rules = network.NetworkSecurityGroup(
            name, **site.arguments, opts=pulumi.ResourceOptions(parent=self, ignore_changes=["securityRules"])
        )
        host, container = (
            self.network.subnet(
                role,
                addresses,
                network_security_group={"id": rules.id},
                delegations=[{"name": "databricks", "service_name": "Microsoft.Databricks/workspaces"}],
            )
            for role, addresses in zip(("host", "container"), subnet_ranges(address_space), strict=False)
        )
        workspace = databricks.Workspace(
            name,
            **site.arguments,
            sku={"name": "premium"},
            compute_mode="Hybrid",
            # Databricks makes this group itself, so it must not exist yet.
            managed_resource_group_id=self.network.vnet.id.apply(
                lambda path: path.partition("/providers/")[0] + f"-{name}-managed"
            ),
            required_nsg_rules="AllRules",
            parameters={
                "custom_virtual_network_id": {"value": self.network.vnet.id},
                "custom_public_subnet_name": {"value": host.name.apply(str)},
                "custom_private_subnet_name": {"value": container.name.apply(str)},
                "enable_no_public_ip": {"value": True},
            },
            opts=pulumi.ResourceOptions(parent=self, depends_on=list(after)),
        )
        self.id = workspace.id
        self.url = pulumi.Output.concat("https://", workspace.workspace_url)
        self.has_unity_catalog = workspace.is_uc_enabled
        self.provider = pulumi_databricks.Provider(name, host=self.url, azure_workspace_resource_id=self.id, opts=child)
        # The dependency keeps a preview from asking a workspace that does not exist yet.
        lookup = pulumi.InvokeOutputOptions(provider=self.provider, depends_on=[workspace])
        self.user = pulumi_databricks.get_current_user_output(opts=lookup)
        self.register_outputs({"id": self.id, "url": self.url})
