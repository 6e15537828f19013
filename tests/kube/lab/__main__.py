"""Runs COMMAND beside a real Kubernetes cluster, then removes the cluster.

COMMAND gets KUBECONFIG and LAB_IMAGE, and on its PATH kubectl and `on-node NAME COMMAND...`, which runs as root in
that node's network.
"""

import argparse
import os
from contextlib import contextmanager

from tests import labs
from tests.kube.lab import cluster, image


@contextmanager
def variables(nodes):
    with cluster.running(nodes) as lab:
        yield {
            "KUBECONFIG": str(lab.kubeconfig),
            "KUBECACHEDIR": str(lab.folder / "kubectl"),
            "LAB_IMAGE": image.IMAGE,
            "PATH": f"{lab.commands()}{os.pathsep}{os.environ['PATH']}",
        }


parser = argparse.ArgumentParser(prog="python -m tests.kube.lab", description=__doc__)
parser.add_argument("--nodes", type=int, choices=range(1, 10), default=1, metavar="N", help="1 to 9; by default 1")
parser.add_argument("command", nargs="+", metavar="COMMAND")
arguments = parser.parse_args()
labs.enter(variables(arguments.nodes), arguments.command)
