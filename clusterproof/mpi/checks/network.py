"""TCP between the hosts, in both directions, on the ports that MPI would use."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from clusterproof.engine import Check, Outcome
from clusterproof.mpi.cluster import ALL_PAIRS_UP_TO, Cluster
from clusterproof.mpi.compare import odd_ones
from clusterproof.report.model import Finding
from clusterproof.report.text import counted, listing
from clusterproof.rules import rule, unknown


@dataclass(frozen=True, slots=True)
class Call:
    source: str
    destination: str
    port: int
    stage: str  # ok, or where it failed: route, connect, send, or large for a stall that small packets get past
    error: str = ""

    def __str__(self) -> str:
        return f"{self.source} -> {self.destination}:{self.port}: {self.error}"


def culprits(calls: list[Call], stage: str) -> Iterator[tuple[list[str], list[Call]]]:
    """Group the calls that failed at `stage` under the hosts that explain them, and the rest under their links."""
    failed = [call for call in calls if call.stage == stage]
    failed_pairs = {(call.source, call.destination) for call in failed}
    pairs = {(call.source, call.destination) for call in calls}
    bad: set[str] = set()
    for end in (1, 0):  # a host that nobody gets through to, then one that gets through to nobody
        open_pairs = [pair for pair in pairs if pair[1 - end] not in bad or end]
        tried, lost = Counter(p[end] for p in open_pairs), Counter(p[end] for p in open_pairs if p in failed_pairs)
        bad |= {host for host, count in lost.items() if count == tried[host] and (count > 1 or len(pairs) <= 2)}
    if bad:
        yield sorted(bad), [call for call in failed if {call.source, call.destination} & bad]
    if rest := [call for call in failed if not {call.source, call.destination} & bad]:
        yield sorted({host for call in rest for host in (call.source, call.destination)}), rest


@rule("firewall-or-port-range", "unknown")
def connections_open(calls: list[Call], ports: list[int] | None, infiniband: bool) -> Iterator[Finding]:
    expected = "TCP between all hosts, " + (f"on ports {ports[0]}-{ports[1]}" if ports else "on any port")
    for hosts, failed in culprits(calls, "connect"):
        verb = "dropped" if failed[0].error == "ETIMEDOUT" else "rejected"
        way_out = (
            f"open ports {ports[0]}-{ports[1]} to them" if ports else "pin MPI's ports and open those (docs/mpi.md)"
        )
        yield Finding(
            cause="firewall-or-port-range",
            severity="warn" if infiniband else "fail",
            hosts=hosts,
            found=f"{counted(len(failed), 'connection')} to a listening port {verb}: {_pairs(failed)}"
            + (". That is harmless if the ranks use InfiniBand" if infiniband else ""),
            expected=expected,
            fix=f"On {listing(hosts)}, read `nft list ruleset` or `ufw status`. Let the others in, or {way_out}.",
            evidence=list(map(str, failed[:6])),
        )
    for stage, problem in (("route", "there is no route, or no answer to ARP"), ("send", "data does not get through")):
        for hosts, failed in culprits(calls, stage):
            yield unknown(f"{problem}: {_pairs(failed)}", expected, hosts, map(str, failed[:6]))


@rule("mtu-mismatch")
def large_packets_pass(calls: list[Call], mtus: Mapping[str, int]) -> Iterator[Finding]:
    stalls = list(culprits(calls, "large"))
    for hosts, failed in stalls:
        yield Finding(
            cause="mtu-mismatch",
            hosts=hosts,
            found=f"small packets pass and full-sized ones are lost: {_pairs(failed)}",
            expected="one MTU along each path, the switch included",
            fix=f"Raise the MTU of the switch port of {listing(hosts)}, or on each host: ip link set NIC mtu 1500",
            evidence=[f"{host}: MTU {mtus[host]}" for host in hosts[:6]],
        )
    usual, odd = odd_ones(mtus)
    if odd and not stalls:
        yield Finding(
            cause="mtu-mismatch",
            severity="warn",
            hosts=odd,
            found=f"{odd[0]} has MTU {mtus[odd[0]]}. That is harmless over TCP here: full-sized packets got through",
            expected=f"MTU {usual}, as on the other hosts",
            fix=f"On {listing(odd)}: ip link set dev NIC mtu {usual}",
        )


def _pairs(calls: list[Call]) -> str:
    return listing(list(dict.fromkeys(f"{call.source} to {call.destination}" for call in calls)), 4)


def check(cluster: Cluster) -> Outcome:
    cluster.require_head(and_another=True)
    build, addresses = cluster.build, cluster.addresses
    if isolated := [host for host, address in addresses.items() if address is None]:
        return Outcome("no network", [unknown(f"{listing(isolated)} has only loopback", "an IPv4 address", isolated)])

    def listener(host: str, ports: list[int] | None) -> dict[str, object]:
        return {"address": addresses[host], "ports": ports, "greeting": f"{cluster.folder} {host}"}

    opened = cluster.ask("network.listen", each=lambda host: listener(host, build.rank_ports(host)))
    ports = {host: [port] for host, port in opened.items()}
    ports[cluster.head].append(cluster.ask_head("network.listen", **listener(cluster.head, build.launcher_ports())))
    launcher = (cluster.head, ports[cluster.head][-1])
    planned = {host: [(peer, port) for peer in cluster.peers(host) for port in ports[peer]] for host in addresses}
    results = cluster.ask(
        "network.dial",
        seconds=cluster.seconds(4),
        each=lambda host: {"calls": [listener(peer, None) | {"port": port} for peer, port in planned[host]]},
    )
    cluster.ask("network.stop_listening")
    calls = [
        Call(host, peer, port, **(result or {"stage": "send", "error": "ETIMEDOUT"}))
        for host in planned
        for (peer, port), result in zip(planned[host], results[host], strict=True)
    ]
    # The launcher is called back over TCP even where the ranks use InfiniBand.
    called_back = all(call.stage == "ok" for call in calls if (call.destination, call.port) == launcher)
    infiniband = called_back and all(facts["infiniband"] for facts in cluster.facts.values())
    findings = [
        *connections_open(calls, build.rank_ports(cluster.head), infiniband),
        *large_packets_pass(calls, {host: cluster.interface(host)["mtu"] for host in addresses}),
    ]
    sampled = len(addresses) > ALL_PAIRS_UP_TO
    summary = f"{sum(call.stage == 'ok' for call in calls)} of {counted(len(calls), 'connection')} carried data"
    return Outcome(summary + " (a sample of the pairs)" * sampled, findings, {"sampled": sampled})


CHECK = Check(
    "mpi.network",
    "Connecting every pair of hosts",
    check,
    deadline=90,
    after=("mpi.names",),
    applies=Cluster.has_several_hosts,
)
