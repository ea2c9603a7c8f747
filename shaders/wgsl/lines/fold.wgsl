// Folds one run in exact arithmetic. Subtrees wait for their siblings on a stack, as the carries of
// a binary counter do, and five registers serve 32 positions.
fn work_exactly(line: u32, run: u32) {
    var top: Partial;
    var second: Partial;
    var third: Partial;
    var fourth: Partial;
    var fifth: Partial;
    let first = run * grid.run;
    let count = min(grid.run, grid.positions - first);
    for (var step = 0u; step < count; step++) {
        var total = input_partial(input_index(line, first + step), first + step);
        // The last position takes up all that waits.
        for (var carries = select(step & ~(step + 1u), step, step + 1u == count); carries != 0u; carries &= carries - 1u) {
            total = join(top, total, shares_at(firstTrailingBit(carries), first + step + 1u));
            top = second;
            second = third;
            third = fourth;
            fourth = fifth;
        }
        fifth = fourth;
        fourth = third;
        third = second;
        second = top;
        top = total;
    }
    write_result(upper_index(line, run), top);
}
