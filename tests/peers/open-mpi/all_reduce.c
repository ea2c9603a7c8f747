// Times MPI_Allreduce of floats in host memory, checks it, and prints the times after NAME.
// It times as `allfold bench -z 3` does: each call follows a barrier, a tenth as many warm up, and the
// times are those of the rank with the longest median.
//
//     all_reduce NAME BYTES ITERATIONS in-place|out-of-place

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Small integers, whose sum is exact in any order.
static float value(int rank, int index) {
    return (float)((index + 97 * rank) % 8191);
}

static void *allocate(size_t bytes) {
    void *memory = aligned_alloc(4096, (bytes + 4095) / 4096 * 4096);
    if (!memory) {
        fprintf(stderr, "no memory for %zu bytes\n", bytes);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return memory;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

int main(int argc, char **argv) {
    if (argc != 5) {
        fprintf(stderr, "usage: all_reduce NAME BYTES ITERATIONS in-place|out-of-place\n");
        return 2;
    }
    MPI_Init(NULL, NULL);
    int rank, ranks;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    size_t bytes = strtoull(argv[2], NULL, 10);
    int len = (int)(bytes / sizeof(float)), iterations = atoi(argv[3]);
    float *output = allocate(bytes);
    float *input = strcmp(argv[4], "in-place") ? allocate(bytes) : output;
    const void *sent = input == output ? MPI_IN_PLACE : input;

    for (int i = 0; i < len; i++) input[i] = value(rank, i);
    MPI_Allreduce(sent, output, len, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < len; i++) {
        float expected = 0;
        for (int other = 0; other < ranks; other++) expected += value(other, i);
        if (output[i] != expected) {
            fprintf(stderr, "%s: rank %d has %g at %d, not %g\n", argv[1], rank, output[i], i, expected);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }

    double *times = allocate(iterations * sizeof(double));
    for (int i = iterations < 20 ? -2 : -iterations / 10; i < iterations; i++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        MPI_Allreduce(sent, output, len, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        if (i >= 0) times[i] = MPI_Wtime() - start;
    }

    qsort(times, iterations, sizeof(double), ascending);
    struct {
        double median;
        int rank;
    } slowest = {(times[(iterations - 1) / 2] + times[iterations / 2]) / 2, rank};
    MPI_Allreduce(MPI_IN_PLACE, &slowest, 1, MPI_DOUBLE_INT, MPI_MAXLOC, MPI_COMM_WORLD);
    if (rank == slowest.rank) {
        printf("%s", argv[1]);
        for (int i = 0; i < iterations; i++) printf(" %.2f", times[i] * 1e6);
        printf("\n");
    }
    MPI_Finalize();
}
