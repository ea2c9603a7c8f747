// Folds exactly the units that `try_unit` left untouched: bit `i` of `steps` is the invocation's
// unit `i`. One loop serves them all, so that the rare path is compiled once.
fn redo_units(first: u32, steps: u32) {
    // lavapipe skips a branch that no invocation takes, but runs a loop's body once regardless.
    if steps != 0u {
        var left = steps;
        loop {
            fold_unit(first + UNIT_STRIDE * firstTrailingBit(left));
            continuing {
                left &= left - 1u;
                break if left == 0u;
            }
        }
    }
}
