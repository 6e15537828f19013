"""Scatter four doubles to each rank, double them, and gather them everywhere.

Copy this to the share, and as the MPI user on the head run:

    mpiexec -n 24 -f /var/nfs/machinefile python /var/nfs/scatter.py
"""

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
everything = np.arange(4 * world.size, dtype=float)
mine = np.empty(4)

world.Scatter(everything, mine, root=0)
mine *= 2
world.Barrier()
gathered = np.empty_like(everything)
world.Allgather(mine, gathered)

assert np.array_equal(gathered, 2 * everything)
hosts = set(world.allgather(MPI.Get_processor_name()))
if world.rank == 0:
    print(f"{world.size} ranks on {len(hosts)} hosts agree")
