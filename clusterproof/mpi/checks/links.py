"""Latency and bandwidth of every pair of hosts."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from clusterproof.engine import Check, Outcome, Skip
from clusterproof.jobs import JobSpec
from clusterproof.jobs.validation import Validation
from clusterproof.mpi.cluster import ALL_PAIRS_UP_TO
from clusterproof.mpi.runner import MpiRunner
from clusterproof.programs.records import LINK
from clusterproof.report.model import Finding
from clusterproof.report.text import counted, listing
from clusterproof.rules import rule

QUICK_BYTES, BYTES = 2**16, 2**22
SLOW = 3  # times worse than its peers
LATENCY_FLOOR_US = 1000  # below this, a difference may be the scheduler's
SHARE_OF_NIC = 0.2
MOST_SUSPECTS = 32


@dataclass(frozen=True, slots=True)
class Link:
    hosts: tuple[str, str]
    latency_us: float
    bandwidth_mb_s: float
    spread: float = 0.0

    def __str__(self) -> str:
        return f"{' and '.join(self.hosts)}: {self.bandwidth_mb_s:,.4g} MB/s, {self.latency_us:,.0f} µs"


def typical(links: Sequence[Link]) -> Link:
    """A good link, at the upper quartile: among three hosts, one slow host already spoils the median."""
    return sorted(links, key=lambda link: link.bandwidth_mb_s)[len(links) * 3 // 4]


def is_slow(link: Link, usual: Link) -> bool:
    late = link.latency_us > max(SLOW * usual.latency_us, usual.latency_us + LATENCY_FLOOR_US)
    return late or link.bandwidth_mb_s * SLOW < usual.bandwidth_mb_s


@rule("slow-host", "slow-link")
def links_keep_up(
    links: Sequence[Link], confirmed: Sequence[Link], usual: Link, nics: Mapping[str, int | None]
) -> Iterator[Finding]:
    """`confirmed` were still slow when measured alone. `nics` are the cards' own speeds, in Mbit/s."""
    degree = Counter(host for link in links for host in link.hosts)
    slow = Counter(host for link in links if is_slow(link, usual) for host in link.hosts)
    proven = Counter(host for link in confirmed for host in link.hosts)
    hosts = [host for host in degree if proven[host] > 1 and max(slow[host], proven[host]) > 0.75 * degree[host]]
    peers = (
        f"about {usual.bandwidth_mb_s:,.4g} MB/s and {usual.latency_us:,.0f} µs, as between {listing([*usual.hosts])}"
    )
    for host in hosts:
        card = f"; its card runs at {nics[host]:,} Mbit/s" if nics[host] else ""
        yield Finding(
            cause="slow-host",
            severity="warn",
            hosts=[host],
            found=f"{host} is slow to its peers, also when measured alone{card}",
            expected=peers,
            fix=f"On {host}, check the card's speed (ethtool), its cable and switch port, `tc qdisc`, and the load.",
            evidence=[str(link) for link in confirmed if host in link.hosts][:6],
        )
    for link in (link for link in confirmed if not set(link.hosts) & set(hosts)):
        yield Finding(
            cause="slow-link",
            severity="warn",
            hosts=list(link.hosts),
            found=f"{link}, also when measured alone",
            expected=peers,
            fix="Both hosts are quick to others, so check what lies between the two: the route or a switch's uplink.",
        )
    card_speed = min((nics[host] or 0) for host in usual.hosts)
    if usual.bandwidth_mb_s * 8 < SHARE_OF_NIC * card_speed:
        yield Finding(
            cause="slow-link",
            severity="warn",
            hosts=list(degree),
            found=f"even a good link is slow: {usual}",
            expected=f"a fair part of the cards' {card_speed:,} Mbit/s",
            fix="Check the switch that all hosts share, and other traffic on it. iperf3 shows the speed without MPI.",
        )


def _measure(validation: Validation[MpiRunner], size: int, *arguments: str) -> list[Link]:
    silence = 15 if validation.options.quick else 25
    result = validation.run(JobSpec("links", ["--bytes", str(size), *arguments], starting=silence))
    hosts = result.hosts
    return [
        Link((hosts[r["ranks"][0]], hosts[r["ranks"][1]]), r["latency"] * 1e6, size / r["seconds"] / 1e6, r["spread"])
        for r in LINK.of(result.records)
    ]


def check(validation: Validation[MpiRunner]) -> Outcome:
    cluster = validation.runner.cluster
    if len(cluster.hosts) == 1:
        raise Skip("there is only one host")
    size, rank = QUICK_BYTES if cluster.options.quick else BYTES, {host: i for i, host in enumerate(cluster.hosts)}
    links = _measure(validation, size, "--rounds", str(ALL_PAIRS_UP_TO))
    usual, confirmed = typical(links), []
    suspects = sorted((link for link in links if is_slow(link, usual)), key=lambda link: link.bandwidth_mb_s)
    if suspects:
        # Pairs of one round share switches, and in a lab the cores. Each suspect gets two more tries, alone.
        pairs = [f"{rank[link.hosts[0]]}-{rank[link.hosts[1]]}" for link in [usual, *suspects[:MOST_SUSPECTS]]]
        again = sorted(_measure(validation, size, "--alone", *pairs, *pairs), key=lambda link: link.bandwidth_mb_s)
        best = {link.hosts: link for link in again}
        links = [best.get(link.hosts, link) for link in links]
        usual = best.get(usual.hosts, usual)
        confirmed = [link for link in best.values() if is_slow(link, usual)]
    cluster.slowest_link_mb_s = min(link.bandwidth_mb_s for link in links)
    # A small payload says little about a card's speed.
    nics = {host: None if cluster.options.quick else cluster.interface(host)["speed_mbit"] for host in rank}
    findings = list(links_keep_up(links, confirmed, usual, nics))
    return describe(links, len(rank), size, findings)


def describe(links: list[Link], hosts: int, size: int, findings: list[Finding]) -> Outcome:
    every_pair = hosts * (hosts - 1) // 2
    sampled = len(links) < every_pair
    bandwidth = statistics.median(link.bandwidth_mb_s for link in links)
    latency = statistics.median(link.latency_us for link in links)
    pairs = counted(len(links), "pair") + f" sampled of {every_pair:,}" * sampled
    rows = [
        {
            "hosts": link.hosts,
            "latency_us": round(link.latency_us, 1),
            "bandwidth_mb_s": float(f"{link.bandwidth_mb_s:.4g}"),
            "spread": round(link.spread, 3),
        }
        for link in links
    ]
    return Outcome(
        f"{pairs}; median {bandwidth:,.0f} MB/s, {latency:,.0f} µs",
        findings,
        {"payload_bytes": size, "sampled": sampled, "links": rows},
    )


CHECK = Check(
    "mpi.links",
    "Timing every pair of hosts",
    check,
    deadline=900,
    needs=("mpi.world",),
    applies=lambda validation: validation.runner.cluster.has_several_hosts(),
)
