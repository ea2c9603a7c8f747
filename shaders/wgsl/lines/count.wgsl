// Counts the values of one run. Neighbouring runs have copies of the counts to themselves, so that
// fewer atomic operations meet, and values in a row that share a bin make one.

fn edge(bin: u32) -> Value {
    const WORDS = VALUE_BYTES / 4u;
    return from_words(vec2(atomicLoad(&scratch[bin * WORDS]), atomicLoad(&scratch[bin * WORDS + WORDS - 1u])));
}

fn work_exactly(line: u32, run: u32) {
    let bins = grid.upper_line_step;
    let counts = grid.upper_start + run % grid.upper_position_step * bins;
    let first = run * grid.run;
    let least = edge(0u);
    let greatest = edge(bins);
    var open = 0u;
    var count = 0u;
    for (var step = 0u; step < min(grid.run, grid.positions - first); step++) {
        let own = input_partial(input_index(line, first + step), 0u).v0;
        if less(own, least) || less(greatest, own) {
            continue;
        }
        var bin = 0u;
        for (var left = bins; left > 1u; left -= left / 2u) {
            bin += select(left / 2u, 0u, less(own, edge(bin + left / 2u)));
        }
        if bin != open && count != 0u {
            atomicAdd(&scratch[counts + open], count);
            count = 0u;
        }
        open = bin;
        count++;
    }
    if count != 0u {
        atomicAdd(&scratch[counts + open], count);
    }
}
