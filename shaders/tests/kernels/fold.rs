//! The fold kernels give the reference's bits on every adapter.

use allfold_plan::{DType, Kernel, MAX_RANKS, Op};
use allfold_shaders::{fold_probe, fold_source, fold_workgroups, probe_weights, weight_vectors};

use crate::inputs::{self, Random};
use crate::{gpu, reference, shapes};

const FLOATS: [DType; 4] = [DType::F16, DType::Bf16, DType::F32, DType::F64];

/// Prime, so that the last workgroup is never full.
const UNITS: usize = 1031;
const CHUNK_UNITS: usize = (4 << 20) / Kernel::UNIT_BYTES as usize;

/// Runs `kernel` on its probe, followed by `units` units of random values.
fn check(kernel: Kernel, units: usize) {
    let random = inputs::operands(&kernel, units, &mut Random::new(kernel));
    let join = |(operand, (probe, random)): (usize, (Vec<u8>, Vec<u8>))| {
        let partial = reference::is_partial(&kernel, operand);
        let planes = 1 + usize::from(reference::has_scaled_plane(&kernel, partial));
        let pairs = (probe.chunks(probe.len() / planes)).zip(random.chunks(random.len() / planes));
        Vec::from_iter(pairs.flat_map(|(probe, random)| [probe, random].concat()))
    };
    let operands = fold_probe(&kernel).into_iter().zip(random).enumerate();
    check_on(kernel, &Vec::from_iter(operands.map(join)));
}

fn check_on(kernel: Kernel, operands: &[Vec<u8>]) {
    let expected = reference::expected(&kernel, operands);
    let size = reference::size(kernel.reduction, !kernel.finish);
    let elements = reference::elements(&kernel, operands);
    let units = elements as u64 * kernel.reduction.dtype.bytes() / Kernel::UNIT_BYTES;

    let stale = vec![0xa5; expected.len()];
    let mut bindings: Vec<&[u8]> = operands.iter().map(Vec::as_slice).collect();
    let output = kernel
        .in_place
        .map_or(&stale[..], |operand| bindings.remove(operand.into()));
    bindings.insert(0, output);
    let (storage, weights) = (
        bindings.len(),
        weight_vectors(&kernel, probe_weights(&kernel)),
    );
    bindings.extend((kernel.reduction.is_weighted).then_some(bytemuck::bytes_of(&weights)));

    for gpu in gpu::all()
        .iter()
        .filter(|gpu| gpu.storage_bindings() >= storage)
    {
        let actual = gpu.run(
            &gpu.compile(&fold_source(&kernel, gpu.words(&kernel))),
            &bindings,
            fold_workgroups(&kernel, units as u32),
        );
        let actual = reference::normalised(&kernel, &actual);
        for (index, (actual, expected)) in
            actual.chunks(size).zip(expected.chunks(size)).enumerate()
        {
            assert!(
                actual == expected,
                "{}: {kernel:?} gave the bytes {actual:02x?}, not {expected:02x?}, for {:?} at {index}",
                gpu.name,
                reference::column(&kernel, operands, index % elements),
            );
        }
    }
}

#[test]
fn every_reduction_is_exact_in_mixed_layouts() {
    for kernel in shapes::steps() {
        check(kernel, UNITS);
    }
}

#[test]
fn float_pairs_are_exact_in_place() {
    for (dtype, op) in shapes::reductions().filter(|(dtype, _)| dtype.is_float()) {
        check(
            Kernel {
                in_place: Some(0),
                ..shapes::whole(dtype, op, 2)
            },
            16 * UNITS,
        );
    }
}

#[test]
fn every_input_count_folds_in_tree_order() {
    for inputs in 1..=Kernel::MAX_INPUTS {
        check(shapes::whole(DType::F32, Op::Avg, inputs), UNITS);
    }
}

#[test]
fn d3_an_averages_partial_results_pass_the_top_of_their_type() {
    for dtype in [DType::Bf16, DType::F32, DType::F64] {
        for (partial_inputs, finish) in [(0, false), (0b011, false), (0b101, true)] {
            let mut kernel = shapes::whole(dtype, Op::Avg, 3);
            (kernel.partial_inputs, kernel.finish) = (partial_inputs, finish);
            kernel.reduction.ranks = 12;
            check(kernel, UNITS);
        }
    }
}

#[test]
fn averages_divide_exactly_by_small_and_large_groups() {
    for dtype in [
        DType::F32,
        DType::F64,
        DType::I16,
        DType::I32,
        DType::I64,
        DType::U64,
    ] {
        for ranks in [1, 7, 65, 1023] {
            check(shapes::finishing(dtype, Op::Avg, ranks), 4 * UNITS);
        }
    }
}

#[test]
fn every_16_bit_float_widens_exactly() {
    let all = [(0..=u16::MAX).flat_map(u16::to_le_bytes).collect()];
    for dtype in [DType::F16, DType::Bf16] {
        for finish in [false, true] {
            check_on(
                Kernel {
                    finish,
                    ..shapes::whole(dtype, Op::Sum, 1)
                },
                &all,
            );
        }
    }
}

#[test]
fn f32_rounds_to_16_bits_on_both_sides_of_every_tie() {
    let near_ties = (0..1u32 << 20).flat_map(|high| [0, 1, 0xfff].map(|low| (high << 12) | low));
    let all = [near_ties.flat_map(u32::to_le_bytes).collect()];
    for dtype in [DType::F16, DType::Bf16] {
        check_on(shapes::finishing(dtype, Op::Prod, 8), &all);
    }
}

#[test]
fn every_8_bit_float_widens_and_f32_rounds_to_it_on_both_sides_of_every_tie() {
    let near_ties = (0..1u32 << 13).flat_map(|high| [0, 1, 0x7ffff].map(|low| (high << 19) | low));
    let near_ties = [near_ties.flat_map(u32::to_le_bytes).collect()];
    for dtype in [DType::F8E4M3, DType::F8E5M2] {
        let mut widening = shapes::whole(dtype, Op::Sum, 1);
        widening.finish = false;
        check_on(widening, &[(0..=u8::MAX).collect()]);
        check_on(shapes::finishing(dtype, Op::Prod, 8), &near_ties);
    }
}

#[test]
fn one_unit_and_the_largest_chunk_each_take_one_dispatch() {
    let kernel = shapes::whole(DType::F32, Op::Sum, 2);
    for units in [1, CHUNK_UNITS] {
        assert!(fold_workgroups(&kernel, units as u32) <= 65_535);
        check_on(
            kernel,
            &inputs::operands(&kernel, units, &mut Random::new(units)),
        );
    }
}

#[test]
#[ignore = "takes minutes; run it after changing float arithmetic"]
fn float_arithmetic_is_exact_on_millions_of_values() {
    for dtype in FLOATS {
        for op in [Op::Sum, Op::Prod, Op::Avg] {
            check(shapes::whole(dtype, op, 2), 8 * CHUNK_UNITS);
            check(shapes::whole(dtype, op, 3), 2 * CHUNK_UNITS);
            check(shapes::whole(dtype, op, 8), CHUNK_UNITS);
        }
        for ranks in [3, 5, 6, 7, 63, 64, 65, 641, 1023, MAX_RANKS] {
            check(shapes::finishing(dtype, Op::Avg, ranks), 2 * CHUNK_UNITS);
        }
    }
}

#[test]
#[ignore = "takes minutes; run it after changing the generator"]
fn every_reduction_is_exact_at_every_input_count() {
    let mut random = Random::new("all counts");
    for (dtype, op) in shapes::reductions() {
        for inputs in 1..=Kernel::MAX_INPUTS {
            let finish = random.below(3) != 0;
            check(shapes::step(dtype, op, inputs, finish, &mut random), UNITS);
        }
    }
}
