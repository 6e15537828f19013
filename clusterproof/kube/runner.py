"""Runs a job as an Indexed Job, or inside the notebook where that holds the only GPUs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from threading import Event

from clusterproof.bundle import bundle
from clusterproof.engine import pause
from clusterproof.jobs import JobResult, JobSpec, Rank, Worker, ending_of, reason_of
from clusterproof.kube import objects
from clusterproof.kube.cluster import POLL_SECONDS
from clusterproof.kube.job import CONTAINER, Job
from clusterproof.kube.objects import Object, name
from clusterproof.kube.proof import Proof
from clusterproof.programs.records import parse, without_records
from clusterproof.programs.silence import Silence
from clusterproof.report.model import Gap
from clusterproof.report.text import counted, safe
from clusterproof.rules import unknown

PODS = 2
MEETING_SECONDS = 45  # cluster DNS may remember for 30 s that a name did not exist


class KubeRunner:
    """A worker is a node. A job has two pods unless it says otherwise, and the scheduler places them."""

    def __init__(self, proof: Proof) -> None:
        self.proof = proof

    def workers(self) -> Sequence[Worker]:
        proof = self.proof
        seen = {
            name(node): objects.allocatable_gpus(node) or int(objects.looks_like_gpu_node(node)) for node in proof.nodes
        }
        if proof.notebook:  # this user may not see the nodes
            seen = dict.fromkeys(objects.hosts(proof.notebook.pod), proof.notebook.gpus) | seen
        seen = dict.fromkeys(proof.without_tensorflow, 0) | seen
        return [Worker(host, 1, gpus, host not in proof.without_tensorflow) for host, gpus in seen.items()]

    def run(self, job: JobSpec, cancel: Event) -> JobResult:
        proof, pods = self.proof, job.size or PODS
        if job.per == "host" or not proof.gpus:
            return self.in_pods(job, pods, 0, cancel)
        gpus = proof.options.gpus or 1
        spare = proof.spare_gpus()
        room = None if spare is None else spare // gpus
        if room is not None and room >= pods:
            return self.in_pods(job, pods, gpus, cancel)
        if proof.notebook_holds(gpus) and not room:
            result = self.in_notebook(job, gpus, cancel)
        else:  # with no room at all, the scheduler's own words explain it best
            result = self.in_pods(job, room or pods, gpus, cancel)
        if 0 < len(result.ranks) < pods:
            why = f"there are GPUs to spare for only {counted(len(result.ranks), 'worker')}"
            result.gaps.append(Gap(what=f"{job.name} on {pods} workers", why=why, required=bool(job.size)))
        return result

    def in_pods(self, job: JobSpec, count: int, gpus: int, cancel: Event) -> JobResult:
        proof = self.proof
        volumes = any(map(self.is_on_a_volume, job.paths)) or job.program == "script"
        running = Job(proof.cluster, job, proof.image, count, gpus, proof.notebook, volumes)
        by_hand = f"Run: kubectl -n {proof.cluster.namespace} delete job {running.name}"
        try:
            proof.leftovers.make(by_hand, running.create, running.remove)
            if findings := running.start():
                return JobResult("not started", [], findings=findings)
            return self._follow(running, cancel)
        finally:
            proof.leftovers.remove(by_hand)

    def in_notebook(self, job: JobSpec, gpus: int, cancel: Event) -> JobResult:
        notebook, silence = self.proof.running_notebook(), self._silence(job)

        def gives_up(output: str) -> bool:
            pause(0, cancel)
            return silence.has_run_out(output)

        programs, command = bundle(job.program, job.files), [job.program, *job.arguments]
        code, output = self.proof.cluster.run_in(
            notebook.pod, notebook.container["name"], command, programs, job.longest, gives_up
        )
        ranks = [Rank(objects.hosts(notebook.pod)[0], code, safe(without_records(output)), gpus)]
        records, hung = parse(output), code is None
        return JobResult(ending_of(ranks, records, hung=hung), ranks, records, reason=reason_of(ranks, hung=hung))

    def is_on_a_volume(self, path: str) -> bool:
        return any(PurePosixPath(path).is_relative_to(folder) for folder in self.volume_folders())

    def volume_folders(self) -> list[str]:
        return [mount["mountPath"] for mount in self.proof.notebook.volume_claims()[1]] if self.proof.notebook else []

    def close(self) -> None:
        self.proof.leftovers.close()

    def _silence(self, job: JobSpec) -> Silence:
        return Silence(
            *(seconds * self.proof.cluster.patience for seconds in (job.starting, job.quiet, MEETING_SECONDS))
        )

    def _follow(self, job: Job, cancel: Event) -> JobResult:
        """Watch started pods until they all end, one fails, or all that are left have gone silent."""
        cluster, silences = job.cluster, defaultdict[str, Silence](lambda: self._silence(job.spec))
        while True:
            pods = [pod for pod in cluster.pods() if job.owns(pod) and not objects.is_leaving(pod)]
            # With its times, a log that only repeats itself still changes.
            logs = {name(pod): cluster.api.log(pod, CONTAINER, 2000, timestamps=True) or "" for pod in pods}
            alive = [name(pod) for pod in pods if not objects.is_over(pod)]
            silent = [silences[pod].has_run_out(logs[pod]) for pod in alive]
            failed = any(map(objects.failed_container, pods)) or any(p["status"].get("phase") == "Failed" for p in pods)
            if failed or len(pods) < job.pods or all(silent):
                break
            pause(POLL_SECONDS, cancel)
        outputs = {pod: re.sub(r"(?m)^\S+ ", "", log) for pod, log in logs.items()}
        ranks = [
            Rank(host, _code(pod), safe(without_records(outputs[name(pod)])), job.gpus)
            for pod in pods
            for host in objects.hosts(pod)
        ]
        records, hung = parse("\n".join(outputs.values())), bool(alive) and not failed
        if len(pods) < job.pods:
            gone = unknown(
                "a pod was deleted while it ran, as when a spot node is taken back", "pods that run to their end"
            )
            return JobResult("failed", ranks, records, findings=[gone])
        result = JobResult(ending_of(ranks, records, hung=hung), ranks, records, reason=reason_of(ranks, hung=hung))
        result.findings = [] if result.ending == "done" else job.ended_by_kubernetes(pods)
        return result


def _code(pod: Object) -> int | None:
    codes = [status["state"].get("terminated", {}).get("exitCode") for status in objects.container_statuses(pod)]
    return next(iter(codes), None)
