//! The fold kernels give the reference's bits.

use allfold_plan::{DType, Kernel, MAX_RANKS, Op};
use allfold_shaders::cuda::FoldParameters;
use allfold_shaders::{fold_probe, probe_weights};

use super::*;
use crate::inputs::{self, Random};
use crate::reference::{self, size};
use crate::shapes;

/// Each operand ends with its allocation.
fn check(kernel: &Kernel, operands: &[Vec<u8>], stream: CUstream) {
    let reduction = kernel.reduction;
    let expected = reference::expected(kernel, operands);
    let inputs: Vec<_> = operands.iter().map(|data| upload(data, 0)).collect();
    let output = match kernel.in_place {
        Some(operand) => inputs[usize::from(operand)],
        None => upload(&vec![0xee; expected.len()], 0),
    };
    let value_bytes = size(reduction, !kernel.finish);
    let elements = reference::elements(kernel, operands);
    let units = elements as u64 * reduction.dtype.bytes() / Kernel::UNIT_BYTES;
    let parameters = FoldParameters::new(kernel, &inputs, probe_weights(kernel), output, units);
    // Where that is fewer, blocks take several turns.
    launch(
        Entry::fold(kernel),
        parameters,
        parameters.blocks().min(2),
        stream,
    );

    let found = reference::normalised(kernel, &download(output, expected.len(), stream));
    for (index, (found, expected)) in
        (found.chunks(value_bytes).zip(expected.chunks(value_bytes))).enumerate()
    {
        assert!(
            expected == found,
            "{kernel:?} gives {found:x?} and not {expected:x?} for {:?}",
            reference::column(kernel, operands, index % elements)
        );
    }
}

#[test]
fn every_reduction_of_any_number_of_operands_is_exact() {
    on_cards("", |_| {
        let (mut random, stream) = (Random::new("folds"), stream());
        for (dtype, op) in shapes::reductions() {
            for inputs in 1..=Kernel::MAX_INPUTS {
                let step = shapes::step(dtype, op, inputs, inputs % 2 == 0, &mut random);
                for kernel in [shapes::whole(dtype, op, inputs), step] {
                    let operands = inputs::operands(&kernel, 21, &mut random);
                    check(&kernel, &operands, stream);
                }
            }
        }
    });
}

#[test]
fn long_operands_and_the_probes_are_exact() {
    on_cards("", |_| {
        let (mut random, stream) = (Random::new("long"), stream());
        for kernel in shapes::steps() {
            check(&kernel, &fold_probe(&kernel), stream);
        }
        for dtype in DType::ALL {
            let kernel = shapes::whole(dtype, Op::Avg, 3);
            let operands = inputs::operands(&kernel, 1100, &mut random);
            check(&kernel, &operands, stream);
        }
    });
}

#[test]
fn averages_divide_exactly_by_any_number_of_ranks() {
    on_cards("", |_| {
        let (mut random, stream) = (Random::new("averages"), stream());
        for dtype in DType::ALL {
            for ranks in [1, 2, 3, 7, 255, 257, MAX_RANKS - 1, MAX_RANKS] {
                let kernel = shapes::finishing(dtype, Op::Avg, ranks);
                check(
                    &kernel,
                    &inputs::operands(&kernel, 100, &mut random),
                    stream,
                );
            }
        }
    });
}

#[test]
fn every_16_bit_float_widens_and_every_tie_rounds_to_even() {
    on_cards("", |_| {
        let stream = stream();
        for dtype in [DType::F16, DType::Bf16] {
            let all: Vec<_> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
            let mut widening = shapes::whole(dtype, Op::Sum, 1);
            widening.finish = false;
            check(&widening, std::slice::from_ref(&all), stream);
            // The average of two neighbours is a tie.
            let next = [&all[2..], &all[..2]].concat();
            check(&shapes::whole(dtype, Op::Avg, 2), &[all, next], stream);
        }
    });
}

#[test]
fn every_8_bit_float_widens_and_every_tie_rounds_to_even() {
    on_cards("", |_| {
        let stream = stream();
        let near_ties =
            (0..1u32 << 13).flat_map(|high| [0, 1, 0x7ffff].map(|low| (high << 19) | low));
        let near_ties = [near_ties.flat_map(u32::to_le_bytes).collect()];
        for dtype in [DType::F8E4M3, DType::F8E5M2] {
            let mut widening = shapes::whole(dtype, Op::Sum, 1);
            widening.finish = false;
            check(&widening, &[(0..=u8::MAX).collect()], stream);
            check(&shapes::finishing(dtype, Op::Prod, 8), &near_ties, stream);
        }
    });
}
