"""An MPI cluster as the engine sees it."""

from dataclasses import replace
from functools import partial
from typing import Any

from clusterproof.engine import Check, Outcome
from clusterproof.mpi.build import label
from clusterproof.mpi.checks import LADDER
from clusterproof.mpi.cluster import Cluster, HostsLost
from clusterproof.mpi.repairs import repair_for

_SHOWN = ("hostname", "system", "kernel", "architecture", "user", "uid", "gid", "cpus")


class MpiTarget:
    def __init__(self, cluster: Cluster, slowness: float = 1) -> None:
        """`slowness` is how much longer than real hosts these are known to take."""
        self.cluster = cluster
        growth = slowness * (1 + len(cluster.hosts) / 16)
        self.checks: list[Check[Any]] = [
            replace(check, run=partial(self._run, check), deadline=check.deadline * growth)
            for check in LADDER
            if check.id != "mpi.script" or cluster.options.script
        ]

    def _run(self, check: Check[Cluster], _: object) -> Outcome:
        try:
            outcome = check.run(self.cluster)
        except HostsLost as lost:
            outcome = Outcome("a host stopped answering", [lost.finding])
            for host in lost.finding.hosts:  # so that no later check waits for it again
                self.cluster.facts.pop(host, None)
        for finding in outcome.findings:
            finding.check = check.id
            if repair := repair_for(finding, self.cluster):
                finding.fix += f"\nOr add --fix, which runs: {repair}"
        self.cluster.findings += outcome.findings
        return outcome

    def describe(self) -> dict[str, Any]:
        cluster = self.cluster
        hosts = [{"name": name, **self._facts(name)} for name in cluster.hosts]
        return {"kind": "mpi", "source": cluster.host_list.source, "hosts": hosts}

    def _facts(self, host: str) -> dict[str, Any]:
        """What is already known of a host; nothing more is asked of it."""
        cluster, measured = self.cluster, vars(self.cluster)
        if host not in cluster.facts:
            return {}
        facts = {key: cluster.facts[host][key] for key in _SHOWN} | {"slots": cluster.slots(host)}
        if "addresses" in measured:
            interface = cluster.interface(host)
            facts |= {"interface": interface.get("name")} | {
                k: interface.get(k) for k in ("address", "mtu", "speed_mbit")
            }
        if "build" in measured and (versions := (cluster.build.hosts.get(host) or {}).get("versions")):
            facts |= {"mpi": label(versions["library"]), "python": versions["python"], **versions["packages"]}
        return facts

    def close(self) -> None:
        self.cluster.close()
