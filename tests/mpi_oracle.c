/* Makes a list of collectives with MPI, for conformance/mpi.rs to compare with.
 *
 *     mpirun -n N mpi_oracle FOLDER
 *
 * Rank R reads its calls from FOLDER/in.R: for each a `struct call`, N counts to send, N counts to
 * receive, and its input. For each it appends to FOLDER/out.R a byte that says whether it has an
 * output, and that output. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, GATHER, REDUCE_SCATTER, SCATTER,
    ALL_TO_ALL, ALL_TO_ALL_UNEVEN, SEND, SEND_RECEIVE, BARRIER
};

struct call {
    int collective, type, op, root, to, from, input_len, output_len;
};

static void require(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "mpi_oracle: could not %s\n", what);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static FILE *open_file(const char *folder, const char *stem, int rank, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.%d", folder, stem, rank);
    FILE *file = fopen(path, mode);
    require(file != NULL, "open a file");
    return file;
}

static void *read_array(FILE *file, size_t size, size_t count) {
    void *data = calloc(count + 1, size);
    require(data && fread(data, size, count, file) == count, "read a call");
    return data;
}

static void run(struct call c, FILE *in, FILE *out, int rank, int size) {
    const MPI_Datatype types[] = {
        MPI_FLOAT, MPI_DOUBLE, MPI_INT8_T, MPI_INT16_T, MPI_INT32_T, MPI_INT64_T,
        MPI_UINT8_T, MPI_UINT16_T, MPI_UINT32_T, MPI_UINT64_T,
    };
    const MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR};
    MPI_Datatype type = types[c.type];
    MPI_Op op = ops[c.op];
    MPI_Comm all = MPI_COMM_WORLD;
    int bytes, has_output = 1, send_at[size], receive_at[size];
    MPI_Type_size(type, &bytes);
    int *send = read_array(in, sizeof(int), size), *receive = read_array(in, sizeof(int), size);
    void *x = read_array(in, bytes, c.input_len), *y = calloc(c.output_len + 1, bytes), *result = y;
    require(y != NULL, "allocate an output");
    for (int r = 0; r < size; r++) {
        send_at[r] = r ? send_at[r - 1] + send[r - 1] : 0;
        receive_at[r] = r ? receive_at[r - 1] + receive[r - 1] : 0;
    }

    switch (c.collective) {
    case ALL_REDUCE:
        MPI_Allreduce(x, y, c.input_len, type, op, all);
        break;
    case REDUCE:
        MPI_Reduce(x, y, c.input_len, type, op, c.root, all);
        has_output = rank == c.root;
        break;
    case BROADCAST:
        MPI_Bcast(x, c.input_len, type, c.root, all);
        result = x;
        break;
    case ALL_GATHER:
        MPI_Allgatherv(x, c.input_len, type, y, receive, receive_at, type, all);
        break;
    case GATHER:
        MPI_Gatherv(x, c.input_len, type, y, receive, receive_at, type, c.root, all);
        has_output = rank == c.root;
        break;
    case REDUCE_SCATTER:
        MPI_Reduce_scatter(x, y, send, type, op, all);
        break;
    case SCATTER:
        MPI_Scatterv(x, send, send_at, type, y, c.output_len, type, c.root, all);
        break;
    case ALL_TO_ALL:
    case ALL_TO_ALL_UNEVEN:
        MPI_Alltoallv(x, send, send_at, type, y, receive, receive_at, type, all);
        break;
    case SEND:
        has_output = c.from == c.root;
        if (rank == c.root)
            MPI_Send(x, c.input_len, type, c.to, 0, all);
        else if (has_output)
            MPI_Recv(y, c.output_len, type, c.from, 0, all, MPI_STATUS_IGNORE);
        break;
    case SEND_RECEIVE:
        MPI_Sendrecv(x, c.input_len, type, c.to, 0, y, c.output_len, type, c.from, 0, all,
                     MPI_STATUS_IGNORE);
        break;
    case BARRIER:
        MPI_Barrier(all);
        has_output = 0;
        break;
    default:
        require(0, "tell the collective");
    }

    size_t count = has_output ? c.output_len : 0;
    require(fputc(has_output, out) != EOF && fwrite(result, bytes, count, out) == count,
            "write an output");
    free(send), free(receive), free(x), free(y);
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    require(argc == 2, "find the folder among the arguments");
    FILE *in = open_file(argv[1], "in", rank, "rb"), *out = open_file(argv[1], "out", rank, "wb");
    struct call call;
    while (fread(&call, sizeof call, 1, in) == 1)
        run(call, in, out, rank, size);
    require(fclose(out) == 0, "write an output");
    fclose(in);
    return MPI_Finalize();
}
