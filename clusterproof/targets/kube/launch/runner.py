"""Runs a job in the validation's pods, or inside the notebook where that holds the only GPUs."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from signal import SIGKILL
from threading import Event

from clusterproof.common.errors import CouldNotCheck
from clusterproof.common.threads import in_background, pause
from clusterproof.launch import TEAM, JobResult, JobSpec, Rank, Worker, ending_of, reason_of
from clusterproof.launch.bundle import bundle
from clusterproof.launch.placement import place
from clusterproof.programs.platforms.pod.records import MEMORY
from clusterproof.programs.runtime import tcp
from clusterproof.programs.runtime.records import KILLED, parse, without_records
from clusterproof.programs.runtime.watch import Silence, State, watch
from clusterproof.report.findings import unknown
from clusterproof.report.model import Finding, Gap
from clusterproof.report.text import counted, listing, safe
from clusterproof.targets.kube import objects
from clusterproof.targets.kube.launch.team import Member, Team
from clusterproof.targets.kube.nodes.rules import out_of_reach
from clusterproof.targets.kube.objects import name
from clusterproof.targets.kube.pods.rules import diagnose, merged, out_of_memory
from clusterproof.targets.kube.preflight import Preflight

MEETING_SECONDS = 45  # cluster DNS may remember for 30 s that a name did not exist
WATCH_SECONDS = 5
KEPT_FOR_SILENCE = 20_000
FIRST_PORT = 2222  # each rank in a pod takes two ports: one for a framework, one to meet its peers


@dataclass(frozen=True)
class Frameworks:
    by_host: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass
class Process:
    """One rank, as it runs."""

    member: Member
    local_rank: int
    silence: Silence
    output: str = ""
    ended: Future[int | None] = field(default_factory=Future)

    @property
    def error(self) -> BaseException | None:
        return self.ended.exception() if self.ended.done() else None

    @property
    def code(self) -> int | None:
        return self.ended.result() if self.ended.done() and not self.error else None

    @property
    def was_killed(self) -> bool:
        return self.code == 128 + SIGKILL or any(one["signal"] == SIGKILL for one in KILLED.of(parse(self.output)))

    def state(self) -> State:
        if self.ended.done():
            return "failed" if self.code or self.error else "done"
        return "silent" if self.silence.has_timed_out(self.output[-KEPT_FOR_SILENCE:]) else "running"

    def address(self, offset: int) -> str:
        return tcp.join(self.member.address, FIRST_PORT + 2 * self.local_rank + offset)


class KubeRunner:
    """A worker is a node with a pod of ours, or with the notebook."""

    def __init__(self, preflight: Preflight) -> None:
        self.preflight, self.team = preflight, Team(preflight)

    def workers(self) -> Sequence[Worker]:
        preflight, pods = self.preflight, [member.host for member in self.team.members]
        gpus = dict.fromkeys(pods or map(name, preflight.nodes if preflight.chosen is None else preflight.chosen), 0)
        for member in [*self.team.members, *self.notebook_with_gpus()]:
            gpus[member.host] = gpus.get(member.host, 0) + member.gpus
        for node in (node for node in preflight.nodes if name(node) in gpus):
            at_least = 1 if objects.looks_like_gpu_node(node) else 0
            gpus[name(node)] = max(gpus[name(node)], objects.whole_gpus(node), at_least)
        return [
            Worker(host, pods.count(host) or 1, count, preflight.measured[Frameworks].by_host.get(host))
            for host, count in gpus.items()
        ]

    def run(self, job: JobSpec, cancel: Event) -> JobResult:
        slots = self._slots(job)
        result = self.run_on(job, slots, cancel)
        if job.team and job.per != "host" and len(slots) < (wanted := job.size or TEAM):
            why = f"there is room for only {counted(len(slots), 'worker')}"
            result.gaps.append(Gap(what=f"{job.name} on {wanted} workers", why=why, required=bool(job.size)))
        return result

    def _slots(self, job: JobSpec) -> list[tuple[Member, int]]:
        """Where each rank runs: a container, and the rank's number within it."""
        members = self.team.members
        if any(map(self.preflight.is_on_a_volume, job.paths)) or (
            job.runs_user_code and self.preflight.volume_folders()
        ):
            members = [member for member in members if member.has_volumes]
        if job.per == "worker":
            members = [*self.notebook_with_gpus(), *members]
        elif job.per != "host":
            with_gpus = [one for one in members if one.gpus and (not job.gpus or one.host in job.gpus)]
            members = with_gpus or self.notebook_with_gpus() or members
        if job.gpus and not any(member.gpus for member in members):
            raise CouldNotCheck("other pods hold every GPU.", "Free one, or pass --gpus 0.")
        if not members:
            raise CouldNotCheck("the notebook's volume fits one node only, and no worker is there.", "See --nodes.")
        # The notebook counts as a host of its own, so that our pod beside it gets a rank too.
        gpus = [min(one.gpus, job.gpus.get(one.host, 0)) if job.gpus else one.gpus for one in members]
        hosts = [one.host if one in self.team.members else "" for one in members]
        workers = [Worker(host, gpus=count) for host, count in zip(hosts, gpus, strict=True)]
        counts = place(workers, job.per, job.size, on_gpus=bool(job.gpus), at_least=TEAM, oversubscribe=False)
        return [(member, index) for member, count in zip(members, counts, strict=True) for index in range(count)]

    def notebook_with_gpus(self) -> list[Member]:
        """The notebook, if it holds GPUs that are to be proven."""
        notebook = self.preflight.notebook
        if not (notebook and objects.is_ready(notebook.pod) and self.preflight.notebook_holds(self.preflight.gpus)):
            return []
        return [Member(notebook.pod, notebook.container["name"], notebook.gpus, "localhost", True)]

    def run_on(self, job: JobSpec, slots: Sequence[tuple[Member, int]], cancel: Event) -> JobResult:
        """Run a rank in each slot, which is a container and the rank's number in it."""
        patience, stop = self.preflight.cluster.patience, Event()
        limits = [seconds * patience for seconds in (job.starting, job.quiet, MEETING_SECONDS)]
        processes = [Process(member, local_rank, Silence(*limits)) for member, local_rank in slots]
        try:
            for rank in range(len(processes)):
                self._start(job, processes, rank, stop)
            hung = watch(partial(next, self._states(processes, cancel)), job.longest * patience)
            # Read before the ranks are stopped, because stopping one makes its peers fail too.
            seen = [(process.code, process.output) for process in processes]
        finally:
            stop.set()
            wait([process.ended for process in processes], 5)
        ranks = [
            Rank(one.member.host, code, safe(without_records(output)), job.gpus_of_rank(one.member.gpus))
            for one, (code, output) in zip(processes, seen, strict=True)
        ]
        records = parse("\n".join(output for _, output in seen))
        result = JobResult(ending_of(ranks, records, hung=hung), ranks, records, reason=reason_of(ranks, hung=hung))
        result.findings = [] if result.ending == "done" else self._kubernetes_findings(processes)
        return result

    def close(self) -> None:
        self.preflight.cleanup.close()

    def _variables(self, job: JobSpec, processes: list[Process], rank: int) -> dict[str, str]:
        process = processes[rank]
        place = {"HOST": process.member.host, "RANK": rank, "SIZE": len(processes), "LOCAL_RANK": process.local_rank}
        variables = {f"CLUSTERPROOF_{key}": str(value) for key, value in place.items()}
        if job.team:
            variables["CLUSTERPROOF_WORKERS"] = " ".join(one.address(0) for one in processes)
            variables["CLUSTERPROOF_PEERS"] = " ".join(one.address(1) for one in processes)
        return variables

    def _start(self, job: JobSpec, processes: list[Process], rank: int, stop: Event) -> None:
        process, member, variables = processes[rank], processes[rank].member, self._variables(job, processes, rank)

        def should_stop(output: str) -> bool:
            process.output = output
            return stop.is_set()

        def run() -> int | None:
            code, process.output = self.preflight.cluster.run_in(
                member.pod,
                member.container,
                job.words,
                bundle(job.words, job.files),
                job.longest,
                should_stop,
                variables,
            )
            return code

        process.ended = in_background(run)

    def _states(self, processes: list[Process], cancel: Event) -> Iterator[list[State]]:
        """The ranks' states at each poll. A rank whose pod is no longer ready has failed."""
        asked = time.monotonic()
        while True:
            pause(0.1, cancel)
            states = [process.state() for process in processes]
            if "failed" in states:  # wait, so that a fault common to all ranks shows on all
                wait([process.ended for process in processes], 1)
            elif time.monotonic() - asked > WATCH_SECONDS:
                with suppress(CouldNotCheck):  # an API server that is away for a while is no reason to end the job
                    ready = set(map(name, filter(objects.is_ready, self.preflight.cluster.pods())))
                    if any(name(process.member.pod) not in ready for process in processes):
                        states.append("failed")
                asked = time.monotonic()
            yield states

    def _kubernetes_findings(self, processes: list[Process]) -> list[Finding]:
        """Failures that Kubernetes can explain: a pod deleted, evicted or out of memory, or a lost node."""
        cluster, used = self.preflight.cluster, {name(process.member.pod): process.member for process in processes}
        if any(process.error or process.was_killed for process in processes):
            cluster.pause(3)  # the kubelet reports a container's end a little later
        pods = [pod for pod in cluster.pods() if name(pod) in used and not objects.is_terminating(pod)]
        down = cluster.snapshots_of([pod for pod in pods if not objects.is_ready(pod)])
        if findings := merged(finding for snapshot in down for finding in diagnose(snapshot)):
            return findings
        if gone := sorted({used[pod].host for pod in used.keys() - set(map(name, pods))}):
            return [
                unknown(
                    "a pod was deleted while it ran, as when a spot node is taken back", "pods that keep running", gone
                )
            ]
        errors = {process.member.host: process.error for process in processes if process.error}
        if all(process.error for process in processes):
            raise next(iter(errors.values()))
        if errors:
            found = f"the API server cannot run a program in the pod on {listing(list(errors))}"
            return [out_of_reach(list(errors), found, [f"{host}: {error}" for host, error in errors.items()][:6])]
        for member in (process.member for process in processes if process.was_killed):
            for memory in MEMORY.of(cluster.probe(member.pod, member.container, "pod.memory")[0]):
                if memory["oom_kills"]:
                    return [out_of_memory(member.pod, f"a rank on {member.host}", memory["limit"], "fail")]
        return []
