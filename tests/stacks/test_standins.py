"""The stand-ins are only worth having if they refuse things."""

import pytest

from tests.stacks.standins.arm import Schemas
from tests.stacks.standins.databricks import Databricks
from tests.stacks.standins.service import Refused
from tests.stacks.test_engine import SCHEMAS, needs_schemas

POOL = {"vmSize": "Standard_NC4as_T4_v3", "type": "VirtualMachineScaleSets", "gpuProfile": {"driver": "Install"}}


@pytest.mark.lab
@needs_schemas
@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("t4", {"vmSise": "x"}, "no property vmSise"),
        ("t4", {"gpuProfile": {"nvidia": {}}}, "gpuProfile has no property nvidia"),
        ("t4", {"osSKU": "Ubuntu2404"}, "breaks its schema"),
        ("t4", {"count": "two"}, "breaks its schema"),
        ("Not-A-Name", {}, "breaks its schema"),
    ],
)
def test_the_arm_schemas_refuse(name, changes, words):
    schemas = Schemas(SCHEMAS)
    schemas.check("AgentPool", "t4", POOL)
    with pytest.raises(Refused, match=words):
        schemas.check("AgentPool", name, POOL | changes)


@pytest.mark.parametrize("wrong", [{"numWorker": 2}, {"azureAttributes": {"availability": "SPOT"}}])
def test_the_databricks_types_refuse(tmp_path, wrong):
    with pytest.raises(Refused, match="does not take"):
        Databricks(tmp_path).check("Cluster", "any", {"sparkVersion": "17.3.x-gpu-ml-scala2.13"} | wrong, {})
