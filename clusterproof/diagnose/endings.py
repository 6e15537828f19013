"""Turns the way a job ended into findings, in the same way for every runner."""

import re
from collections.abc import Iterable, Iterator
from itertools import permutations
from signal import Signals

from clusterproof.common.compare import culprits, grouped, in_common
from clusterproof.diagnose.blame import (
    error_text,
    first_errors,
    in_its_own_words,
    is_secondary,
    rank_name,
    user_code_succeeded,
    without_tracebacks,
)
from clusterproof.diagnose.matching import suspects
from clusterproof.diagnose.origin import origins_of
from clusterproof.diagnose.reading import ECHO
from clusterproof.launch import JobResult, JobSpec
from clusterproof.programs.probes.patterns import MISMATCH
from clusterproof.programs.runtime.records import FINISHED, PROGRESS, RAISED, UNREACHABLE, Record
from clusterproof.programs.supervisor.attempt import CUT_OFF
from clusterproof.report.findings import excerpt, rule, unknown
from clusterproof.report.model import Finding
from clusterproof.report.text import counted, listing

_EXTERNAL_SIGNAL_FIXES = {
    Signals.SIGKILL: "read `journalctl -k | grep -i oom`: most often memory ran out. Else see `ulimit -t`",
    Signals.SIGTERM: "look for what ends processes there, such as earlyoom, a cron job or a shutdown",
    Signals.SIGHUP: "look for what ends login sessions there, such as logind's KillUserProcesses",
    Signals.SIGXCPU: "lift the limit on CPU time (`ulimit -t`, /etc/security/limits.d)",
    Signals.SIGXFSZ: "lift the limit on a file's size (`ulimit -f`, /etc/security/limits.d)",
}
_JOINING_FIXES = {
    "tensorflow": "TensorFlow uses gRPC, which obeys http_proxy and grpc_proxy: put the workers' addresses in "
    "no_proxy. Check too that all have the same version of TensorFlow.",
    "torch": "Gloo listens where each host's own name leads. If peers cannot reach that address, name the right "
    "interface in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. Check too that all have the same version of PyTorch.",
}


def findings_of(job: JobSpec, result: JobResult) -> list[Finding]:
    """All findings for a job. Any ending other than `done` gives a failure."""
    wrong_data = list(data_arrived_intact(result.records))
    if result.ending == "done":
        return [*wrong_data, *result.findings, *exited_cleanly(job, result)]
    # Use the first explanation that gives any findings.
    found = (
        result.findings
        or list(ranks_met(job, result))
        or list(none_was_killed(job, result))
        or list(known_cause(job, result))
        or list(user_code_succeeded(job, result))
        or list(ran_to_the_end(job, result))
    )
    return [*wrong_data, *(finding.model_copy(update={"severity": "fail"}) for finding in found)]


def hosts_of(records: Iterable[Record]) -> list[str]:
    return sorted({record["host"] for record in records})


@rule("rank-killed")
def none_was_killed(job: JobSpec, result: JobResult) -> Iterator[Finding]:
    """Report ranks killed by an external signal. Runs before known_cause, because the others' errors are secondary."""
    errors = first_errors(result)
    signals = {one["host"]: one.get("signal", 0) for one in errors} or {
        one.host: -(one.code or 0) for one in result.ranks
    }
    killed = {host: Signals(number) for host, number in signals.items() if number in _EXTERNAL_SIGNAL_FIXES}
    for number, hosts in grouped(dict(sorted(killed.items()))).items():
        yield Finding(
            cause="rank-killed",
            hosts=hosts,
            found=f"{rank_name(errors)} of {job.name} on {listing(hosts)} was ended by {number.name}",
            expected="every rank to reach its end",
            fix=f"On {listing(hosts)}, {_EXTERNAL_SIGNAL_FIXES[number]}.",
        )


def known_cause(job: JobSpec, result: JobResult) -> Iterator[Finding]:
    """Report the cause whose unique signature appears in the first exception, or else in the output."""
    raised, failing = RAISED.of(result.records), _failing_hosts(job, result)
    # An MPI error that looks secondary may be the real cause, so those exceptions are searched too.
    first = first_errors(result)
    texts = [(error_text(one), [one["host"]]) for one in [*first, *(one for one in raised if is_secondary(one))]]
    # A user's job logs warnings and errors that it survives, so only its exception is searched.
    if not (job.runs_user_code and first and first[0].get("exception")):
        texts += [(rank.output, [rank.host]) for rank in result.ranks if rank.host in failing]
        texts.append((result.output, failing))
        if job.runs_user_code and first:
            texts = [(without_tracebacks(text), hosts) for text, hosts in texts]
    # Without a GPU, a healthy TensorFlow says that it finds none.
    harmless = () if any(rank.gpus for rank in result.ranks) else ("tensorflow-sees-no-gpu",)
    named = [(next(iter(suspects([text], harmless)), None), hosts) for text, hosts in texts]
    certain = [(suspect, hosts) for suspect, hosts in named if suspect and suspect.weight == 3]
    if certain:
        best, _ = certain[0]
        blamed = {host for suspect, hosts in certain if suspect.cause is best.cause for host in hosts}
        # A host can log the cause while a peer is the first to crash. UCX and Open MPI tag lines with [host:pid].
        tagged = set(re.findall(r"\[([\w.-]+):\d+ *[]:]", "\n".join(best.lines))) & set(result.hosts)
        advice = best.advice([one for one in origins_of("\n".join(text for text, _ in texts)) if one == "torch"])
        yield Finding(
            cause=best.cause.id,
            hosts=sorted(tagged if tagged and not tagged & blamed else blamed),
            found=f"{_describe_ending(job, result)}. {advice.summary}",
            expected=advice.expected,
            fix=advice.fix,
            evidence=[line[:300] for line in best.lines],
        )


@rule("workers-never-meet")
def ranks_met(job: JobSpec, result: JobResult) -> Iterator[Finding]:
    """Report ranks that could not connect to each other.

    A host that reaches no peer, or that no peer reaches, is blamed alone. Otherwise both ends of the link are blamed.
    """
    if result.ending != "hung" and not any(one["error"] == CUT_OFF for one in RAISED.of(result.records)):
        return
    latest = {one["rank"]: one for one in UNREACHABLE.of(result.records)}.values()
    owners = {one["address"]: one["host"] for one in latest}
    failures = [(one["host"], address, error) for one in latest for address, error in one["errors"].items()]
    stages = {(one["host"], one["pid"]): one for one in PROGRESS.of(result.records)}.values()
    if failures:
        tried = set(permutations({*owners.values()}, 2))
        failed = {(host, owners.get(address, host)) for host, address, _ in failures}
        blamed = {host for hosts, _ in culprits(tried, failed) for host in hosts}
        lines = [f"{host} cannot connect to {owners.get(at, 'its peer')} at {at}: {why}" for host, at, why in failures]
        unresolved = any("does not resolve" in why for _, _, why in failures)
        yield Finding(
            cause="workers-never-meet",
            hosts=sorted(blamed),
            found=lines[0],
            expected="TCP between all workers, on any port",
            fix="Check that the cluster's DNS answers, and that the workers can reach it."
            if unresolved
            else "Allow all traffic between the workers, in the firewall, the security group or any NetworkPolicy.",
            evidence=lines[1:12],
        )
    elif len(joining := [one["team"] for one in stages if "team" in one]) == len(result.ranks) > 1:
        yield Finding(
            cause="workers-never-meet",
            hosts=result.hosts,
            found="the workers started, and were still waiting for each other at the deadline",
            expected="workers that join at once, since plain TCP between them works",
            fix=_JOINING_FIXES[joining[0]],
            evidence=excerpt(result.ranks[0].output),
        )


@rule("unknown")
def ran_to_the_end(job: JobSpec, result: JobResult) -> Iterator[Finding]:
    """Report a failed job that no other rule explains, with the cause `unknown`."""
    if result.ending != "done":
        failing = _failing_hosts(job, result)
        expected = f"{job.name} to finish on {result.summary if result.ranks else 'every worker'}"
        if result.ending == "hung":
            expected += ", and to report progress meanwhile; on a slow cluster, raise --patience"
        evidence = result.places[:6] + _last_output(result, failing)
        yield unknown(_describe_ending(job, result), expected, failing, evidence)


@rule("unknown")
def exited_cleanly(job: JobSpec, result: JobResult) -> Iterator[Finding]:
    """Warn if every rank finished but the job then hung or exited with an error."""
    if result.reason:
        found = f"every rank of {job.name} finished, then the job {result.reason}"
        late = unknown(found, "a job that ends when its ranks do", (), _last_output(result, result.hosts))
        yield late.model_copy(update={"severity": "warn"})


@rule("data-corrupted")
def data_arrived_intact(emitted: list[Record]) -> Iterator[Finding]:
    if wrong := MISMATCH.of(emitted):
        lines = [
            f"{one['operation']} of {one['bytes']:,} bytes: rank {one['rank']} on {one['host']} got "
            f"{one['got']!r} for element {one['element']:,}, not {one['expected']!r}"
            for one in wrong
        ]
        sent = [(one["host"], one["sender"]) for one in wrong if one["sender"]]
        hosts = in_common(sent) if sent else hosts_of(wrong)
        yield Finding(
            cause="data-corrupted",
            hosts=hosts,
            found=f"wrong data arrived in {counted(len(wrong), 'call')}",
            expected="every element as it was sent",
            fix=f"Do not trust this cluster's results. On {listing(hosts)}, turn the card's offloads off "
            "(ethtool -K NIC tx off rx off), look for rules that rewrite packets (nft list ruleset), "
            "and test the memory.",
            evidence=lines[:6],
        )


def points_at_hosts(result: JobResult) -> bool:
    """Whether a failure is known to have begun on some hosts and not on the others."""
    blamed = hosts_of(first_errors(result)) or [rank.host for rank in result.ranks if (rank.code or 0) < 0]
    return bool(result.findings) or 0 < len(set(blamed)) < len(result.hosts)


def _crashed(result: JobResult) -> list[str]:
    return sorted({rank.host for rank in result.ranks if rank.code and not ECHO.search(rank.output[-2000:])})


def _never_started(job: JobSpec, result: JobResult) -> list[str]:
    """The hosts that sent no record, for a program whose ranks all report immediately."""
    silent = sorted(set(result.hosts) - set(hosts_of(result.records)))
    return silent if job.reports_at_start and len(silent) < len(result.hosts) else []


def _failing_hosts(job: JobSpec, result: JobResult) -> list[str]:
    """The hosts where the failure most likely began."""
    finished = hosts_of(FINISHED.of(result.records))
    return (
        hosts_of(first_errors(result))
        or _crashed(result)
        or hosts_of(RAISED.of(result.records))
        or _never_started(job, result)
        or [host for host in result.hosts if host not in finished]
        or result.hosts
    )


def _describe_ending(job: JobSpec, result: JobResult) -> str:
    progress = PROGRESS.of(result.records)
    # Name the last stage only if all the ranks that report progress agree on it.
    stages = {(one["host"], one["pid"]): one["stage"] for one in progress}
    stage = f" at: {progress[-1]['stage']}" if len(set(stages.values())) == 1 else ""
    text = f"{job.name} {result.reason or result.ending}{stage}"
    errors = first_errors(result) or ([] if _crashed(result) else RAISED.of(result.records))
    if errors:
        rank = f"in rank {errors[0]['rank']} " if "rank" in errors[0] else ""
        return f"{text}; {rank}on {errors[0]['host']}: {in_its_own_words(errors[0]).partition(chr(10))[0]}"
    if crashed := _crashed(result):
        return f"{text}; a rank crashed on {listing(crashed)}"
    silent = _never_started(job, result)
    return f"{text}; no rank started on {listing(silent)}" if silent else text


def _last_output(result: JobResult, hosts: list[str]) -> list[str]:
    ranks = sorted(
        (rank for rank in result.ranks if rank.host in hosts and rank.output), key=lambda rank: not rank.code
    )
    output = ranks[0].output if ranks else result.output
    return excerpt("\n".join(line for line in output.splitlines() if not line.startswith("\tat ")))
