"""Runs plans as one-off runs on a Databricks cluster, and leaves the workspace as it found it."""

import base64
import json
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from databricks.sdk import WorkspaceClient
from databricks.sdk.errors import BadRequest, NotFound
from databricks.sdk.service import compute, jobs
from databricks.sdk.service.workspace import ImportFormat

from clusterproof.bundle import Record
from clusterproof.data.connection import asking
from clusterproof.errors import BadInput, CouldNotCheck
from clusterproof.report.text import listing, safe
from clusterproof.spark.job import job_script
from clusterproof.spark.runner import Reply

_ENDED = ("TERMINATED", "SKIPPED", "INTERNAL_ERROR")


class Workspace:
    def __init__(self, connect: Callable[[], WorkspaceClient], cluster_id: str | None) -> None:
        self._connect, self.cluster_id = connect, cluster_id or ""
        self._script = ""
        # What close() must undo, in reverse order, by the command that does the same.
        self._undo: dict[str, Callable[[], object]] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()

    @cached_property
    def client(self) -> WorkspaceClient:
        return self._connect()

    def cluster(self) -> Record:
        """The cluster as the REST API describes it."""
        self.cluster_id = self.cluster_id or self.client.config.cluster_id or self._only_cluster()
        with asking("describe the cluster"):
            try:
                return dict(self.client.clusters.get(self.cluster_id).as_dict())
            except (NotFound, BadRequest) as error:
                raise BadInput(f"cluster {self.cluster_id}: {error}", "Give its id with --cluster-id.") from None

    def _only_cluster(self) -> str:
        own = compute.ListClustersFilterBy(cluster_sources=[compute.ClusterSource.UI, compute.ClusterSource.API])
        with asking("list its clusters"):
            clusters = list(self.client.clusters.list(filter_by=own, page_size=100))
        if len(clusters) != 1:
            names = listing([f"{cluster.cluster_id} ({cluster.cluster_name})" for cluster in clusters], 12)
            hint = f"Choose with --cluster-id: {names}." if clusters else "Create one."
            raise BadInput(f"the workspace has {len(clusters)} all-purpose clusters", hint)
        return clusters[0].cluster_id or ""

    def start_cluster(self, seconds: float) -> tuple[Record, bool]:
        """The cluster once it runs, has failed to, or is late; and whether it had to be started."""
        started = False
        for _ in self._polls(seconds):
            cluster = self.cluster()
            state = cluster.get("state")
            if state in ("RUNNING", "ERROR") or (state == "TERMINATED" and started):
                break
            if state == "TERMINATED":
                started = self._start()
        return cluster, started

    def _start(self) -> bool:
        stop = f"databricks clusters delete {self.cluster_id}"  # which stops it, and keeps its definition
        with self._changing("start the cluster"):
            # Noted first, since a call whose reply is lost may still have started it.
            self._undo[stop] = lambda: self.client.clusters.delete(self.cluster_id)
            try:
                self.client.clusters.start(self.cluster_id)
            except OSError as error:
                if getattr(error, "error_code", None):  # a plain refusal
                    del self._undo[stop]
                if "unexpected state" not in str(error):
                    raise
                return False  # someone else was quicker, and the cluster is theirs to stop
        return True

    def run(self, plan: dict[str, Any], seconds: float) -> Reply:
        python = jobs.SparkPythonTask(f"/Workspace{self._upload()}", parameters=["plan", json.dumps(plan)])
        task = jobs.SubmitTask(task_key="clusterproof", existing_cluster_id=self.cluster_id, spark_python_task=python)
        with self._changing("accept the run"):
            run_id = self.client.jobs.submit(
                run_name="clusterproof validate",
                tasks=[task],
                idempotency_token=secrets.token_hex(16),  # the SDK retries
                timeout_seconds=round(seconds) + 60,  # in case this process is killed outright
            ).run_id
            cancel = f"databricks jobs cancel-run {run_id}"
            self._undo[cancel] = lambda: self.client.jobs.cancel_run(run_id)
        for _ in self._polls(seconds):
            with asking("report on the run"):
                run = self.client.jobs.get_run(run_id).as_dict()
            if result := result_of(run):
                self._undo.pop(cancel, None)
                return self._reply(run, result)
        with self._changing("cancel the run"):
            self._undo[cancel]()
            del self._undo[cancel]
        return Reply([], f"run {run_id} was cancelled, unfinished after {seconds:.0f} s", run.get("run_page_url", ""))

    def _reply(self, run: Record, result: str) -> Reply:
        output = jobs.RunOutput()
        with asking("return the run's output"):
            try:
                if run.get("tasks"):  # output belongs to the task's last attempt, not to the run
                    attempt = max(run["tasks"], key=lambda task: task.get("attempt_number", 0))
                    output = self.client.jobs.get_run_output(attempt["run_id"])
            except (NotFound, BadRequest):
                if result == "SUCCESS":
                    raise
        if result == "SUCCESS":
            return Reply.of(output.logs or "")
        message = run.get("status", {}).get("termination_details", {}).get("message")
        said = [message or run.get("state", {}).get("state_message"), output.error, output.error_trace]
        text = "\n".join(filter(None, [*said, run.get("run_page_url")]))
        return Reply([], f"run {run['run_id']} ended as {result}", text)

    def _upload(self) -> str:
        if not self._script:
            with self._changing("accept the driver script"):
                user = self.client.current_user.me().user_name
                path = f"/Users/{user}/clusterproof-validation-{secrets.token_hex(4)}.py"
                content = base64.b64encode(job_script().encode()).decode()
                # Not `upload`: the SDK does not retry its multipart body after a 429.
                self.client.workspace.import_(path, content=content, format=ImportFormat.AUTO, overwrite=True)
                self._undo[f"databricks workspace delete {path}"] = lambda: self.client.workspace.delete(path)
                self._script = path
        return self._script

    def _polls(self, seconds: float) -> Iterator[None]:
        deadline, pause = time.monotonic() + seconds, 0.2
        yield
        while time.monotonic() < deadline and not self._closed.wait(pause):
            yield
            pause = min(pause * 1.2, 5)

    @contextmanager
    def _changing(self, what: str) -> Iterator[None]:
        """close() waits for a change that is under way, and none begins after it."""
        with self._lock, asking(what):
            if self._closed.is_set():
                raise CouldNotCheck("the validation has ended")
            yield

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            while self._undo:
                command, undo = self._undo.popitem()
                try:
                    undo()
                except (OSError, ValueError) as error:
                    reason = str(error).partition("\n")[0]
                    print(safe(f"warning: could not clean up ({reason}). Run: {command}"), file=sys.stderr)


def result_of(run: Record) -> str:
    """How a run ended, or "" while it lasts. `status` is replacing `state`; a failure in either one counts."""
    state, status = run.get("state", {}), run.get("status", {})
    if state.get("life_cycle_state") not in _ENDED and status.get("state") != "TERMINATED":
        return ""
    results = list(filter(None, [state.get("result_state"), status.get("termination_details", {}).get("code")]))
    failures = [result for result in results if result != "SUCCESS"]
    return str((failures or results or [state.get("life_cycle_state", "TERMINATED")])[0])
