// The entry point for cards. At each step neighbouring invocations load neighbouring vectors, and
// each folds its own to one partial result. Those change hands in workgroup memory, so that an
// invocation has the results of one run, and then again, so that one has the runs of a tile.

const WORKGROUP_VECTORS = WORKGROUP_SIZE * RUN_VECTORS;

// Each is written before it is read, so neither needs to be zeroed.
var<workgroup> of_vectors: array<Partial, WORKGROUP_VECTORS + WORKGROUP_VECTORS / 32u>;
var<workgroup> of_runs: array<Partial, WORKGROUP_SIZE>;

// A gap after every 32 entries spreads the reads at a stride over all banks of the memory.
// It never falls within a run.
fn spaced(at: u32) -> u32 {
    return at + at / 32u;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(
    @builtin(local_invocation_index) own: u32,
    @builtin(workgroup_id) workgroup: vec3u,
) {
    opaque_zero = workgroup.z;
    let start = workgroup.x * WORKGROUP_VECTORS;
    // Invocations beyond the end must reach the barriers, so they take the last vector again.
    let vectors = launch.tiles * TILE_VECTORS;
    fold_steps(start, own, vectors - 1u);
    workgroupBarrier();

    let run = min(start + own * RUN_VECTORS, vectors - RUN_VECTORS);
    of_runs[own] = settled(fold_of_vectors(spaced(own * RUN_VECTORS)), run);
    workgroupBarrier();

    let tile = workgroup.x * WORKGROUP_TILES + own;
    if own < WORKGROUP_TILES && tile < launch.tiles {
        output[launch.first_output + tile] = fold_of_runs(own * TILE_RUNS);
    }
}
