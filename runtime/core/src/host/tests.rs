//! Every level of this processor against a scalar reference.

mod case;
#[cfg(loom)]
mod models;
mod reference;
mod threads;

use allfold_plan::{DType, MAX_RANKS, Op, Reduction};

use self::case::{Case, Guarded, Random};
use self::reference::Value;
use super::{Operand, STREAM_BYTES, copy, reduce};

fn every_reduction() -> impl Iterator<Item = (DType, Op)> {
    DType::ALL
        .into_iter()
        .flat_map(|dtype| Op::ALL.map(|op| (dtype, op)))
        .filter(|(dtype, op)| op.accepts(*dtype))
}

#[test]
fn every_type_and_operation_matches_the_reference() {
    for (dtype, op) in every_reduction() {
        for inputs in 1..=9 {
            Case::new(dtype, op, inputs, 1100).check();
        }
    }
}

#[test]
fn any_length_and_alignment_is_right_and_stays_in_bounds() {
    let edges = [64, 128, 256, 512, 2048]
        .into_iter()
        .flat_map(|n| n - 1..=n + 1);
    for elements in (0..10).chain(edges) {
        for dtype in DType::ALL {
            for (op, inputs, skew) in [
                (Op::Sum, 2, 1),
                (Op::Avg, 3, 5),
                (Op::Max, 10, 3),
                (Op::Xor, 2, 7),
            ] {
                if op.accepts(dtype) {
                    Case {
                        skew,
                        separate: 2,
                        ..Case::new(dtype, op, inputs, elements)
                    }
                    .check();
                }
            }
        }
    }
}

#[test]
fn partial_results_mix_with_elements() {
    for (dtype, op) in every_reduction() {
        for (inputs, partial) in [
            (1, 0),
            (1, 1),
            (2, 0),
            (2, 1),
            (2, 2),
            (3, 7),
            (8, 0x96),
            (11, 0x569),
        ] {
            for finish in [false, true] {
                let mut case = Case::new(dtype, op, inputs, 200);
                case.reduction.ranks += u64::count_ones(partial);
                Case {
                    partial,
                    finish,
                    in_place: true,
                    skew: 1,
                    ..case
                }
                .check();
            }
        }
    }
}

#[test]
fn weights_multiply_the_elements_among_any_number_of_operands() {
    let floats = DType::ALL.into_iter().filter(|dtype| dtype.is_float());
    for (dtype, op) in floats.flat_map(|dtype| [(dtype, Op::Sum), (dtype, Op::Avg)]) {
        for (inputs, partial, finish) in
            [(1, 0, true), (2, 0, true), (5, 6, false), (19, 0x101, true)]
        {
            let case = Case::new(dtype, op, inputs, 1100);
            Case {
                reduction: case.reduction.weighted(),
                partial,
                finish,
                in_place: true,
                ..case
            }
            .check();
        }
    }
}

#[test]
fn all_inputs_may_be_the_outputs() {
    for (dtype, op) in every_reduction() {
        for inputs in [1, 2, 3, 8, 17] {
            let case = Case::new(dtype, op, inputs, 600);
            Case {
                in_place: true,
                separate: 0,
                ..case
            }
            .check();
        }
    }
}

#[test]
fn many_operands_keep_the_order_of_the_tree() {
    for inputs in (10..=73).chain([127, 128, 129, 511, 512, 513, 577, 1023]) {
        Case::new(DType::F32, Op::Sum, inputs, 70).check();
    }
    for (dtype, op) in every_reduction() {
        Case::new(dtype, op, MAX_RANKS as usize, 20).check();
    }
    for dtype in [DType::Bf16, DType::F64] {
        let case = Case::new(dtype, Op::Avg, 600, 600);
        Case {
            in_place: true,
            ..case
        }
        .check();
    }
}

#[test]
fn every_16_bit_float_widens_and_every_tie_rounds_to_even() {
    for dtype in [DType::F16, DType::Bf16] {
        let all: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
        let case = Case::new(dtype, Op::Sum, 1, 1 << 16);
        case.check_data(std::slice::from_ref(&all));
        Case {
            finish: false,
            ..case
        }
        .check_data(&[all]);

        // The top 20 bits of an f32 hold the deciding bit of either type.
        let around_ties = (0..1u32 << 20).step_by(3).flat_map(|top| {
            let tie = top << 12;
            [tie.wrapping_sub(1), tie, tie + 1]
        });
        let data: Vec<u8> = around_ties.flat_map(u32::to_le_bytes).collect();
        Case {
            partial: 1,
            elements: data.len() / 4,
            ..case
        }
        .check_data(&[data]);
    }
}

#[test]
fn every_8_bit_float_widens_and_every_tie_rounds_to_even() {
    for dtype in [DType::F8E4M3, DType::F8E5M2] {
        let (all, case) = (
            [Vec::from_iter(0..=u8::MAX)],
            Case::new(dtype, Op::Sum, 1, 256),
        );
        for finish in [false, true] {
            Case { finish, ..case }.check_data(&all);
        }
        let ties = (0..1u32 << 13).map(|top| top << 19);
        let around_ties = ties.flat_map(|tie| [tie.wrapping_sub(1), tie, tie + 1]);
        Case {
            partial: 1,
            elements: 3 << 13,
            ..case
        }
        .check_data(&[around_ties.flat_map(u32::to_le_bytes).collect()]);
    }
}

#[test]
fn integer_averages_truncate_exactly_for_every_number_of_ranks() {
    let mut random = Random(1);
    for dtype in DType::ALL.into_iter().filter(|dtype| !dtype.is_float()) {
        let span = 1i128 << (8 * dtype.bytes());
        let min = if dtype.is_signed_integer() {
            -span / 2
        } else {
            0
        };
        let max = min + span - 1;
        for ranks in 1..=MAX_RANKS {
            let reduction = Reduction::new(dtype, Op::Avg, ranks);
            let (ranks, size) = (i128::from(ranks), reference::size(reduction, true));
            let mut any = || min + i128::from(random.next()) % span;
            let quotients = [
                min,
                min + 1,
                -1,
                0,
                1,
                1 << 32,
                max - 1,
                max,
                any(),
                any(),
                any(),
                any(),
            ];
            let mut sums = Vec::new();
            for quotient in quotients {
                for remainder in [-1, 0, 1, ranks / 2] {
                    let sum = (quotient * ranks + remainder).clamp(min * ranks, max * ranks);
                    reference::encode(dtype, Value::Integer(sum), size, &mut sums);
                }
            }
            let case = Case::new(dtype, Op::Avg, 1, sums.len() / size);
            Case {
                reduction,
                partial: 1,
                ..case
            }
            .check_data(&[sums]);
        }
    }
}

#[test]
fn large_work_is_right_across_threads() {
    for (dtype, op, inputs, elements) in [
        (DType::F32, Op::Sum, 2, 600_001),
        (DType::F16, Op::Avg, 11, 200_003),
        (DType::I16, Op::Avg, 5, 450_007),
        (DType::U64, Op::Min, 3, 200_000),
    ] {
        let case = Case::new(dtype, op, inputs, elements);
        Case {
            in_place: true,
            separate: 0,
            skew: 3,
            ..case
        }
        .check();
    }
}

#[test]
fn streaming_stores_suit_outputs_of_any_alignment() {
    for dtype in DType::ALL {
        for (inputs, skew, separate) in [(2, 0, 1), (2, 1, 2), (3, 4, 4), (9, 2, 1)] {
            let case = Case::new(dtype, Op::Avg, inputs, 12_345);
            Case {
                stream: true,
                skew,
                separate,
                ..case
            }
            .check();
        }
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[test]
fn the_callers_floating_point_mode_is_ignored_and_kept() {
    use super::float_mode::register;

    fn flushing_and_rounding_down(fold: &dyn Fn()) {
        let unusual = if cfg!(target_arch = "x86_64") {
            1 << 15 | 1 << 13 | 1 << 6
        } else {
            1 << 24 | 1 << 23
        };
        let usual = register::read();
        register::write(usual | unusual);
        fold();
        let after = register::read();
        register::write(usual);
        assert_eq!(
            after & register::CONTROL,
            (usual | unusual) & register::CONTROL
        );
    }

    let caller = flushing_and_rounding_down;
    caller(&|| {
        let tiny = super::with_default_mode(|| std::hint::black_box(1e-40f64) as f32);
        assert_eq!(tiny.to_bits(), 71_362);
    });
    for (dtype, op) in every_reduction() {
        Case {
            caller,
            ..Case::new(dtype, op, 3, 500)
        }
        .check();
    }
    Case {
        caller,
        ..Case::new(DType::F32, Op::Avg, 3, 600_000)
    }
    .check();
}

#[test]
fn reduce_adds_in_pairs() {
    let values = [1.0f32, 1e8, -1e8, 1.0];
    let inputs = values
        .each_ref()
        .map(|value| Operand::new(std::ptr::from_ref(value).cast(), false));
    let reduction = Reduction::new(DType::F32, Op::Sum, 4);
    let mut sum = f32::NAN;
    // SAFETY: each operand is one f32 of its own.
    unsafe {
        reduce(
            reduction,
            &inputs,
            &[(&raw mut sum).cast()],
            1,
            true,
            0,
            false,
        )
    };
    assert_eq!(sum, 0.0);
}

#[test]
fn d3_a_scaled_plane_is_written_only_where_a_sum_overflows() {
    let reduction = Reduction::new(DType::F32, Op::Avg, 2);
    for (value, overflows) in [(f32::MIN / 2.0, false), (f32::MIN, true)] {
        let (mut elements, mut planes) = (vec![1.0f32; 1000], vec![7.0f32; 2000]);
        elements[777] = value;
        let (data, partial) = (elements.as_ptr().cast(), false);
        let (inputs, sums) = ([Operand::new(data, partial); 2], planes.as_mut_ptr().cast());
        // SAFETY: the output has room for two planes of as many values as the input has.
        let has_scaled = unsafe { reduce(reduction, &inputs, &[sums], 1000, false, 4000, false) };
        let written = planes[1000..].iter().filter(|&&scaled| scaled != 7.0);
        assert_eq!((has_scaled, written.count()), (overflows, overflows.into()));

        let (data, partial) = (planes.as_ptr().cast(), true);
        let mut averages = vec![0.0f32; 1000];
        let (inputs, outputs) = (
            [Operand::new(data, partial)],
            [averages.as_mut_ptr().cast()],
        );
        // SAFETY: the input has those two planes, and the output room for their averages.
        unsafe { reduce(reduction, &inputs, &outputs, 1000, true, 4000, false) };
        assert_eq!(averages, elements);
    }
}

#[test]
fn copies_of_any_size_and_alignment_are_exact() {
    let mut random = Random(2);
    let data: Vec<u8> = (0..STREAM_BYTES / 8 + 100)
        .flat_map(|_| random.next().to_le_bytes())
        .collect();
    for bytes in [0, 1, 63, 4096, 70_001, (5 << 20) + 1, STREAM_BYTES + 77] {
        for (from_offset, to_offset) in [(0, 0), (3, 17)] {
            let from = &data[from_offset..][..bytes];
            let mut to = Guarded::new(&vec![0; bytes], to_offset);
            // SAFETY: the two are separate allocations of at least `bytes` bytes.
            unsafe { copy(from.as_ptr(), to.pointer(), bytes) };
            assert!(to.bytes() == from, "{bytes} bytes");
        }
    }
}
