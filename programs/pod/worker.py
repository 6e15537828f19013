"""One pod of an Indexed Job: `pod.worker JOB WORKERS [ARGS]` waits for the others, then trains with ARGS."""

from __future__ import annotations

import json
import os
import socket
import time

from .. import training
from .peers import report, unreachable

TRAINING_PORT, MEETING_PORT = 2222, 2223


def main(arguments: list[str]) -> None:
    job, count, *settings = arguments
    index = int(os.environ["JOB_COMPLETION_INDEX"])
    names = [f"{job}-{number}.{job}" for number in range(int(count))]
    os.environ["no_grpc_proxy"] = job  # noqa: SIM112 (as gRPC spells it)
    os.environ["TF_CONFIG"] = json.dumps(
        {
            "cluster": {"worker": [f"{name}:{TRAINING_PORT}" for name in names]},
            "task": {"type": "worker", "index": index},
        }
    )
    # Pods start before their DNS records, and a peer's node may still be booting. TensorFlow would wait in silence.
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with socket.create_server(("", MEETING_PORT), family=family, dualstack_ipv6=both, backlog=4096):
        waiting = addresses = [f"{name}:{MEETING_PORT}" for name in names]
        while waiting:
            errors = unreachable(waiting)
            report(addresses, addresses[index], errors)
            waiting = list(errors)
            time.sleep(1 if waiting else 0)
        training.main(["--team", "strategy", *settings])
