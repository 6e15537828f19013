"""A script or data that the user names must be at one path on all hosts."""

from collections.abc import Iterator, Mapping

from clusterproof.engine import Outcome
from clusterproof.mpi.cluster import Cluster
from clusterproof.report.model import Finding
from clusterproof.report.text import listing
from clusterproof.rules import rule


@rule("path-missing-on-peer")
def path_is_everywhere(path: str, present: Mapping[str, bool]) -> Iterator[Finding]:
    if hosts := [host for host, there in present.items() if not there]:
        yield Finding(
            cause="path-missing-on-peer",
            hosts=hosts,
            found=f"{path} cannot be read on {listing(hosts)}",
            expected="it at the same path on every host",
            fix="Put it on the share, and give its path there." if any(present.values()) else "Check the path.",
        )


def missing_somewhere(cluster: Cluster, path: str) -> Outcome | None:
    present = {host: seen[0] for host, seen in cluster.ask("software.readable", paths=[path]).items()}
    findings = list(path_is_everywhere(path, present))
    return Outcome(f"{path} is not on every host", findings) if findings else None
