"""A kubeconfig that asks no questions, and the wait until the cluster honours it."""

import base64
import time

import pulumi
import yaml

_AKS_SERVER_ID = "6dae42f8-4368-4678-94ff-3960e28e3630"  # the same in every tenant


def unattended(encoded: str, login: str) -> str:
    """Azure's kubeconfig signs in by device code, which would hang an update. This one uses `login` instead."""
    kubeconfig = yaml.safe_load(base64.b64decode(encoded))
    for entry in kubeconfig["users"]:
        if plugin := entry["user"].get("exec"):
            given = dict(zip(plugin["args"], plugin["args"][1:], strict=False))
            plugin["args"] = ["get-token", "--login", login, "--server-id", given.get("--server-id", _AKS_SERVER_ID)]
            for flag in ("--environment", "--tenant-id"):
                if login == "spn" and flag in given:
                    plugin["args"] += [flag, given[flag]]
    return yaml.safe_dump(kubeconfig)


def wait_for_access(kubeconfig: str, seconds: float = 420, pause: float = 5) -> None:
    """A new role assignment takes up to five minutes to apply, and the Kubernetes provider would not wait."""
    from kubernetes import client, config
    from urllib3.exceptions import HTTPError

    question = {"spec": {"resourceAttributes": {"verb": "create", "resource": "namespaces"}}}
    deadline = time.monotonic() + seconds
    while True:
        settings = client.Configuration()
        config.load_kube_config_from_dict(yaml.safe_load(kubeconfig), client_configuration=settings)
        settings.retries = 0
        try:
            with client.ApiClient(settings) as api:
                answer = client.AuthorizationV1Api(api).create_self_subject_access_review(question, _request_timeout=20)
            if answer.status.allowed:
                return
            problem = "does not let you create a namespace. Check that `admins` includes you"
        except client.ApiException as error:
            problem = f"answers {error.status} {error.reason}. Check `az login`, and the keys `login` and `admins`"
        except HTTPError:
            problem = "does not answer. Check that `apiAllowList` includes this machine's public address"
        if time.monotonic() >= deadline:
            raise pulumi.RunError(f"after {seconds:.0f} s, {settings.host} still {problem}; then update again.")
        time.sleep(pause)
