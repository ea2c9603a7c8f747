//! Folds of integers.
//!
//! Every operation on integers is exact and associative, so a running result equals the tree's. It
//! is kept for a short run of elements at a time, in the first-level cache, while simple loops that
//! the compiler vectorises each make a pass over it.

mod average;
pub(super) mod passes;

use std::mem;
use std::ops::Range;

use super::simd::{self, LINE_BYTES, PREFETCH_BYTES, Scratch};
use super::{Fold, transfer};

/// Short enough that the reads of one run overlap with the passes over the run before.
const RUN_BYTES: usize = 2048;

/// Folds the elements of `block`.
///
/// # Safety
///
/// The demands of [`super::reduce`] hold for those elements.
pub(super) unsafe fn fold(fold: &Fold, block: Range<usize>) {
    let Fold {
        level, reduction, ..
    } = *fold;
    let widens = fold.value_bytes(true) != fold.value_bytes(false);
    let step = RUN_BYTES / fold.value_bytes(true);
    let mut scratch = [const { Scratch::<RUN_BYTES>::new() }; 3];
    // Passes write to `free`, which then changes places with `taken`: a loop that writes over its
    // input is not vectorised.
    let [mut free, mut taken, widened] = scratch.each_mut().map(Scratch::as_mut_ptr);

    for start in block.clone().step_by(step) {
        let count = step.min(block.end - start);
        // SAFETY: each operand has `count` values at `start`, and each scratch has room for as many
        // partial results. The outputs are written last, so they may be inputs.
        unsafe {
            let partials = |index: usize, room: *mut u8| {
                let input = fold.inputs[index];
                let data = fold.locate(input, start);
                // The next run then arrives during the passes over this one.
                for line in (0..count * fold.value_bytes(input.partial)).step_by(LINE_BYTES) {
                    simd::prefetch(data.wrapping_add(PREFETCH_BYTES + line));
                }
                if input.partial || !widens {
                    return data;
                }
                average::widen(level, reduction.dtype, data, room, count);
                room.cast_const()
            };
            let mut result = partials(0, taken);
            for index in 1..fold.inputs.len() {
                let operands = [result, partials(index, widened)];
                passes::combine(level, reduction, operands, free, count);
                result = free;
                mem::swap(&mut free, &mut taken);
            }
            if fold.finish && widens {
                average::divide(level, reduction, result, free, count);
                result = free;
            }
            let bytes = fold.output_bytes();
            for output in fold.outputs {
                transfer::forward(
                    level,
                    result,
                    output.add(start * bytes),
                    count * bytes,
                    fold.stream,
                );
            }
        }
    }
}
