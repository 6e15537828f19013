"""Accepts any object. The Kubernetes lab is where these meet a real API server."""

from tests.stacks.standins.service import Service, random_ending


class Kubernetes(Service):
    def check(self, kind, name, inputs, old):
        metadata = inputs.get("metadata", {})
        name = metadata.get("name") or old.get("metadata", {}).get("name") or f"{name}-{random_ending()}"
        return inputs | {"metadata": metadata | {"name": name}}

    def make(self, kind, inputs):
        metadata = inputs["metadata"]
        return "/".join(filter(None, [metadata.get("namespace"), metadata["name"]])), inputs
