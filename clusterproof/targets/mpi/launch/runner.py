"""Runs a job under the site's own launcher."""

import itertools
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from signal import SIGTERM
from threading import Event
from typing import Any

from clusterproof.common.threads import Cancelled
from clusterproof.launch import TEAM, JobResult, JobSpec, Rank, Worker, ending_of
from clusterproof.launch.placement import place
from clusterproof.programs.frameworks import TITLES
from clusterproof.programs.probes.agent.network import ssh_command
from clusterproof.programs.runtime.records import KILLED, parse
from clusterproof.targets.mpi.cluster import Cluster
from clusterproof.targets.mpi.launch.watch import Watcher, lost_or_frozen_hosts
from clusterproof.targets.mpi.measured import Allocation, Ports

MEETING_SECONDS = 12


@dataclass(frozen=True)
class Launch:
    """Overrides for how a job is started."""

    slots: Mapping[str, int] = field(default_factory=dict)  # the ranks of each host
    environments: Mapping[str, Mapping[str, str | None]] = field(default_factory=dict)  # by host; None unsets
    unset: Collection[str] = ()  # variables, for the launcher too
    command: Callable[[list[str]], list[str]] | None = None  # builds the whole command from Python's arguments


class MpiRunner:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def workers(self) -> Sequence[Worker]:
        cluster, workers = self.cluster, []
        for host, facts in cluster.facts.items():
            if host in cluster.measured[Allocation].busy:
                continue
            versions = cluster.survey.versions_so_far(host)
            frameworks = [name for name in TITLES if versions["packages"].get(name)] if versions else None
            interface = cluster.survey.interface_so_far(host)
            gpus = self._gpus_asked(host) or facts["gpus"]
            workers.append(
                Worker(host, cluster.slots(host), gpus, frameworks, interface["speed_mbit"] if interface else None)
            )
        return workers

    def run(self, job: JobSpec, cancel: Event, launch: Launch | None = None) -> JobResult:
        cluster, launch = self.cluster, launch or Launch()
        cluster.require_all()
        slots, build, folder = launch.slots or self._place(job), cluster.survey.build, cluster.pool.folder
        # Ranks that share a core take turns, and many hosts take a while to log in to.
        slack = max(count / cluster.facts[host]["cpus"] for host, count in slots.items()) + len(slots) / 2
        if cluster.measured[Ports].exhausted_on:  # the transport tries each busy port in turn
            slack += 30
        program = [cluster.client.programs(job.words, job.files), *job.words]
        for_all = {"LIBMPI": build.libmpi} if build.libmpi else {}
        if build.is_without_mpi:
            command, addresses = self._over_ssh(slots, program), self._addresses(slots, each=2)
            for_all |= {"WORKERS": " ".join(addresses[::2]), "PEERS": " ".join(addresses[1::2])} if job.team else {}
        else:
            passed_on = [name for name in build.environment if name not in launch.unset]
            command = [*self.mpiexec(slots, f"{folder}/machinefile", passed_on), *program]
            for_all |= {"TEAM": "mpi", **({"WORKERS": " ".join(self._addresses(slots))} if job.runs_user_code else {})}

        def environment(host: str) -> dict[str, Any]:
            own = {"HOST": host, "ADDRESS": cluster.survey.addresses[host] or cluster.survey.names[host]}
            variables = {f"CLUSTERPROOF_{name}": value for name, value in (own | for_all).items()}
            return {"environment": {**variables, **dict.fromkeys(launch.unset), **launch.environments.get(host, {})}}

        cluster.client.ask("jobs.prepare", folder=folder, each=environment)
        running = cluster.pool.agents[cluster.head].ask(
            "jobs.run",
            folder=folder,
            command=launch.command(program) if launch.command else command,
            machinefile=self.hostfile(slots),
            env={**build.environment, **dict.fromkeys(launch.unset)},
        )
        limits = [cluster.seconds(seconds + slack) for seconds in (job.starting, job.quiet, MEETING_SECONDS)]
        watched = Watcher(cluster, job, slots, running, limits, cancel).wait()
        for host in watched.lost:
            cluster.give_up(host)
        ended: dict[str, Any] = {"code": None, "output": "", "marks": []}
        if cluster.head in cluster.facts:
            cluster.client.ask_head("jobs.stop")
            ended = cluster.client.answers("jobs.run", {cluster.head: running}, within=10)[cluster.head]
        collected = cluster.client.ask("jobs.collect", within=6, folder=folder, marks=ended["marks"])
        if cancel.is_set():
            raise Cancelled
        result = self._result(job, slots, ended, collected, watched.hung)
        if result.ending != "done" or watched.lost:
            result.findings = list(lost_or_frozen_hosts(job.name, watched.lost, watched.frozen))
        return result

    def mpiexec(self, slots: Mapping[str, int], machinefile: str, variables: Collection[str]) -> list[str]:
        """The command that starts Python once for each rank, and passes these variables on."""
        build = self.cluster.survey.build
        launcher = build.require_known_launcher()
        flags = [*launcher.flags(variables), launcher.hostfile_flag, machinefile, "-n", str(sum(slots.values()))]
        return [build.mpiexec, *flags, build.python]

    def shell_on(self, host: str, script: str) -> list[str]:
        """The command with which the head runs a shell script on a host."""
        cluster = self.cluster
        if host == cluster.head:
            return ["sh", "-c", script]
        if prefix := cluster.hosts[host].prefix:
            return [*prefix, "sh", "-c", script]
        user = f"{cluster.hosts[host].ssh_user}@" if host in cluster.other_users else ""
        return [*ssh_command(cluster.seconds(10)), user + cluster.survey.names[host], shlex.join(["sh", "-c", script])]

    def _over_ssh(self, slots: Mapping[str, int], program: list[str]) -> list[str]:
        """What takes mpiexec's place where there is no MPI."""
        build, ranks, logins = self.cluster.survey.build, itertools.count(), []
        shared = [f"{name}={value}" for name, value in build.environment.items()]
        shared.append(f"CLUSTERPROOF_SIZE={sum(slots.values())}")
        for host, size in slots.items():
            places = [[f"CLUSTERPROOF_RANK={next(ranks)}", f"CLUSTERPROOF_LOCAL_RANK={local}"] for local in range(size)]
            commands = [["env", *shared, *place, build.python, *program] for place in places]
            logins.append(self.shell_on(host, _at_once(commands)))
        return ["sh", "-c", _at_once(logins)]

    def _addresses(self, slots: Mapping[str, int], each: int = 1) -> list[str]:
        """Free ports for each rank of a job that does not learn its peers from MPI."""
        survey = self.cluster.survey
        free = self.cluster.client.ask(
            "network.free_ports", slots, each=lambda h: {"count": each * slots[h], "ports": survey.build.rank_ports(h)}
        )
        return [f"{survey.addresses[host] or survey.names[host]}:{port}" for host in slots for port in free[host]]

    def close(self) -> None:
        self.cluster.pool.close()

    def _gpus_asked(self, host: str) -> int:
        asked = self.cluster.options.gpus
        return self.cluster.hosts[host].gpus if asked is None else asked

    def _place(self, job: JobSpec) -> dict[str, int]:
        """The number of ranks on each host that gets any."""
        workers = [replace(one, gpus=job.gpus.get(one.host, 0)) for one in self.workers()]
        counts = place(workers, job.per, job.size, on_gpus=bool(job.gpus), at_least=TEAM)
        return {worker.host: count for worker, count in zip(workers, counts, strict=True) if count}

    def hostfile(self, slots: Mapping[str, int]) -> str:
        cluster, launcher = self.cluster, self.cluster.survey.build.require_known_launcher()
        users = {host: cluster.hosts[host].ssh_user for host in cluster.other_users}
        names = cluster.survey.names
        return "".join(f"{launcher.hostfile_line(names[host], n, users.get(host))}\n" for host, n in slots.items())

    def _result(
        self, job: JobSpec, slots: Mapping[str, int], ended: Any, collected: Mapping[str, Any], hung: bool
    ) -> JobResult:
        records = [record for found in collected.values() for record in parse(found["records"])]
        code = ended["code"]
        reported = self.cluster.survey.build.require_known_launcher().crashes(ended["output"])
        # Ignore SIGTERM if the launcher was still running: then we sent it.
        signals = {
            one["host"]: -one["signal"] for one in KILLED.of(records) if code is not None or one["signal"] != SIGTERM
        }
        crashes = signals or {
            host: reported[name] for host, name in self.cluster.survey.names.items() if name in reported
        }
        ranks = [
            Rank(host, crashes.get(host), gpus=job.gpus_of_rank(self._gpus_asked(host)))
            for host, count in slots.items()
            for _ in range(count)
        ]
        frames = [
            f"{host} was at: {frame}"
            for host, found in collected.items()
            for stack in found["stacks"]
            for frame in re.findall(r'File "[^<].*', stack)[:1]
        ]
        ending = ending_of(ranks, records, hung=hung)
        if hung:
            reason = "hung"
        elif code or ending != "done":
            reason = "failed" if code is None else f"ended with exit code {code}"
        else:
            reason = ""
        if reason and ending == "done" and job.must_exit_cleanly:
            ending = "hung" if hung else "failed"
        return JobResult(ending, ranks, records, ended["output"], reason, list(dict.fromkeys(frames)) if hung else [])


def _at_once(commands: list[list[str]]) -> str:
    return " & ".join([*map(shlex.join, commands), "wait"])
