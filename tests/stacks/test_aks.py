import base64
import os
from collections import Counter

import pulumi
import pytest
import yaml
from clusterproof.stacks import aks
from clusterproof.stacks.aks.access import unattended, wait_for_access
from clusterproof.stacks.config import AksConfig, GpuPool

from clusterproof.errors import BadInput, CouldNotCheck
from clusterproof.plan.resources import resources
from tests.pulumi_engine import stand_in
from tests.stacks.api_server import SERVER_ID, api_server
from tests.stacks.mocked import Run, example, run
from tests.stacks.standins.azure import DEPLOYER, EGRESS, FIXED_IN_A_POOL
from tests.stacks.standins.service import kind_of

GROUP = "11111111-1111-1111-1111-111111111111"
CONFIG = example("aks") | {
    "gpuPools": {
        "t4": {"vmSize": "standard_nc4as_t4_v3", "zones": [1, 2], "taints": ["team=ml:NoSchedule"]},
        "cheap": {"vmSize": "Standard_NC8as_T4_v3", "spot": True, "labels": {"use": "batch"}},
    },
    "apiAllowList": ["203.0.113.9"],
    "tags": {"team": "research"},
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    return run(tmp_path_factory.mktemp("aks"), CONFIG)


@pytest.fixture(scope="module")
def cpu_only(tmp_path_factory):
    changes = {"gpuPools": {}, "jupyter": {"gpus": 0}, "storage": {"size": "1500Mi", "keep": False}}
    return run(tmp_path_factory.mktemp("cpu"), example("aks") | changes | {"admins": [{"id": GROUP, "type": "Group"}]})


def pod(stack, kind):
    return stack.one(kind).inputs["spec"]["template"]["spec"]


def test_plan_lists_what_the_program_makes(stack):
    made = Counter(kind_of(one.type) for one in stack.made if one.type.startswith("azure-native"))
    listed = Counter()
    for item in resources(AksConfig.model_validate(CONFIG)):
        listed[item.kind] += item.count
    assert made == {kind: count for kind, count in listed.items() if not kind.startswith(("Name", "NVIDIA", "Note"))}


def test_only_the_system_pool_is_inline_and_it_is_left_alone(stack):
    cluster = stack.one("ManagedCluster")
    (pool,) = cluster.inputs["agentPoolProfiles"]
    assert (pool["mode"], pool["nodeTaints"]) == ("System", ["CriticalAddonsOnly=true:NoSchedule"])
    assert list(cluster.options.ignoreChanges) == ["agentPoolProfiles"]
    assert cluster.inputs["autoUpgradeProfile"] == {"nodeOSUpgradeChannel": "None"}


def test_a_pool_scales_from_zero_and_is_replaced_where_azure_cannot_change_it(stack):
    pool = stack.one("AgentPool", "t4")
    wanted = {"agentPoolName": "t4", "vmSize": "Standard_NC4as_T4_v3", "availabilityZones": ["1", "2"], "minCount": 0}
    assert pool.inputs.items() >= (wanted | {"enableAutoScaling": True, "gpuProfile": {"driver": "Install"}}).items()
    assert set(pool.options.replaceOnChanges) == set(FIXED_IN_A_POOL)
    assert pool.options.deleteBeforeReplace and list(pool.options.ignoreChanges) == ["count"]


def test_a_spot_pool_states_what_aks_would_add(stack):
    pool = stack.one("AgentPool", "cheap").inputs
    assert (pool["spotMaxPrice"], pool["scaleSetEvictionPolicy"]) == (-1, "Delete")
    assert pool["nodeTaints"] == ["sku=gpu:NoSchedule", "kubernetes.azure.com/scalesetpriority=spot:NoSchedule"]
    assert pool["nodeLabels"] == {"use": "batch", "kubernetes.azure.com/scalesetpriority": "spot"}


@pytest.mark.parametrize("kind", ["DaemonSet", "Deployment"])
def test_gpu_pods_tolerate_every_pool_and_select_a_label_that_an_empty_pool_has(stack, kind):
    tolerated = {toleration["key"] for toleration in pod(stack, kind)["tolerations"]}
    assert tolerated >= {"team", "sku", "kubernetes.azure.com/scalesetpriority"}
    assert pod(stack, kind)["nodeSelector"].items() >= {"kubernetes.azure.com/accelerator": "nvidia"}.items()


def test_a_notebook_without_a_gpu_can_run_on_the_system_pool(cpu_only):
    assert "CriticalAddonsOnly" in {toleration["key"] for toleration in pod(cpu_only, "Deployment")["tolerations"]}
    assert not cpu_only.all("DaemonSet")


def test_the_allow_list_includes_the_nodes_own_way_out(stack, cpu_only):
    def allowed(stack):
        return stack.one("ManagedCluster").inputs["apiServerAccessProfile"]["authorizedIPRanges"]

    assert (allowed(stack), allowed(cpu_only)) == (["203.0.113.9/32", f"{EGRESS}/32"], [])


def test_sign_in_is_by_entra_alone(stack, cpu_only):
    cluster = stack.one("ManagedCluster").inputs
    assert cluster["disableLocalAccounts"] and cluster["aadProfile"] == {"managed": True, "enableAzureRBAC": True}
    for made, principal, kind in ((stack, DEPLOYER, "User"), (cpu_only, GROUP, "Group")):
        (role,) = [one.inputs for one in made.all("RoleAssignment") if "-admin-" in one.name]
        assert (role["principalId"], role["principalType"]) == (principal, kind)
        assert role["roleDefinitionId"].endswith("b1ff04bb-8a4e-4dc4-8eb5-8693973ce19b")
    assert stack.one("RoleAssignment", "network").inputs["principalType"] == "ServicePrincipal"


def test_the_kubeconfig_is_secret_and_does_not_identify_the_provider(stack):
    assert stack.secret_outputs == {"kubeconfig", "jupyterToken"}
    assert stack.one("kubernetes").inputs["clusterIdentifier"].endswith(stack.outputs["clusterName"])


def test_the_notebook_has_a_workload_identity(stack):
    credential, account = (
        stack.one("FederatedIdentityCredential").inputs,
        stack.one("ServiceAccount").inputs["metadata"],
    )
    assert credential["subject"] == f"system:serviceaccount:{account['namespace']}:{account['name']}"
    assert credential["issuer"].startswith("https://") and credential["audiences"] == ["api://AzureADTokenExchange"]
    assert account["annotations"]["azure.workload.identity/client-id"]


def test_the_storage_is_protected_and_rests_on_nothing_that_a_destroy_deletes(stack, cpu_only):
    protected = [one for one in stack.made if one.options.protect]
    assert sorted(kind_of(one.type) for one in protected) == ["FileShare", "ResourceGroup", "StorageAccount"]
    assert all("SharedFiles" in urn for one in protected for urn in one.options.dependencies)
    assert not any(one.options.protect for one in cpu_only.made)
    assert cpu_only.one("FileShare").inputs["shareQuota"] == 2


def test_tags_reach_all_that_takes_them(stack):
    untagged = {"Subnet", "RoleAssignment", "FileShare", "FederatedIdentityCredential"}
    for one in stack.made:
        if one.type.startswith("azure-native") and kind_of(one.type) not in untagged:
            assert one.inputs["tags"] == {"team": "research", "clusterproof-stack": "clusterproof/dev"}, one.type


def test_what_plan_refuses_stops_the_program_before_any_resource(tmp_path):
    seen = Run()
    with pytest.raises(BadInput, match=r"(?s)overlaps serviceCidr.*maxHourlyCost"):
        run(tmp_path, example("aks") | {"maxHourlyCost": 1, "addressSpace": "10.0.0.0/16"}, into=seen)
    assert not [one for one in seen.made if one.options.custom]


def test_a_missing_kubelogin_is_found_before_any_resource(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CouldNotCheck, match="az aks install-cli"):
        aks.deploy("any", AksConfig(location="eastus"), {})


def test_the_components_fit_into_a_program_of_ones_own_twice(tmp_path):
    def body():
        pools = {}
        for name in ("east", "west"):
            site = aks.Site.create(name, f"{name}us", {})
            cluster = aks.AksCluster(name, site, AksConfig(location=site.location))
            pools[name] = aks.GpuNodePool("t4", cluster, GpuPool(vm_size="Standard_NC4as_T4_v3")).id
        return pools

    mine = run(tmp_path, {}, body=body)
    assert all(f"/managedClusters/{name}" in path for name, path in mine.outputs.items())
    assert len({(one.type, one.name) for one in mine.made}) == len(mine.made)


@pytest.fixture
def kubelogin(tmp_path, monkeypatch):
    stand_in(tmp_path, "azure-native")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def test_the_kubeconfig_needs_no_prompt(tmp_path):
    with api_server(tmp_path) as (path, _):
        encoded = base64.b64encode(path.read_bytes())

    def arguments(login):
        return yaml.safe_load(unattended(encoded, login))["users"][0]["user"]["exec"]["args"]

    assert arguments("azurecli") == ["get-token", "--login", "azurecli", "--server-id", SERVER_ID]
    assert arguments("spn")[2:3] + arguments("spn")[-2:] == ["spn", "--tenant-id", "tenant"]


def test_workloads_wait_until_the_new_role_applies(tmp_path, kubelogin):
    with api_server(tmp_path, refusals=2) as (path, tokens):
        wait_for_access(path.read_text(), pause=0)
    assert tokens == ["Bearer from-kubelogin"] * 3


def test_a_role_that_never_applies_and_a_silent_server_name_their_keys(tmp_path, kubelogin):
    with api_server(tmp_path, refusals=99) as (path, _), pytest.raises(pulumi.RunError, match="`admins`"):
        wait_for_access(path.read_text(), seconds=0)
    with pytest.raises(pulumi.RunError, match="`apiAllowList`"):
        wait_for_access(path.read_text(), seconds=0)
