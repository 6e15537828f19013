"""The three ways to a Spark cluster: a master's URL, a Databricks profile, or a stack."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from clusterproof.data.connection import connect
from clusterproof.data.locations import refuse_credentials
from clusterproof.engine import Check, Outcome, Target
from clusterproof.errors import require_extra
from clusterproof.options import Options
from clusterproof.spark import rules
from clusterproof.spark.checks import SparkTarget
from clusterproof.spark.master import Master

START_SECONDS = 1200


def from_master(url: str, options: Options) -> Target:
    return SparkTarget(Master(url, options.python), options.with_full_paths(), {"kind": "spark", "master": url})


def from_profile(name: str, options: Options) -> Target:
    return DatabricksTarget({"profile": name}, options.with_full_paths())


def from_stack(outputs: dict[str, Any], options: Options) -> Target:
    refuse_credentials(outputs.get("s3Source") or "")
    own_volume = not options.data and not outputs.get("s3Source")
    options = replace(
        options,
        cluster_id=options.cluster_id or outputs["clusterId"],
        workers=options.workers or int(outputs["workers"]),
        gpus=int(outputs["gpusPerWorker"]) if options.gpus is None else options.gpus,
        data=options.data or outputs.get("s3Source") or outputs["dataPath"],
        checkpoint_dir=options.checkpoint_dir or outputs["checkpointPath"],
    )
    login = {"host": outputs["workspaceUrl"], "resource_id": outputs["workspaceResourceId"]}
    return DatabricksTarget(login, options.with_full_paths(), data_may_be_empty=own_volume)


class DatabricksTarget(SparkTarget):
    def __init__(self, login: dict[str, str], options: Options, data_may_be_empty: bool = False) -> None:
        require_extra("databricks", "databricks")
        from clusterproof.spark.workspace import Workspace

        self.workspace = Workspace(partial(connect, **login, patience=options.patience), options.cluster_id)
        super().__init__(self.workspace, options, {"kind": "databricks"}, data_may_be_empty)

    @property
    def checks(self) -> Sequence[Check[Any]]:
        first = Check("databricks.cluster", "Starting the cluster", DatabricksTarget.check_cluster, START_SECONDS + 180)
        return [first, *self._ladder(first.id)]

    def check_cluster(self) -> Outcome:
        cluster, started = self.workspace.cluster(), False
        runtime = cluster.get("spark_version", "")
        self.about |= {"workspace": self.workspace.client.config.host, "cluster": self.workspace.cluster_id}
        self.workers = self.workers or cluster.get("num_workers", 0)
        if self.gpus is None:
            self.gpus = int("-gpu-" in runtime)
        findings = list(rules.fit_for_barriers(cluster))
        if all(finding.severity == "warn" for finding in findings):
            cluster, started = self.workspace.start_cluster(START_SECONDS * self.options.patience)
            findings += rules.cluster_runs(cluster)
        summary = f"{cluster.get('cluster_name')}, {runtime}, {cluster.get('node_type_id')}"
        metrics = {"runtime": runtime, "node_type": cluster.get("node_type_id"), "started": started}
        return Outcome(summary + ("; started, and will be stopped again" if started else ""), findings, metrics)
