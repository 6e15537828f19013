"""The MPI ladder. Each module holds one check: what it measures, and the rules that judge that."""

from clusterproof.mpi.checks import (
    collectives,
    hostfile,
    launch,
    links,
    login,
    names,
    network,
    script,
    share,
    software,
    training,
    world,
)

LADDER = [
    login.FROM_HERE,
    names.CHECK,
    network.CHECK,
    login.FROM_HEAD,
    share.CHECK,
    software.CHECK,
    hostfile.CHECK,
    launch.CHECK,
    world.CHECK,
    links.CHECK,
    collectives.CHECK,
    training.CHECK,
    script.CHECK,
]
