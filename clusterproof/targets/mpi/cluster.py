"""An MPI cluster as its checks see it: the hosts, their facts, a client for their agents, and a survey."""

import math
from collections.abc import Collection

from clusterproof.common.options import Options
from clusterproof.hosts.model import Host, HostList
from clusterproof.launch import ALL_PAIRS_UP_TO
from clusterproof.programs.probes.agent.host import HostFacts
from clusterproof.programs.runtime.tools import AT_ONCE
from clusterproof.report.model import Finding
from clusterproof.report.text import listing
from clusterproof.targets.mpi.measured import Allocation
from clusterproof.targets.mpi.survey import Survey
from clusterproof.targets.mpi.transport.client import Client
from clusterproof.targets.mpi.transport.pool import Pool
from clusterproof.validation.engine import Measurements, NotChecked, Skip


class Cluster:
    def __init__(self, host_list: HostList, options: Options, kind: str) -> None:
        self.host_list, self.options, self.kind = host_list, options, kind
        self.hosts: dict[str, Host] = {host.name: host for host in host_list.hosts}
        self.head = host_list.hosts[0].name
        self.facts: dict[str, HostFacts] = {}  # of the hosts that were reached
        self.pool = Pool(self.hosts, options)
        self.client, self.survey = Client(self.pool, self.give_up), Survey(self)
        # The same objects as MpiTarget.findings and MpiTarget.measured, once there is a target.
        self.findings: list[Finding] = []
        self.measured = Measurements()

    def connect(self) -> dict[str, Exception]:
        """Log in to every host, and collect its facts. Returns why that failed where it did."""
        pool, failures = self.pool, self.pool.open()
        if pool.can_stay_connected:
            self.facts = self.client.ask("host.facts")
            self.client.ask("host.other_work", folder=pool.folder)
        else:
            self.facts = {name: pool.facts_at_login[name] for name in pool.reached}
        return failures

    def reconnect(self) -> dict[str, Exception]:
        """Log in afresh, to every host of the list. Those that are reached become the cluster."""
        self.pool.close()
        self.hosts = {host.name: host for host in self.host_list.hosts}
        self.pool = Pool(self.hosts, self.options)
        self.client, self.survey = Client(self.pool, self.give_up), Survey(self)
        failures = self.connect()
        if self.facts:
            self.keep_only(list(self.facts))
        return failures

    def keep_only(self, names: Collection[str]) -> None:
        """Leave the other hosts out. The first that stays is the head."""
        self.hosts = {name: host for name, host in self.hosts.items() if name in names}
        self.head = self.client.head = next(iter(self.hosts))
        self.pool.keep_only(names)

    def give_up(self, host: str) -> None:
        """Forget a lost host, so that no later check waits for it or judges it."""
        self.pool.reached = [name for name in self.pool.reached if name != host]
        self.facts.pop(host, None)
        self.survey.forget(host)

    def seconds(self, usual: float) -> float:
        return self.pool.seconds(usual)

    @property
    def provisioned(self) -> bool:
        """Whether the roles describe this cluster, so that their layout can be expected."""
        return self.kind in ("inventory", "lab")

    @property
    def has_roles(self) -> bool:
        """Whether the roles have really built it. An inventory may also describe a cluster that was built by hand."""
        return self.provisioned and self.head in self.facts and self.facts[self.head]["has_roles"]

    @property
    def batches(self) -> int:
        """How many batches the head needs to contact every host."""
        return math.ceil(len(self.hosts) / AT_ONCE)

    def require_head(self, *, and_another: bool = False) -> None:
        if and_another and len(self.hosts) == 1:
            raise Skip("there is only one host")
        if and_another and self.blamed("duplicate-address"):  # any network check would only repeat that finding
            raise NotChecked("needs mpi.ssh")
        if self.head not in self.facts or (and_another and len(self.facts) < 2):
            self.require_all()

    def require_all(self) -> None:
        if absent := [host for host in self.hosts if host not in self.facts]:
            raise NotChecked(f"{listing(absent)} cannot be reached", absent)

    def has_several_hosts(self) -> bool:
        return len(self.hosts) > 1

    def blamed(self, *causes: str) -> set[str]:
        return {host for f in self.findings if f.severity == "fail" and f.cause in causes for host in f.hosts}

    def peers(self, host: str) -> list[str]:
        """The hosts that `host` is measured against: all, or in a large cluster the head and its next neighbours."""
        names = list(self.facts)
        if host == self.head:
            return names[1:]
        index = names.index(host)
        following = (names[index + 1 :] + names[:index])[: ALL_PAIRS_UP_TO - 1]
        return following if self.head in following else [self.head, *following]

    def slots(self, host: str) -> int:
        slots = self.hosts[host].slots or min(self.facts[host]["cores"], self.facts[host]["cpus"])
        return min(slots, self.measured[Allocation].cpus.get(host, slots))

    @property
    def other_users(self) -> list[str]:
        """The hosts for which a machinefile names a login of their own."""
        return [
            name
            for name, host in self.hosts.items()
            if host.ssh_user not in (None, self.options.user) and not host.mpi_user
        ]
