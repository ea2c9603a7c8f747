//! The loop that folds floats: one read of each input and one write of each output, with the whole
//! tree in registers.
//!
//! The number of operands and their layouts are branches inside the loop. They go the same way on
//! every turn and each covers four vectors, so one loop for each type, operation and instruction
//! set serves every fold. Only a sum of two has so little else to do that it gets loops of its own.

use std::cell::Cell;

use allfold_plan::{DType, Op};

use super::format::{Accumulator, Bf16, F16, Format};
use crate::host::simd::{Halves, Kernel, Vector, four};
use crate::host::{Fold, Operand};

/// The widest fold of one pass.
pub(super) const MAX_INPUTS: usize = 8;

/// The kernel works on multiples of this many values: four of the widest vectors.
pub(super) const UNIT: usize = 64;

/// Folds `count` values from index `from` of the inputs to index `to` of the outputs, and returns
/// how many it wrote. An average stops before the first vectors whose sums may have overflowed.
///
/// # Safety
///
/// The demands of [`crate::host::reduce`] hold for those values, `count` is a multiple of [`UNIT`],
/// and there are at most [`MAX_INPUTS`] inputs.
pub(super) unsafe fn run(fold: &Fold, from: usize, to: usize, count: usize) -> usize {
    let written = Cell::new(count);
    // SAFETY: the kernel demands what this function does.
    unsafe {
        fold.level.run(Pass {
            fold,
            from,
            to,
            count,
            written: &written,
        });
    }
    written.get()
}

/// The arguments of [`run`], with its demands.
#[derive(Clone, Copy)]
struct Pass<'a> {
    fold: &'a Fold<'a>,
    from: usize,
    to: usize,
    count: usize,
    /// It is lowered if the pass stops early.
    written: &'a Cell<usize>,
}

impl Kernel for Pass<'_> {
    #[inline(always)]
    unsafe fn run<F32: Halves, F64: Vector>(self) {
        // SAFETY: the vector is the accumulator of the type, and the format is its own.
        unsafe {
            match self.fold.reduction.dtype {
                DType::F16 => self.run_as::<F32, F16>(),
                DType::Bf16 => self.run_as::<F32, Bf16>(),
                DType::F32 => self.run_as::<F32, Accumulator>(),
                DType::F64 => self.run_as::<F64, Accumulator>(),
                other => unreachable!("{other} is not a float of 16 bits or more"),
            }
        }
    }
}

impl Pass<'_> {
    /// # Safety
    ///
    /// The processor has `V`, which holds partial results, and elements have the format `F`.
    #[inline(always)]
    unsafe fn run_as<V: Vector, F: Format<V>>(self) {
        let Fold {
            reduction,
            inputs,
            outputs,
            finish,
            ..
        } = *self.fold;
        // SAFETY: every arm passes on the fold's own operands and operation. Constants and arrays
        // of a known length let the compiler drop the branches on them.
        unsafe {
            match reduction.op {
                op if reduction.is_weighted => {
                    let op = if op == Op::Avg { op } else { Op::Sum };
                    self.sweep::<V, F, true>(op, inputs, outputs, finish)
                }
                Op::Prod => self.sweep::<V, F, false>(Op::Prod, inputs, outputs, finish),
                Op::Min => self.sweep::<V, F, false>(Op::Min, inputs, outputs, finish),
                Op::Max => self.sweep::<V, F, false>(Op::Max, inputs, outputs, finish),
                Op::Avg => self.add::<V, F>(Op::Avg),
                _ => self.add::<V, F>(Op::Sum),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::run_as`], and `op` is the fold's.
    #[inline(always)]
    unsafe fn add<V: Vector, F: Format<V>>(self, op: Op) {
        let Fold {
            inputs,
            outputs,
            finish,
            ..
        } = *self.fold;
        // SAFETY: as in `run_as`.
        unsafe {
            match *inputs {
                [a, b] if finish && !a.partial && !b.partial && outputs.len() <= 2 => {
                    let partial = false;
                    let pair = [Operand { partial, ..a }, Operand { partial, ..b }];
                    match *outputs {
                        [one] => self.sweep::<V, F, false>(op, &pair, &[one], true),
                        [one, two] => self.sweep::<V, F, false>(op, &pair, &[one, two], true),
                        _ => {}
                    }
                }
                _ => self.sweep::<V, F, false>(op, inputs, outputs, finish),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::run_as`]. The arguments equal the fold's.
    #[inline(always)]
    unsafe fn sweep<V: Vector, F: Format<V>, const WEIGHS: bool>(
        self,
        op: Op,
        inputs: &[Operand],
        outputs: &[*mut u8],
        finish: bool,
    ) {
        let Fold {
            reduction, stream, ..
        } = *self.fold;
        let averages = matches!(op, Op::Avg);
        // The reciprocal of a power of two is exact, so the product rounds as the quotient does.
        let by_reciprocal = reduction.divisor().is_power_of_two();
        let ranks = f64::from(reduction.divisor());
        // SAFETY: each turn touches four vectors of values below `count`, a multiple of that many.
        // It reads all before it writes any, so an output may be an input.
        unsafe {
            let scale = V::splat(if by_reciprocal { ranks.recip() } else { ranks });
            let mut done = 0;
            while done < self.count {
                let from = self.from.wrapping_add(done);
                let mut values = fold_four::<V, F, WEIGHS>(op, inputs, from);
                if let Some(rest @ [_, ..]) = inputs.get(4..) {
                    values = combine(op, values, fold_four::<V, F, WEIGHS>(op, rest, from));
                }
                if averages {
                    // One test serves all four, and leaves no NaN to make canonical.
                    let [a, b, c, d] = values;
                    if !a.add(b).add(c.add(d)).is_finite() {
                        return self.written.set(done);
                    }
                    if finish && by_reciprocal {
                        values = four!(i => values[i].mul(scale));
                    } else if finish {
                        values = four!(i => values[i].div(scale));
                    }
                } else if finish {
                    values = four!(i => values[i].canonical());
                }
                let to = self.to.wrapping_add(done);
                if finish {
                    F::write(values, outputs, to, stream);
                } else {
                    Accumulator::write(values, outputs, to, stream);
                }
                done = done.wrapping_add(4 * V::LANES);
            }
        }
    }
}

/// The tree over the first four of `inputs`, or over all if they are fewer.
///
/// # Safety
///
/// The processor has `V`, and there are inputs, each with four vectors of values at `index`.
#[inline(always)]
unsafe fn fold_four<V: Vector, F: Format<V>, const WEIGHS: bool>(
    op: Op,
    inputs: &[Operand],
    index: usize,
) -> [V; 4] {
    // SAFETY: the contract is this function's own, and neither list is empty.
    unsafe {
        let left = fold_two::<V, F, WEIGHS>(op, inputs, index);
        match inputs {
            [_, _, rest @ ..] if !rest.is_empty() => {
                combine(op, left, fold_two::<V, F, WEIGHS>(op, rest, index))
            }
            _ => left,
        }
    }
}

/// # Safety
///
/// As for [`fold_four`].
#[inline(always)]
unsafe fn fold_two<V: Vector, F: Format<V>, const WEIGHS: bool>(
    op: Op,
    inputs: &[Operand],
    index: usize,
) -> [V; 4] {
    // SAFETY: the contract is this function's own.
    unsafe {
        let left = read::<V, F, WEIGHS>(inputs[0], index);
        match inputs {
            [_, right, ..] => combine(op, left, read::<V, F, WEIGHS>(*right, index)),
            _ => left,
        }
    }
}

/// # Safety
///
/// As for [`fold_four`].
#[inline(always)]
unsafe fn read<V: Vector, F: Format<V>, const WEIGHS: bool>(
    input: Operand,
    index: usize,
) -> [V; 4] {
    // SAFETY: the format is that of the operand.
    unsafe {
        let values: [V; 4] = if input.partial {
            Accumulator::read(input.data, index)
        } else {
            F::read(input.data, index)
        };
        if !WEIGHS {
            return values;
        }
        let weight = V::splat(input.weight);
        four!(i => values[i].mul(weight))
    }
}

/// # Safety
///
/// The processor has `V`.
#[inline(always)]
unsafe fn combine<V: Vector>(op: Op, left: [V; 4], right: [V; 4]) -> [V; 4] {
    // SAFETY: arithmetic needs only the instructions.
    unsafe {
        match op {
            Op::Prod => four!(i => left[i].mul(right[i])),
            Op::Min => four!(i => left[i].min(right[i])),
            Op::Max => four!(i => left[i].max(right[i])),
            _ => four!(i => left[i].add(right[i])),
        }
    }
}
