"""An Azure identity for pods."""

import pulumi
from pulumi_azure_native import managedidentity

from .cluster import AksCluster


class WorkloadIdentity(pulumi.ComponentResource):
    """What one ServiceAccount's pods sign in as. It starts with no rights; give `principal_id` the roles it needs."""

    def __init__(
        self,
        name: str,
        cluster: AksCluster,
        namespace: str,
        service_account: str,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("clusterproof:azure:WorkloadIdentity", name, None, opts)
        child = pulumi.ResourceOptions(parent=self)
        identity = managedidentity.UserAssignedIdentity(name, **cluster.site.arguments, opts=child)
        managedidentity.FederatedIdentityCredential(
            name,
            federated_identity_credential_resource_name="kubernetes",
            resource_group_name=cluster.site.resource_group,
            resource_name_=identity.name,
            issuer=cluster.issuer,
            subject=f"system:serviceaccount:{namespace}:{service_account}",
            audiences=["api://AzureADTokenExchange"],
            opts=child,
        )
        self.client_id, self.principal_id = identity.client_id, identity.principal_id
        self.register_outputs({"clientId": self.client_id, "principalId": self.principal_id})
