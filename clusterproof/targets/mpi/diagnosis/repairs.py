"""Maps a finding to the playbook tags that repair it, and the hosts to run them on."""

import re
from dataclasses import dataclass

from clusterproof.report.model import Finding
from clusterproof.targets.mpi.cluster import Cluster

OFFER = "\nOr add --fix, which runs: "
_TAGS = {
    "loopback-hostname": "hosts",
    "launcher-name-unresolvable": "hosts",
    "ssh-not-unattended": "hosts,account",
    "python-env-differs": "runtime",
    "path-missing-on-peer": "runtime",
    "mpich-version-skew": "runtime",
    "compiler-fails": "runtime",
    "wrong-interface": "launcher",
    "hostfile-wrong": "launcher",
    "launcher-not-on-path": "launcher",
    "own-name-unresolvable": "hosts",
    "share-not-mounted": "share",
    "stale-handle": "share",
    "share-server-unreachable": "share",
    "share-read-only": "share",
    "locking-unavailable": "share",
    "attribute-cache-lag": "share",
    **dict.fromkeys(("slurm-daemon-down", "munge-key-differs", "slurm-conf-differs", "slurm-node-overstated"), "slurm"),
}
# Only these checks' findings are repaired. Causes from a job's output, or about the user's files, are less certain.
_REPAIRABLE = [
    f"mpi.{name}"
    for name in ("names", "network", "peers", "share", "software", "hostfile", "world", "job", "compilers")
] + ["slurm.nodes"]
# The roles set keys, known hosts and the account. They leave sshd, its limits and the network alone.
_REPAIRABLE_LOGINS = re.compile(
    "host key|keys offered|key is not in|ignores its keys|has no key|cannot use its key"
    "|not resolve|shell is nologin|account has expired"
)


@dataclass(frozen=True)
class Repair:
    tags: str
    hosts: tuple[str, ...]

    def __str__(self) -> str:
        return f"ansible-playbook site.yml --limit {','.join(self.hosts)} --tags {self.tags}"


def repair_for(finding: Finding, cluster: Cluster) -> Repair | None:
    """The safe repair for a finding, or None. Without an inventory, only /etc/hosts is repaired."""
    tags = _TAGS.get(finding.cause)
    hosts = list(finding.hosts if finding.repair_hosts is None else finding.repair_hosts)
    if not tags or not hosts or cluster.kind == "local" or finding.check not in _REPAIRABLE:
        return None
    if not cluster.provisioned and tags != "hosts":
        return None
    if finding.cause == "ssh-not-unattended":
        if not _REPAIRABLE_LOGINS.search(finding.found):
            return None
        hosts.append(cluster.head)  # either end may be the one that changed
    if tags == "slurm":
        if not cluster.host_list.settings["slurm"]:
            return None
        if cluster.head in hosts or finding.cause == "slurm-node-overstated":  # then every host must change
            hosts = list(cluster.facts)
    if tags == "share":
        if cluster.host_list.settings["share_exists"]:
            return None
        if finding.cause in ("stale-handle", "share-read-only"):  # the server's export may be wrong too
            hosts.append(cluster.host_list.settings.get("nfs_server", cluster.head))
    return Repair(tags, tuple(host for host in cluster.facts if host in hosts))
