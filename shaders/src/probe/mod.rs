//! Inputs on which a faulty driver gives a wrong answer.
//!
//! A probe is a table of element bits with a *column* for each result and a row for each operand.

mod floats;
mod integers;
mod random;
mod tiles;

use allfold_plan::{DType, Float8, Kernel, Op, Reduction};
use half::{bf16, f16};

use crate::layout::is_partial;
use random::Random;
pub use tiles::{line_probe, tree_probe};

/// A whole number of units of every type.
const COLUMNS: usize = 2048;

/// The inputs of the known-answer probe for `kernel`: the bytes of each operand, in its layout.
///
/// They are the same on every call, and cover a whole number of units. A NaN among partial results
/// may have any payload, so compare those as floats.
pub fn fold_probe(kernel: &Kernel) -> Vec<Vec<u8>> {
    let reduction = kernel.reduction;
    let inputs = usize::from(kernel.inputs);
    let mut random = Random::default();
    let columns = if reduction.dtype.is_float() {
        floats::columns(reduction, inputs, &mut random)
    } else {
        integers::columns(reduction.dtype, inputs, &mut random)
    };

    // Together the operands stand for no more values than the whole fold takes.
    let spare_ranks = reduction.ranks.saturating_sub(kernel.inputs.into());
    let partial_ranks = 1 + spare_ranks / kernel.partial_inputs.count_ones().max(1);

    let operand_bytes = |operand: u8| {
        let mut planes = [Vec::new(), Vec::new()];
        for column in &columns {
            let element = column[usize::from(operand)];
            let (bits, size) = if is_partial(kernel, operand) {
                (
                    partial(reduction, element, partial_ranks),
                    reduction.partial_bytes(),
                )
            } else {
                (element.into(), reduction.dtype.bytes())
            };
            if is_partial(kernel, operand) && reduction.has_scaled_plane() {
                for (plane, bits) in planes.iter_mut().zip(floats::planes(bits as u64, size)) {
                    plane.extend(&bits.to_le_bytes()[..size as usize]);
                }
            } else {
                planes[0].extend(&bits.to_le_bytes()[..size as usize]);
            }
        }
        planes.concat()
    };
    (0..kernel.inputs).map(operand_bytes).collect()
}

/// The weight of each operand in the probe for `kernel`, if it has weights. The first are near 1, so
/// that the probe's values keep their aims, and none of their products is exact.
pub fn probe_weights(kernel: &Kernel) -> &'static [f64] {
    let all = &[0.7, 0.9, -1.3, 1.0 / 3.0, 1.0, 3e-39, 0.0, 1e6];
    &all[..usize::from(kernel.inputs * u8::from(kernel.reduction.is_weighted))]
}

/// The bits of a partial result that `ranks` values could fold to, made from one element.
fn partial(Reduction { dtype, op, .. }: Reduction, element: u64, ranks: u32) -> u128 {
    let widen = match dtype {
        DType::F16 => |bits| f16::from_bits(bits).to_f32(),
        DType::Bf16 => |bits| bf16::from_bits(bits).to_f32(),
        DType::F8E4M3 => |bits| Float8::E4M3.widen(bits as u8),
        DType::F8E5M2 => |bits| Float8::E5M2.widen(bits as u8),
        _ if dtype.is_float() || op != Op::Avg => return element.into(),
        _ => return (integers::value(dtype, element) * i128::from(ranks)) as u128,
    };
    let value = widen(element as u16);
    let magnitude = element as u16 & (u16::MAX >> (17 - 8 * dtype.bytes()));
    // Half the values take in a second element, to use the bits that only the accumulator has.
    let folded = match op {
        _ if ranks == 1 || element & 2 == 0 => value,
        Op::Sum | Op::Avg => value + widen(magnitude / 8 * 7),
        Op::Prod => value * (1.0 + 1.0 / 128.0),
        _ => value,
    };
    folded.to_bits().into()
}

/// Appends a column for each ordered pair of `values`. The pair's rows vary, so that it meets at
/// every level of the tree, and `filler` makes the other rows from the first of the pair.
fn push_pairs(
    columns: &mut Vec<Vec<u64>>,
    values: &[u64],
    inputs: usize,
    random: &mut Random,
    filler: impl Fn(u64) -> u64,
) {
    for &first in values {
        for &second in values {
            let mut column = vec![filler(first); inputs];
            let row = random.below(inputs.max(2) as u64 - 1) as usize;
            column[row] = first;
            column[(row + 1) % inputs] = second;
            columns.push(column);
        }
    }
}
