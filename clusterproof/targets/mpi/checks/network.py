"""TCP between the hosts, in both directions, on the ports that MPI would use."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from clusterproof.common.compare import grouped
from clusterproof.launch import ALL_PAIRS_UP_TO
from clusterproof.programs.runtime.tools import AT_ONCE
from clusterproof.report.findings import rule, unknown
from clusterproof.report.model import Finding
from clusterproof.report.text import counted, listing
from clusterproof.targets.mpi.cluster import Cluster
from clusterproof.targets.mpi.measured import Ports
from clusterproof.validation.checks.network.paths import Call, connections_open, large_packets_pass
from clusterproof.validation.engine import Check, Outcome


@rule("firewall-or-port-range")
def members_may_connect(firewalled: list[str], ending: Finding, output: str) -> Iterator[Finding]:
    """Blame the firewall for a user's job that hung or could not connect.

    `firewalled` lists the hosts whose firewall opens only MPI's ports. `ending` is how the job failed.
    """
    text = "\n".join([ending.found, *ending.evidence, output])
    waited = (
        ending.cause in ("workers-never-meet", "time-limit-reached", "collective-timed-out") or " hung" in ending.found
    )
    if firewalled and (waited or re.search(r"(?i)connection ?(refused|timed out)|connectFullMesh", text)):
        yield Finding(
            cause="firewall-or-port-range",
            hosts=firewalled,
            found=f"{ending.found.rstrip('.')}. The firewall on {listing(firewalled)} opens only MPI's ports",
            expected="any port open between members, as PyTorch, Dask and Ray need",
            fix="Set mpi_firewall_trust_members=true in the inventory, and run site.yml.",
            evidence=ending.evidence,
        )


@rule("route-missing")
def routes_lead_to_peers(routes: Mapping[tuple[str, str], str], interfaces: Mapping[str, str]) -> Iterator[Finding]:
    """`routes` are those of the pairs that cannot connect, in both directions. `interfaces` have the MPI addresses."""
    odd = {pair: route for pair, route in routes.items() if _is_odd(route, routes[pair[::-1]], interfaces[pair[0]])}
    for host, pairs in grouped({pair: pair[0] for pair in odd}).items():
        route = odd[pairs[0]]
        removal = "ip neighbour del ADDRESS dev NIC" if "PERMANENT" in route else f"ip route del {route.split()[0]}"
        yield Finding(
            cause="route-missing",
            hosts=[host],
            found=f"{host} sends to {listing([peer for _, peer in pairs])} by the wrong route: `{route}`",
            expected=f"a route through {interfaces[host]}, like the peer's own",
            fix=f"On {host}, correct the netmask of {interfaces[host]}, or add the route to the cluster's network."
            if route.startswith("default")
            else f"On {host}: {removal}. Then change what added it, such as a VPN or a Docker network.",
        )


def _is_odd(route: str, back: str, interface: str) -> bool:
    is_detour = " via " in route and bool(back) and " via " not in back
    return bool(route) and (f" dev {interface} " not in f"{route} " or is_detour or "PERMANENT" in route)


def _routes_between(cluster: Cluster, calls: list[Call]) -> dict[tuple[str, str], str]:
    failed = {(call.source, call.destination) for call in calls if call.stage in ("connect", "route")}
    peers = grouped({pair: pair[0] for pair in failed | {(to, source) for source, to in failed}})
    addresses = cluster.survey.addresses
    found = cluster.client.ask(
        "network.routes", peers, each=lambda h: {"addresses": [addresses[to] for _, to in peers[h]]}
    )
    return {pair: route for host in peers for pair, route in zip(peers[host], found[host], strict=True)}


def check(cluster: Cluster) -> Outcome:
    cluster.require_head(and_another=True)
    build, addresses = cluster.survey.build, cluster.survey.addresses
    if isolated := [host for host, address in addresses.items() if address is None]:
        return Outcome("no network", [unknown(f"{listing(isolated)} has only loopback", "an IPv4 address", isolated)])

    def listener(host: str, ports: list[int] | None) -> dict[str, object]:
        return {"address": addresses[host], "ports": ports, "greeting": f"{cluster.pool.folder} {host}"}

    opened = cluster.client.ask("network.listen", each=lambda host: listener(host, build.rank_ports(host)))
    ports = {host: [port] for host, port in opened.items()}
    ports[cluster.head].append(
        cluster.client.ask_head("network.listen", **listener(cluster.head, build.launcher_ports()))
    )
    ranges = {host: build.rank_ports(host) for host in opened}
    exhausted = [host for host, span in ranges.items() if span and not span[0] <= opened[host] <= span[1]]
    launcher = (cluster.head, ports[cluster.head][-1])
    planned = {host: [(peer, port) for peer in cluster.peers(host) for port in ports[peer]] for host in addresses}
    results: dict[str, list[Any]] = {}
    for start in range(0, len(planned), AT_ONCE):  # in batches, since every host calls the head
        results |= cluster.client.ask(
            "network.dial",
            list(planned)[start : start + AT_ONCE],
            within=18 * (cluster.batches + 1),
            seconds=cluster.seconds(4),
            each=lambda host: {"calls": [listener(peer, None) | {"port": port} for peer, port in planned[host]]},
        )
    cluster.client.ask("network.stop_listening")
    calls = [
        Call(host, peer, port, **(result or {"stage": "send", "error": "ETIMEDOUT"}))
        for host in planned
        for (peer, port), result in zip(planned[host], results[host], strict=True)
    ]
    # Workers connect to the launcher over TCP even where the ranks use InfiniBand.
    called_back = all(call.stage == "ok" for call in calls if (call.destination, call.port) == launcher)
    infiniband = called_back and all(facts["infiniband"] for facts in cluster.facts.values())
    routes = _routes_between(cluster, calls)
    detours = list(routes_lead_to_peers(routes, {host: cluster.survey.interface(host)["name"] for host in addresses}))
    misrouted = {host for finding in detours for host in finding.hosts}
    unexplained = [call for call in calls if call.stage == "ok" or not {call.source, call.destination} & misrouted]
    findings = [
        *detours,
        *connections_open(unexplained, build.rank_ports(cluster.head), infiniband),
        *large_packets_pass(calls, {host: cluster.survey.interface(host)["mtu"] for host in addresses}),
    ]
    sampled = len(addresses) > ALL_PAIRS_UP_TO
    summary = f"{sum(call.stage == 'ok' for call in calls)} of {counted(len(calls), 'connection')} carried data"
    if exhausted:
        summary += f"; all of MPI's ports are taken on {listing(exhausted)}, so jobs will start late"
    if any(facts["firewall_limits_members"] for facts in cluster.facts.values()):
        summary += "; the firewall opens only MPI's ports, so Dask and Ray need mpi_firewall_trust_members"
    if sampled:
        summary += " (a sample of the pairs)"
    return Outcome(summary, findings, {"sampled": sampled}, measured=Ports(exhausted))


CHECK = Check(
    "mpi.network",
    "Connecting every pair of hosts",
    check,
    deadline=90,
    after=("mpi.names",),
    applies=Cluster.has_several_hosts,
)
