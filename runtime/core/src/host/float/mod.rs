//! Folds of floats: brings any number of operands and any length to the shape of the [`kernel`].

mod float8;
mod format;
mod kernel;
mod overflow;

use std::ops::Range;
use std::ptr;

use allfold_plan::Op;

use self::kernel::{MAX_INPUTS, UNIT};
use super::simd::Scratch;
use super::{Fold, Operand};

/// How much of each subtree's result is held at a time. All of them fit the first-level cache.
const SUBTREE_BYTES: usize = 2048;

/// A unit of the widest type.
const UNIT_BYTES: usize = UNIT * size_of::<f64>();

const NO_OPERAND: Operand = Operand::new(ptr::null(), false);

/// Folds the elements of `block`, and says whether it wrote to a scaled plane.
///
/// # Safety
///
/// The demands of [`super::reduce`] hold for those elements.
pub(super) unsafe fn fold(fold: &Fold, block: Range<usize>) -> bool {
    let (mut start, mut has_scaled) = (block.start, false);
    loop {
        // SAFETY: inputs and outputs are both taken at the rest of the block.
        start += unsafe { fold_at(fold, start, start, block.end - start) };
        if start == block.end {
            return has_scaled;
        }
        let end = block.end.min(start + overflow::RUN);
        // SAFETY: these values are in the block, and no output has overwritten them yet.
        has_scaled |= unsafe { overflow::fold(fold, start..end) };
        start = end;
    }
}

/// Folds `count` values from index `from` of the inputs to index `to` of the outputs. Returns how
/// many it wrote, which is fewer where the [`kernel`] stops.
///
/// # Safety
///
/// The demands of [`super::reduce`] hold for those values.
#[inline]
unsafe fn fold_at(fold: &Fold, from: usize, to: usize, count: usize) -> usize {
    let whole = count - count % UNIT;
    // SAFETY: the two parts cover the values, and each call gets the shape that it asks for.
    unsafe {
        if fold.inputs.len() > MAX_INPUTS {
            return fold_subtrees(fold, from, to, count);
        }
        if fold.reduction.dtype.float8().is_some() {
            float8::fold(fold, from, to, count);
            return count;
        }
        let mut done = 0;
        if whole > 0 {
            done = kernel::run(fold, from, to, whole);
        }
        if done == whole && whole < count {
            done += fold_padded(fold, from + whole, to + whole, count - whole);
        }
        done
    }
}

/// `fold` for work in the cache, with a sum in place of an average: it neither stops nor divides.
fn unchecked<'a>(fold: &Fold<'a>) -> Fold<'a> {
    let mut fold = Fold {
        stream: false,
        ..*fold
    };
    if fold.reduction.op == Op::Avg {
        fold.reduction.op = Op::Sum;
    }
    fold
}

/// Folds many operands. Runs of a power of two are subtrees, and the tree over their results is the
/// top of the whole tree, so the order is the same.
///
/// # Safety
///
/// As for [`fold_at`].
#[inline(never)]
unsafe fn fold_subtrees(fold: &Fold, from: usize, to: usize, count: usize) -> usize {
    let run = MAX_INPUTS.pow((fold.inputs.len() - 1).ilog(MAX_INPUTS));
    let step = SUBTREE_BYTES / fold.value_bytes(true);
    let mut scratch = Scratch::<{ MAX_INPUTS * SUBTREE_BYTES }>::new();
    let scratch = scratch.as_mut_ptr();
    let mut results = [NO_OPERAND; MAX_INPUTS];
    for done in (0..count).step_by(step) {
        let count = step.min(count - done);
        for (index, inputs) in fold.inputs.chunks(run).enumerate() {
            let data = scratch.wrapping_add(index * SUBTREE_BYTES);
            results[index] = Operand::new(data, true);
            // A sum that is not finite stays so up to the top, and only the top need stop for it.
            let subtree = Fold {
                inputs,
                outputs: &[data],
                finish: false,
                ..unchecked(fold)
            };
            // SAFETY: the subtree's own part of the scratch has room for `step` partial results.
            unsafe { fold_at(&subtree, from + done, 0, count) };
        }
        let inputs = &results[..fold.inputs.len().div_ceil(run)];
        // SAFETY: each of these inputs was just given `count` partial results.
        let written = unsafe { fold_at(&Fold { inputs, ..*fold }, 0, to + done, count) };
        if written < count {
            return done + written;
        }
    }
    count
}

/// Folds less than a unit, through copies that are padded to one.
///
/// # Safety
///
/// As for [`fold_at`], with `count` below [`UNIT`] and at most [`MAX_INPUTS`] inputs.
#[inline(never)]
unsafe fn fold_padded(fold: &Fold, from: usize, to: usize, count: usize) -> usize {
    let mut scratch = Scratch::<{ (MAX_INPUTS + 1) * UNIT_BYTES }>::new();
    let result = scratch.as_mut_ptr();
    let mut copies = [NO_OPERAND; MAX_INPUTS];
    for (index, &input) in fold.inputs.iter().enumerate() {
        let data = result.wrapping_add((index + 1) * UNIT_BYTES);
        let bytes = fold.value_bytes(input.partial);
        // SAFETY: the input has `count` values, and its own part of the scratch holds a unit.
        unsafe {
            ptr::write_bytes(data, 0, UNIT * bytes);
            ptr::copy_nonoverlapping(fold.locate(input, from), data, count * bytes);
        }
        copies[index] = Operand { data, ..input };
    }
    let padded = Fold {
        inputs: &copies[..fold.inputs.len()],
        outputs: &[result],
        stream: false,
        ..*fold
    };
    // SAFETY: each copy is a whole unit, and the result has room for one.
    let count = count.min(unsafe { kernel::run(&padded, 0, 0, UNIT) });
    let bytes = fold.output_bytes();
    for output in fold.outputs {
        // SAFETY: the output has room for `count` values at `to`, and is not the scratch.
        unsafe { ptr::copy_nonoverlapping(result, output.add(to * bytes), count * bytes) };
    }
    count
}
