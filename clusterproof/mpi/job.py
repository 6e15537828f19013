"""Running one of the programs under the site's launcher."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from clusterproof.bundle import Record, of_kind, records
from clusterproof.mpi.cluster import Cluster
from clusterproof.report.model import Finding
from clusterproof.report.text import counted, listing
from clusterproof.rules import excerpt, rule, unknown

_CRASH = re.compile(r"RUNNING AT (\S+)\n=\s+EXIT CODE: (?!(?:9|15|1)\n)")


@dataclass
class Job:
    program: str
    slots: Mapping[str, int]
    code: int | None  # None: it hung and was ended
    records: list[Record] = field(default_factory=list)
    output: str = ""
    stacks: Mapping[str, list[str]] = field(default_factory=dict)
    last_word: str = "done"  # the kind of record with which a rank ends
    crashed: Sequence[str] = ()  # hosts on which the launcher saw a rank die, other than by its own hand

    @property
    def size(self) -> int:
        return sum(self.slots.values())

    @property
    def finished(self) -> bool:
        return len(of_kind(self.last_word, self.records)) >= self.size

    @property
    def summary(self) -> str:
        return f"{counted(self.size, 'rank')} on {counted(len(self.slots), 'host')}"


def launch(
    cluster: Cluster,
    program: str,
    arguments: Sequence[str] = (),
    *,
    slots: Mapping[str, int] | None = None,
    quiet: float = 15,
    starting: float | None = None,
    cwd: str | None = None,
    environments: Mapping[str, Mapping[str, str | None]] | None = None,
) -> Job:
    """Run on `slots`, by default one a host. It is a hang when the head's ranks report nothing for `quiet` seconds."""
    build, folder = cluster.build, cluster.folder
    slots = slots or dict.fromkeys(cluster.hosts, 1)
    # Ranks that share a core take turns, and many hosts take a while to log in to.
    crowding = max(count / cluster.facts[host]["cpus"] for host, count in slots.items())
    quiet += crowding + len(slots) / 2
    bundle = cluster.programs(with_data=program == "training")
    cluster.ask(
        "jobs.prepare",
        folder=folder,
        each=lambda host: {"environment": {"CLUSTERPROOF_HOST": host, **(environments or {}).get(host, {})}},
    )
    if build.launcher == "open-mpi":
        machinefile = "".join(f"{cluster.names[host]} slots={count}\n" for host, count in slots.items())
        exported = [word for name in build.environment if not name.startswith("OMPI_") for word in ("-x", name)]
        flags = ["--allow-run-as-root", "--bind-to", "none", *exported, "--hostfile"]
    else:
        users = {host: f" user={cluster.hosts[host].ssh_user}" for host in cluster.other_users}
        machinefile = "".join(f"{cluster.names[host]}:{count}{users.get(host, '')}\n" for host, count in slots.items())
        flags = ["-f"]
    size = str(sum(slots.values()))
    result = cluster.ask_head(
        "jobs.run",
        within=24 * 3600,  # the agent watches for a hang, and the check has its deadline
        folder=folder,
        command=[build.mpiexec, *flags, f"{folder}/machinefile", "-n", size, build.python, bundle, program, *arguments],
        machinefile=machinefile,
        cwd=cwd or folder,
        env=build.environment,
        quiet=cluster.seconds(quiet),
        starting=cluster.seconds(max(quiet, starting or 0)),
    )
    left = cluster.ask("jobs.collect", within=6, folder=folder, marks=result["marks"])
    return Job(
        program,
        slots,
        result["code"],
        [record for host in left.values() for record in records(host["records"])],
        result["output"],
        {host: found["stacks"] for host, found in left.items()},
        "training" if program == "training" else "done",
        [host for host in slots if cluster.names[host] in _CRASH.findall(result["output"])],
    )


@rule("unknown")
def ran_to_the_end(job: Job) -> Iterator[Finding]:
    """The probes before it found nothing, so a job that fails all the same is reported as what it is: unexplained."""
    expected = f"{job.program} to finish on {job.summary}"
    if job.finished:
        if job.code != 0:
            ending = "hung" if job.code is None else f"exited with {job.code}"
            late = unknown(f"every rank finished, then the launcher {ending}", expected, (), excerpt(job.output))
            yield late.model_copy(update={"severity": "warn"})
        return
    stages = of_kind("progress", job.records)
    stage = f" at: {stages[-1]['stage']}" if len({r["pid"] for r in stages}) == 1 else ""
    errors = of_kind("exception", job.records)
    silent = [host for host in job.slots if all(record["host"] != host for record in job.records)]
    found = (
        f"{job.program} hung{stage}" if job.code is None else f"{job.program} ended with exit code {job.code}{stage}"
    )
    hosts = list(job.slots)
    if errors:
        hosts = list(dict.fromkeys(error["host"] for error in errors))
        found += f"; on {hosts[0]}: {errors[0]['error'].splitlines()[0][:300]}"
    elif crashed := [host for host in job.slots if host in job.crashed]:
        hosts = crashed
        found += f"; a rank crashed on {listing(crashed)}"
    elif job.program in ("hello", "world") and 0 < len(silent) < len(job.slots):
        hosts = silent
        found += f"; no rank started on {listing(silent)}"
    places = [
        f"{host} stood at: {frame}"
        for host, stacks in job.stacks.items()
        for stack in stacks
        for frame in re.findall(r'File "[^<].*', stack)[:1]
    ]
    evidence = list(dict.fromkeys(places))[:6] if job.code is None else []
    yield unknown(found, expected, hosts, evidence + excerpt(job.output))


@rule("unknown")
def data_arrived_whole(emitted: list[Record]) -> Iterator[Finding]:
    if wrong := of_kind("mismatch", emitted):
        lines = [
            f"{one['operation']} of {one['bytes']:,} bytes: rank {one['rank']} on {one['host']} got "
            f"{one['got']!r} for element {one['element']:,}, not {one['expected']!r}"
            for one in wrong
        ]
        hosts = dict.fromkeys(one["host"] for one in wrong)
        yield unknown(
            f"wrong data arrived in {counted(len(wrong), 'call')}", "every element as it was sent", hosts, lines[:6]
        )
