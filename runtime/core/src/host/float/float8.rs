//! Folds of 8-bit floats. A short run at a time is widened, folded by the [kernel](super::kernel)
//! and narrowed, all in the first-level cache.

use allfold_plan::{DType, Float8};

use super::kernel::MAX_INPUTS;
use super::{NO_OPERAND, fold_at, unchecked};
use crate::host::integer::passes::map;
use crate::host::simd::Scratch;
use crate::host::{Fold, Operand, transfer};

/// The values in a run.
const RUN: usize = 512;
const WIDE_BYTES: usize = RUN * size_of::<f32>();

/// Folds `count` values from index `from` of the inputs to index `to` of the outputs.
///
/// # Safety
///
/// The demands of [`crate::host::reduce`] hold for those values, and there are at most
/// [`MAX_INPUTS`] inputs.
#[inline(never)]
pub(super) unsafe fn fold(fold: &Fold, from: usize, to: usize, count: usize) {
    let mut scratch = Scratch::<{ (MAX_INPUTS + 2) * WIDE_BYTES }>::new();
    let scratch = scratch.as_mut_ptr();
    let room = |index: usize| scratch.wrapping_add(index * WIDE_BYTES);
    let (totals, results) = (room(MAX_INPUTS), room(MAX_INPUTS + 1));
    let mut operands = [NO_OPERAND; MAX_INPUTS];
    for done in (0..count).step_by(RUN) {
        let count = RUN.min(count - done);
        // SAFETY: each operand has `count` values there, and each room holds as many of f32. The
        // outputs are written last, so they may be inputs.
        unsafe {
            for (index, &input) in fold.inputs.iter().enumerate() {
                let mut data = fold.locate(input, from + done);
                if !input.partial {
                    widen(fold, data, room(index), count);
                    data = room(index);
                }
                operands[index] = Operand { data, ..input };
            }
            let mut wide = Fold {
                inputs: &operands[..fold.inputs.len()],
                outputs: &[totals],
                finish: false,
                ..unchecked(fold)
            };
            wide.reduction.dtype = DType::F32;
            fold_at(&wide, 0, 0, count);
            if fold.finish {
                narrow(fold, totals, results, count);
            }
            let (result, bytes) = (
                if fold.finish { results } else { totals },
                fold.output_bytes(),
            );
            for output in fold.outputs {
                let output = output.add((to + done) * bytes);
                transfer::forward(fold.level, result, output, count * bytes, fold.stream);
            }
        }
    }
}

/// # Safety
///
/// `from` holds `count` elements, and `to` has room for as many of f32.
unsafe fn widen(fold: &Fold, from: *const u8, to: *mut u8, count: usize) {
    // SAFETY: the types are those of the contract.
    unsafe {
        match fold.reduction.dtype {
            DType::F8E4M3 => map(fold.level, from, to, count, |x| Float8::E4M3.widen(x)),
            _ => map(fold.level, from, to, count, |x| Float8::E5M2.widen(x)),
        }
    }
}

/// # Safety
///
/// `from` holds `count` totals in f32, and `to` has room for as many elements.
unsafe fn narrow(fold: &Fold, from: *const u8, to: *mut u8, count: usize) {
    let divisor = fold.reduction.divisor() as f32;
    let e4m3 = move |total: f32| Float8::E4M3.narrow(total / divisor);
    let e5m2 = move |total: f32| Float8::E5M2.narrow(total / divisor);
    // SAFETY: the types are those of the contract.
    unsafe {
        match fold.reduction.dtype {
            DType::F8E4M3 => map(fold.level, from, to, count, e4m3),
            _ => map(fold.level, from, to, count, e5m2),
        }
    }
}
