"""Whether the pods of a TensorFlow job can find each other."""

import ipaddress
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from clusterproof.programs.platforms.pod.records import Peers
from clusterproof.report.findings import rule
from clusterproof.report.model import Finding
from clusterproof.report.text import listing


@rule("workers-never-meet")
def workers_meet(workers: list[Peers]) -> Iterator[Finding]:
    """Check that one job's workers can reach each other. Only the first problem is reported."""
    tasks = Counter(worker["own"] for worker in workers)
    same = "Give every worker the same `cluster` in TF_CONFIG, and a `task` of its own from that list."
    if faulty := [worker for worker in workers if worker["invalid"]]:
        yield _cannot_meet(faulty, f"TF_CONFIG names no task of its cluster ({faulty[0]['invalid']})", same)
    elif len({tuple(worker["addresses"]) for worker in workers}) > 1:
        yield _cannot_meet(workers, "TF_CONFIG lists different workers", same)
    elif faulty := [worker for worker in workers if tasks[worker["own"]] > 1]:
        yield _cannot_meet(faulty, f"TF_CONFIG gives the same task, {faulty[0]['own']}", same)
    elif faulty := [worker for worker in workers if worker["errors"]]:
        errors = [f"{one['pod']} -> {peer}: {error}" for one in faulty for peer, error in one["errors"].items()]
        if any("does not resolve" in error for error in errors):
            fix = "Give the workers a headless Service whose selector matches them, with `publishNotReadyAddresses: "
            fix += "true`, and check that the cluster's DNS answers."
        else:
            fix = "Start every worker in the list. Let them reach each other in any NetworkPolicy, and keep them out "
            fix += "of a service mesh."
        yield _cannot_meet(faulty, "a peer cannot be reached", fix, errors[:8])
    elif faulty := [worker for worker in workers if worker["proxy"] and _proxied(worker)]:
        fix = "Add the workers' names to `no_grpc_proxy` (or to `no_proxy`, in lower case)."
        yield _cannot_meet(
            faulty, f"gRPC sends traffic for {_proxied(faulty[0])[0]} to the proxy in {faulty[0]['proxy']}", fix
        )


def _proxied(worker: Peers) -> list[str]:
    """The peers that gRPC would reach through the proxy. It exempts hosts by name suffix or by network."""

    def exempts(entry: str, host: str) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
        return host.lower().endswith(entry.lower())

    entries = worker["no_proxy"].replace(",", " ").split()
    peers = [address.rpartition(":")[0] for address in worker["addresses"] if address != worker["own"]]
    return [host for host in peers if not any(exempts(entry, host) for entry in entries)]


def _cannot_meet(workers: list[Peers], found: str, fix: str, evidence: list[str] | None = None) -> Finding:
    return Finding(
        cause="workers-never-meet",
        hosts=list(dict.fromkeys(worker["host"] for worker in workers)),
        found=f"in {listing([worker['pod'] for worker in workers])}, {found}",
        expected="workers that share one list, hold one place in it each, and reach each other directly",
        fix=fix,
        evidence=evidence or [],
    )
