"""The API server, in plain JSON, with a deadline on every call."""

import json
import socket
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast
from urllib.parse import urlencode

import urllib3
import websocket
from kubernetes.client.rest import RESTClientObject
from kubernetes.stream import ws_client

from clusterproof.engine import in_background
from clusterproof.errors import CouldNotCheck
from clusterproof.kube.kubeconfig import Kubeconfig
from clusterproof.kube.objects import Object

TIMEOUT = 20.0
_GROUPS = {
    "daemonsets": "apps",
    "deployments": "apps",
    "ingressclasses": "networking.k8s.io",
    "ingresses": "networking.k8s.io",
    "jobs": "batch",
}
_HINTS = {
    401: "The credentials were not accepted: log in again (on AKS, `az login`).",
    403: "docs/kubernetes.md lists the rights needed. On AKS a new role takes up to five minutes to apply.",
}
# A POST is repeated only if it was never sent.
_RETRY = urllib3.Retry(2, backoff_factor=0.3, status_forcelist=(429, 502, 503, 504), raise_on_status=False)


class Refused(CouldNotCheck):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the API server answered {status}: {message.rstrip('.')}.", _HINTS.get(status, ""))
        self.status = status


def path(kind: str, namespace: str | None = None, name: str = "") -> str:
    version = f"/apis/{_GROUPS[kind]}/v1" if kind in _GROUPS else "/api/v1"
    return "/".join(filter(None, [version, namespace and f"namespaces/{namespace}", kind, name]))


class Api:
    def __init__(self, kubeconfig: Kubeconfig, patience: float = 1.0) -> None:
        self.kubeconfig, self.timeout = kubeconfig, TIMEOUT * max(patience, 1)

    @cached_property
    def configuration(self) -> Any:
        return self.kubeconfig.log_in()

    @cached_property
    def _pool(self) -> urllib3.PoolManager:
        return cast(urllib3.PoolManager, RESTClientObject(self.configuration).pool_manager)

    def _headers(self) -> dict[str, str]:
        """Asked for anew each time, which renews a token that has expired."""
        return {entry["key"]: entry["value"] for entry in self.configuration.auth_settings().values() if entry["value"]}

    def request(self, method: str, where: str, body: Object | None = None, **query: Any) -> str:
        server = self.configuration.host
        try:
            response = self._pool.request(
                method,
                f"{server}{where}?{urlencode(query)}",
                body=body and json.dumps(body),
                headers=self._headers() | {"Content-Type": "application/json"},
                timeout=urllib3.Timeout(connect=self.timeout / 4, read=self.timeout),
                retries=_RETRY,
            )
        except urllib3.exceptions.HTTPError as error:
            reason = getattr(error, "reason", None) or error
            hint = "Check the kubeconfig's server and certificate authority, and the cluster's allow-list."
            raise CouldNotCheck(f"no answer from {server}: {reason.__cause__ or reason}.", hint) from error
        text = response.data.decode(errors="replace")
        if response.status >= 300:
            raise Refused(response.status, _message(text))
        return text

    def get(self, where: str, **query: Any) -> Object:
        return cast(Object, json.loads(self.request("GET", where, **query)))

    def items(self, kind: str, namespace: str | None = None, **query: Any) -> list[Object]:
        """Without a `limit`, the server sends all in one page."""
        return self.get(path(kind, namespace), **query)["items"] or []

    def visible(self, kind: str, namespace: str | None = None, **query: Any) -> list[Object] | None:
        """`items`, or None where this user may not look."""
        try:
            return self.items(kind, namespace, **query)
        except Refused as refusal:
            if refusal.status != 403:
                raise
            return None

    def create(self, kind: str, namespace: str, body: Object) -> Object:
        return cast(Object, json.loads(self.request("POST", path(kind, namespace), body)))

    def delete(self, kind: str, namespace: str, name: str, **query: Any) -> bool:
        """Whether there was anything to delete."""
        try:
            self.request("DELETE", path(kind, namespace, name), **query)
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return False
        return True

    def log(self, pod: Object, container: str, lines: int = 200, *, previous: bool = False) -> str:
        """Empty if the container has not run, or has gone."""
        try:
            return self.request("GET", _of(pod, "log"), container=container, tailLines=lines, previous=previous)
        except Refused as refusal:
            if refusal.status not in (400, 404):
                raise
            return ""

    def execute(self, pod: Object, container: str, command: list[str], stdin: bytes, seconds: float) -> str:
        """All that the command printed within `seconds`, and how it failed if it did."""
        query = {"container": container, "command": command, "stdin": True, "stdout": True, "stderr": True}
        stream = self._upgrade(_of(pod, "exec"), query, lambda *address: ws_client.WSClient(*address, False, True))
        try:
            stream.write_stdin(stdin)
            deadline = time.monotonic() + seconds
            while stream.is_open() and time.monotonic() < deadline:
                stream.update(timeout=1)
            # Apart, so that a warning never lands in the middle of a record.
            out, err, status = (stream.read_channel(channel).decode(errors="replace") for channel in (1, 2, 3))
            return "\n".join([err, out, "" if '"Success"' in status else _message(status)])
        finally:
            stream.close()

    def forward(self, pod: Object, port: int) -> socket.socket:
        """A connection to a port of the pod, through the API server."""

        def connect(configuration: Any, url: str, headers: dict[str, str]) -> Any:
            headers["sec-websocket-protocol"] = ws_client.V4_CHANNEL_PROTOCOL
            return ws_client.PortForward(ws_client.create_websocket(configuration, url, headers), [port]).socket(port)

        return cast(socket.socket, self._upgrade(_of(pod, "portforward"), {"ports": port}, connect))

    def _upgrade(self, where: str, query: Object, connect: Callable[..., Any]) -> Any:
        url = ws_client.get_websocket_url(f"{self.configuration.host}{where}?{urlencode(query, doseq=True)}")
        try:  # the client's handshake has no deadline of its own
            return in_background(connect, self.configuration, url, self._headers()).result(self.timeout)
        except websocket.WebSocketBadStatusException as error:
            raise Refused(error.status_code, _message((error.resp_body or b"").decode(errors="replace"))) from error
        except (OSError, websocket.WebSocketException) as error:
            raise CouldNotCheck(f"no answer from {where}: {str(error) or 'timed out'}.") from error


def _of(pod: Object, subresource: str) -> str:
    return f"{path('pods', pod['metadata']['namespace'], pod['metadata']['name'])}/{subresource}"


def _message(status: str) -> str:
    try:
        return str(json.loads(status)["message"])
    except (ValueError, LookupError, TypeError):
        return status[:200]
