"""Starts a job as the manual tells the user to: `ssh HEAD mpiexec -f SHARE/machinefile python ...`.

Our other jobs log in through su and use their own paths and host file, so they can pass where this one fails.
"""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from clusterproof.diagnose.endings import findings_of, points_at_hosts
from clusterproof.hosts.machinefile import parse_machinefile
from clusterproof.launch import JobSpec
from clusterproof.programs.probes.agent.network import ssh_command
from clusterproof.programs.probes.agent.origins import Line
from clusterproof.programs.probes.world import MEMBER, ONCE_A_HOST
from clusterproof.report.findings import rule
from clusterproof.report.model import Finding
from clusterproof.report.text import listing
from clusterproof.targets.mpi.checks.world import a_cpu_for_each_rank, one_world, run_world
from clusterproof.targets.mpi.cluster import Cluster
from clusterproof.targets.mpi.diagnosis.origins import line_adding, where
from clusterproof.targets.mpi.diagnosis.refusals import from_the_head
from clusterproof.targets.mpi.diagnosis.traits import differences
from clusterproof.targets.mpi.launch.runner import Launch, MpiRunner
from clusterproof.targets.mpi.measured import Allocation
from clusterproof.validation.engine import Check, NotChecked, Outcome, Skip
from clusterproof.validation.target import Validation


@rule("launcher-not-on-path")
def names_are_found(
    head: str, found: Mapping[str, str | None], right: Mapping[str, str], path: str
) -> Iterator[Finding]:
    """`found` is where the user's PATH finds each program, and `right` is the file with which MPI works."""
    if missing := [name for name, file in found.items() if not file]:
        yield Finding(
            cause="launcher-not-on-path",
            hosts=[head],
            found=f"`ssh {head} {missing[0]}` fails for the MPI user: its PATH has no {' and no '.join(missing)}",
            expected=listing([right[name] for name in missing]),
            fix=f"On {head}, set PATH at the top of the user's ~/.bashrc, above the line that returns in a "
            "non-interactive shell.",
            evidence=[f"PATH={path}"],
        )


@rule("python-env-differs", "launcher-library-mismatch")
def names_mean_the_same(
    head: str, found: Mapping[str, str], right: Mapping[str, str], lines: Sequence[Line], evidence: list[str]
) -> Iterator[Finding]:
    """For a job that failed as typed: report a program that PATH finds elsewhere. `lines` are those of the login."""
    for name in [name for name in found if PurePosixPath(found[name]).parent != PurePosixPath(right[name]).parent][-1:]:
        folder = str(PurePosixPath(found[name]).parent)
        line = line_adding(folder, lines)
        yield Finding(
            cause="python-env-differs" if "python" in name else "launcher-library-mismatch",
            hosts=[head],
            found=f"in the job's shell on {head}, `{name}` is {found[name]}, and the job fails with it"
            + (f". {where(line)} puts {folder} first on PATH" if line else ""),
            expected=f"{right[name]}, with which the same ranks pass",
            fix=f"On {head}, move {where(line) if line else f'the line that adds {folder}'} below the test for an "
            f"interactive shell, or start jobs with {right[name]}.",
            evidence=evidence,
            repair_hosts=[],
        )


def check(validation: Validation[MpiRunner]) -> Outcome:
    cluster, options = validation.runner.cluster, validation.options
    if not _applies(validation):
        raise Skip("the other checks have used the user's own login")
    if (allocation := cluster.measured[Allocation]).busy or allocation.cpus:
        raise NotChecked("the machinefile has more than Slurm gave this validation", list(allocation.busy))
    head, build, machinefile = cluster.head, cluster.survey.build, f"{cluster.survey.share}/machinefile"
    name, seconds = cluster.survey.names[head], cluster.seconds(6)
    (error,) = cluster.client.ask_head("network.ssh", names=[name], seconds=seconds)
    if error:
        return Outcome(f"the MPI user cannot log in to {head}", from_the_head(cluster, {head: error}))
    mpiexec, python = options.mpiexec or "mpiexec", options.python or "python"
    login = cluster.client.ask_head("software.by_ssh", name=name, programs=[mpiexec, python], seconds=seconds)
    right = {mpiexec: build.mpiexec, python: build.python}
    if findings := list(names_are_found(head, login["found"], right, login["variables"].get("PATH", ""))):
        return Outcome("the MPI user's shell cannot start a job", findings)

    words = [mpiexec, build.require_known_launcher().hostfile_flag, machinefile, python]
    typed, slots = f"ssh {name} {shlex.join(words)}", _slots_in(cluster, machinefile)
    packages = [
        re.split(r"[^\w.-]", one)[0]
        for one in cluster.host_list.settings["packages"]
        if re.match(r"[\w.-]+($|[ \[<>=!~@;])", one)
    ]
    job = JobSpec(
        "world", [ONCE_A_HOST, *packages], f"`{typed} ...`", reports_at_start=True, starting=40 if packages else 10
    )
    launch = Launch(slots, command=lambda program: [*ssh_command(seconds), name, shlex.join([*words, *program])])
    job, result = run_world(validation, job, launch)
    findings = list(one_world(MEMBER.of(result.records), slots, build.library)) or findings_of(job, result)
    if failures := [finding for finding in findings if finding.severity == "fail"]:
        lines = cluster.client.ask_head("origins.start_up", seconds=seconds)["lines"]
        if others := list(names_mean_the_same(head, login["found"], right, lines, failures[0].evidence[:4])):
            return Outcome(f"{typed}: {result.summary}", others)
    for finding in failures:
        if packages and re.search(r"(Import|NotFound)Error", finding.found):
            finding.cause, finding.fix = "python-env-differs", f"Install the package again on {listing(finding.hosts)}."
        elif not points_at_hosts(result):  # the same ranks passed before, so this way of starting them is at fault
            routes = {"ssh": {**login["variables"], **login["found"]}, "su": {**build.environment, **right}}
            differing = [line.replace("elsewhere", "in a login shell") for line in differences(routes, "ssh", ["su"])]
            finding.hosts = [head]
            finding.evidence = [*(f"by ssh, {line}" for line in differing[:4]), *finding.evidence]
            finding.found += ". The same ranks pass from a login shell"
            finding.fix += f" Compare the MPI user's ~/.bashrc on {head} with its ~/.profile."
    changed = {host: count for host, count in slots.items() if host in cluster.facts and count > cluster.slots(host)}
    findings += a_cpu_for_each_rank(changed, {host: facts["cpus"] for host, facts in cluster.facts.items()})
    return Outcome(f"{typed}: {result.summary}", findings)


def _slots_in(cluster: Cluster, path: str) -> dict[str, int]:
    """Each host's slots in the machinefile. mpi.hostfile has checked that it is readable and lists only our hosts."""
    hosts = {name.lower(): host for host, name in cluster.survey.names.items()}
    listed = parse_machinefile(cluster.client.ask_head("software.read", path=path).encode("latin-1"), path)
    return {hosts[one.name.lower()]: one.slots or 1 for one in listed.hosts}


def _applies(validation: Validation[MpiRunner]) -> bool:
    return validation.runner.cluster.has_roles


CHECK = Check(
    "mpi.job",
    "Starting a job as its user would",
    check,
    deadline=300,
    needs=("mpi.world",),
    unless=("mpi.share",),
    applies=_applies,
)
