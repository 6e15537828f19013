/* Bus bandwidth in MB/s of MPI_Allreduce on 16 MiB of doubles, from a plain loop. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { BYTES = 16 << 20, COUNT = BYTES / sizeof(double), REPEATS = 20 };

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    double *mine = malloc(BYTES), *sum = malloc(BYTES);
    for (size_t i = 0; i < COUNT; i++) mine[i] = rank + i;
    MPI_Allreduce(mine, sum, COUNT, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < REPEATS; i++) MPI_Allreduce(mine, sum, COUNT, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    double seconds = (MPI_Wtime() - start) / REPEATS;
    if (rank == 0) printf("%f\n", BYTES / seconds * 2 * (size - 1) / size / 1e6);
    return MPI_Finalize();
}
