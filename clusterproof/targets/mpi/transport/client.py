"""Calls the agents' probes on many hosts at once, and turns a silent host into a finding."""

import base64
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, wait
from typing import Any

from clusterproof.launch.bundle import bundle
from clusterproof.report.findings import unknown
from clusterproof.targets.mpi.transport import logins
from clusterproof.targets.mpi.transport.agent import HostLost, ProbeError, host_lost
from clusterproof.targets.mpi.transport.pool import Pool
from clusterproof.validation.engine import Failed, NotChecked


class Client:
    def __init__(self, pool: Pool, on_lost: Callable[[str], None]) -> None:
        self.pool, self.on_lost, self.head = pool, on_lost, next(iter(pool.agents))
        self.needed_connections = False  # whether a check was skipped because the pool cannot stay connected
        self._installed = b""

    def ask(
        self,
        probe: str,
        hosts: Iterable[str] | None = None,
        *,
        within: float = 15,
        may_hang: bool = False,
        each: Callable[[str], dict[str, Any]] = lambda _: {},
        **arguments: Any,
    ) -> dict[str, Any]:
        """Each host's answer to a probe. With `may_hang`, a host that has not answered yet gives None."""
        self.require_connections()
        asked = {
            h: self.pool.agents[h].ask(probe, **arguments, **each(h))
            for h in (self.pool.reached if hosts is None else hosts)
        }
        return self.answers(probe, asked, within=within, may_hang=may_hang)

    def answers(
        self, probe: str, asked: Mapping[str, Future[Any]], *, within: float, may_hang: bool = False
    ) -> dict[str, Any]:
        """Wait for the answers. A probe that raised ends the check; a host that is silent is given up as well."""
        wait(asked.values(), self.pool.seconds(within))
        answers, reasons = {}, {}
        for host, future in asked.items():
            try:
                answers[host] = future.result(0)
            except ProbeError as error:
                reasons[host] = str(error)
                if isinstance(error, HostLost):
                    self.on_lost(host)
            except TimeoutError:
                answers[host] = None
                if not may_hang:
                    reasons[host] = f"no answer within {self.pool.seconds(within):.0f} s"
                    self.on_lost(host)
        if reasons:
            evidence = [f"{host}: {reason}" for host, reason in reasons.items()]
            if lost := sorted(reasons.keys() - set(self.pool.reached)):
                raise Failed("a host stopped answering", [host_lost(lost, f"the probe {probe}", evidence[:12])])
            finding = unknown(f"the probe {probe} failed", "an answer from every host", reasons, evidence[:12])
            raise Failed("a probe failed", [finding])
        return answers

    def ask_head(self, probe: str, **arguments: Any) -> Any:
        return self.ask(probe, [self.head], **arguments)[self.head]

    def require_connections(self) -> None:
        if not self.pool.can_stay_connected:
            self.needed_connections, files = True, len(self.pool.agents) + logins.SPARE_FILES
            raise NotChecked(f"this machine allows too few open files; run it under `ulimit -n {files}` or more")

    def programs(self, words: Collection[str] = (), files: Mapping[str, bytes] | None = None) -> str:
        """The path of the programs, which are put on every host when a job needs others than are there."""
        path, wanted = f"{self.pool.folder}/programs.pyz", bundle(words, files)
        if wanted != self._installed:
            self.ask(
                "jobs.install", within=30 + len(self.pool.reached), path=path, content=base64.b64encode(wanted).decode()
            )
            self._installed = wanted
        return path
