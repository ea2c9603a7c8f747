//! The slower way to average a run of values, for when the kernel finds a sum that is not finite.
//!
//! The kernel still converts, as a sum of one operand. The loops between have no branches, so they
//! are vectorised: a buffer of infinities or of huge masks is no rarity.

use std::ops::Range;

use allfold_plan::{DType, tree_split};

use super::{fold_at, unchecked};
use crate::host::simd::{load, store};
use crate::host::unbounded::{Float, Unbounded};
use crate::host::{Fold, Operand};

/// The most values in a run.
pub(super) const RUN: usize = 256;

/// A run's partial results, in their two planes.
struct Planes<F> {
    rounded: [F; RUN],
    scaled: [F; RUN],
}

impl<F: Float> Planes<F> {
    fn new() -> Self {
        Self {
            rounded: [F::of(0.0); RUN],
            scaled: [F::of(0.0); RUN],
        }
    }

    #[inline(always)]
    fn at(&self, index: usize) -> Unbounded<F> {
        Unbounded {
            rounded: self.rounded[index],
            scaled: self.scaled[index],
        }
    }
}

/// Folds at most [`RUN`] values, and says whether it wrote to a scaled plane.
///
/// # Safety
///
/// The demands of [`crate::host::reduce`] hold for those values.
#[inline(never)]
pub(super) unsafe fn fold(fold: &Fold, values: Range<usize>) -> bool {
    // SAFETY: the type is the accumulator of the fold's.
    unsafe {
        match fold.reduction.dtype {
            DType::F64 => fold_as::<f64>(fold, values),
            _ => fold_as::<f32>(fold, values),
        }
    }
}

/// # Safety
///
/// As for [`fold`], and `F` holds its partial results.
unsafe fn fold_as<F: Float>(fold: &Fold, values: Range<usize>) -> bool {
    let mut sums = Planes::<F>::new();
    // SAFETY: the contract is this function's own.
    unsafe { subtree(fold, fold.inputs, &values, &mut sums) };
    if fold.finish && !fold.reduction.is_weighted {
        let ranks = F::of(fold.reduction.ranks.into());
        for index in 0..RUN {
            sums.rounded[index] = sums.at(index).quotient(|sum| sum / ranks);
        }
    }
    let (data, partial) = (sums.rounded.as_ptr().cast(), true);
    let write = Fold {
        inputs: &[Operand::new(data, partial)],
        ..unchecked(fold)
    };
    // SAFETY: the outputs have room for these values, and all inputs have been read.
    unsafe { fold_at(&write, 0, values.start, values.len()) };
    if fold.finish || !fold.reduction.has_scaled_plane() {
        return false;
    }
    let mut has_scaled = false;
    for index in (0..values.len()).filter(|&index| !sums.rounded[index].is_finite()) {
        let offset_bytes = fold.scaled_offset_bytes + (values.start + index) * size_of::<F>();
        for output in fold.outputs {
            // SAFETY: the output has a scaled plane, with room for this value.
            unsafe { store(output.add(offset_bytes), sums.scaled[index]) };
        }
        has_scaled = true;
    }
    has_scaled
}

/// Leaves the fold of `inputs` in `sums`.
///
/// # Safety
///
/// As for [`fold_as`], with `inputs` among the fold's.
unsafe fn subtree<F: Float>(
    fold: &Fold,
    inputs: &[Operand],
    values: &Range<usize>,
    sums: &mut Planes<F>,
) {
    if let [input] = *inputs {
        // SAFETY: the contract is this function's own.
        return unsafe { read(fold, input, values, sums) };
    }
    let ((left, right), mut others) = (inputs.split_at(tree_split(inputs.len())), Planes::new());
    // SAFETY: as above.
    unsafe {
        subtree(fold, left, values, sums);
        subtree(fold, right, values, &mut others);
    }
    if fold.reduction.is_weighted {
        for (sum, &other) in sums.rounded.iter_mut().zip(&others.rounded) {
            let (plain, are_finite) = (*sum + other, sum.is_finite() & other.is_finite());
            // The largest value's bits come just before the infinity's.
            *sum = F::from_word(plain.word() - u64::from(are_finite & !plain.is_finite()));
        }
        return;
    }
    for index in 0..RUN {
        let sum = sums.at(index).add(others.at(index));
        (sums.rounded[index], sums.scaled[index]) = (sum.rounded, sum.scaled);
    }
}

/// # Safety
///
/// As for [`subtree`].
unsafe fn read<F: Float>(fold: &Fold, input: Operand, values: &Range<usize>, to: &mut Planes<F>) {
    let widen = Fold {
        inputs: &[input],
        outputs: &[to.rounded.as_mut_ptr().cast()],
        finish: false,
        ..unchecked(fold)
    };
    // SAFETY: the input has these values, and a plane has room for a run of partial results.
    unsafe { fold_at(&widen, values.start, 0, values.len()) };
    to.scaled = to.rounded;
    if input.partial && fold.reduction.has_scaled_plane() {
        for index in (0..values.len()).filter(|&index| !to.rounded[index].is_finite()) {
            let sum = fold.locate(input, values.start + index);
            // SAFETY: the scaled plane is written wherever the first is not finite.
            to.scaled[index] = unsafe { load(sum.add(fold.scaled_offset_bytes)) };
        }
    }
}
