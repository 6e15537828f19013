"""One namespace of one cluster: looking at its pods, waiting for them, and running programs in them."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property

from clusterproof.bundle import Record, bundle, records
from clusterproof.kube import objects
from clusterproof.kube.api import Api, Refused, path
from clusterproof.kube.objects import Object, Scene, name
from clusterproof.kube.rules.pods import waiting_for

DEFAULT_NAMESPACE = "clusterproof"
POLL_SECONDS = 1.0
# The bundle arrives on standard input and runs from memory, so nothing is left in the pod. The alarm ends it if we go.
_RUN_FROM_STDIN = """
import os, signal, sys
size, seconds, *arguments = sys.argv[1:]
signal.alarm(int(seconds))
bundle = os.memfd_create("programs", 0)
os.write(bundle, sys.stdin.buffer.read(int(size)))
os.execv(sys.executable, [sys.executable, "/proc/self/fd/%d" % bundle, *arguments])
"""


class Cluster:
    def __init__(self, api: Api, namespace: str | None, patience: float = 1.0, python: str | None = None) -> None:
        self.api, self.patience, self.python = api, patience, python or "python3"
        if chosen := namespace or api.kubeconfig.namespace:
            self.namespace = chosen

    @cached_property
    def namespace(self) -> str:
        """Where none is named: a stack's usual namespace if it exists."""
        with suppress(Refused):
            return name(self.api.get(path("namespaces", name=DEFAULT_NAMESPACE)))
        return "default"

    @cached_property
    def has_autoscaler(self) -> bool:
        selector = "metadata.name=cluster-autoscaler-status"
        return bool(self.api.visible("configmaps", "kube-system", fieldSelector=selector))

    def pods(self) -> list[Object]:
        return self.api.items("pods", self.namespace)

    def events(self, thing: Object) -> list[Object]:
        selector = f"involvedObject.uid={thing['metadata']['uid']}"
        events = self.api.visible("events", self.namespace, fieldSelector=selector) or []
        return sorted(events, key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")

    def settle(self, chosen: Callable[[Object], bool]) -> tuple[list[Object], list[Scene]]:
        """Wait until each chosen pod is up, over or stuck. Returns them all, and the scenes of the stuck ones."""
        since: dict[tuple[str, str], float] = {}
        give_up = math.inf
        while True:
            neighbours = self.pods()
            pods = [pod for pod in neighbours if chosen(pod) and not objects.is_leaving(pod)]
            stuck, pending = [], False
            for pod in pods:
                calm = objects.is_ready(pod) or objects.is_over(pod)
                scene = Scene(pod, [] if calm else self.events(pod), neighbours)
                scaling = not objects.hosts(pod) and self.has_autoscaler
                if wait := waiting_for(scene, scaling, datetime.now(UTC)):
                    began = since.setdefault((name(pod), wait.state), time.monotonic())
                    if time.monotonic() - began < wait.seconds * self.patience:
                        pending = True
                    elif not objects.is_ready(pod):
                        stuck.append(scene)
            # Beside a stuck pod the others get a short while more, in which a second fault shows.
            give_up = min(give_up, time.monotonic() + 15 * self.patience) if stuck else math.inf
            if not pending or time.monotonic() > give_up:
                return pods, self.completed(stuck)
            time.sleep(POLL_SECONDS)

    def completed(self, scenes: list[Scene]) -> list[Scene]:
        """The scenes, with what only a diagnosis needs."""
        if unscheduled := [scene for scene in scenes if not objects.hosts(scene.pod)]:
            nodes, daemons = self.api.visible("nodes"), self.api.visible("daemonsets")
            for scene in unscheduled:
                scene.nodes, scene.plugins = nodes, daemons and list(filter(_is_device_plugin, daemons))
        for scene in scenes:
            if failed := objects.failed_container(scene.pod):
                # One that was down may have restarted since, so its last words are in either log.
                runs = [True] if "running" in failed["state"] else [True, False]
                log = "".join(self.api.log(scene.pod, failed["name"], previous=previous) for previous in runs)
                scene.log = objects.without_records(log)
        return scenes

    def run_in(self, pod: Object, container: str, *program: str, seconds: float = 60) -> tuple[list[Record], str]:
        """Run a program in a container that exists. Returns its records, and all its output."""
        programs, seconds = bundle(with_data=False), seconds * max(self.patience, 1)
        command = [self.python, "-c", _RUN_FROM_STDIN, str(len(programs)), str(int(seconds)), *program]
        output = self.api.execute(pod, container, command, programs, seconds)
        return [record | {"host": pod["spec"]["nodeName"]} for record in records(output)], output


def _is_device_plugin(daemon: Object) -> bool:
    images = [container["image"] for container in daemon["spec"]["template"]["spec"]["containers"]]
    words = " ".join([name(daemon), *images])
    return "device-plugin" in words and "nvidia" in words and "mps-control" not in words
