// The entry point for software drivers. Each invocation reads its share of the tiles in order, a
// run at a time, with no barrier.

// Runs wait for their siblings on a stack, as the carries of a binary counter do. Three registers
// serve eight runs.
fn fold_tile(first: u32) -> Partial {
    if TILE_RUNS == 1u {
        return settled(fold_run(first), first);
    }
    var top: Partial;
    var second: Partial;
    var third: Partial;
    for (var step = 0u; step < TILE_RUNS; step++) {
        let run = first + step * RUN_VECTORS;
        var total = settled(fold_run(run), run);
        for (var carries = step; (carries & 1u) == 1u; carries >>= 1u) {
            total = join_runs(top, total);
            top = second;
            second = third;
        }
        third = second;
        second = top;
        top = total;
    }
    return top;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(
    @builtin(local_invocation_index) own: u32,
    @builtin(workgroup_id) workgroup: vec3u,
) {
    opaque_zero = workgroup.z;
    // All take as many turns, since lavapipe's loads are slower where an invocation may have left
    // the loop. The last workgroup has smaller shares, and those beyond the end repeat the last tile.
    let start = workgroup.x * WORKGROUP_TILES;
    let share = (min(launch.tiles - start, WORKGROUP_TILES) + WORKGROUP_SIZE - 1u) / WORKGROUP_SIZE;
    for (var step = 0u; step < share; step++) {
        let tile = start + own * share + step;
        let total = fold_tile(min(tile, launch.tiles - 1u) * TILE_VECTORS);
        if tile < launch.tiles {
            output[launch.first_output + tile] = total;
        }
    }
}
