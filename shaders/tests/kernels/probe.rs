//! The probe's inputs are well formed, and tell each known driver fault from right arithmetic.

use allfold_plan::{DType, Kernel, Op};
use allfold_shaders::fold_probe;

use crate::reference::{self, Value};
use crate::shapes;

fn exposes(kernel: Kernel, faulty: impl Fn(&[Value]) -> Value) -> bool {
    let probe = fold_probe(&kernel);
    let right = reference::output(&kernel, &probe, |values| reference::result(&kernel, values));
    right != reference::output(&kernel, &probe, faulty)
}

fn single(value: Value) -> f32 {
    match value {
        Value::Single(value) => value,
        _ => unreachable!("the faults are those of f32 hardware"),
    }
}

fn flush(x: f32) -> f32 {
    if x.is_subnormal() {
        0f32.copysign(x)
    } else {
        x
    }
}

#[test]
fn probes_hold_whole_units_and_sums_in_range() {
    for kernel in shapes::steps() {
        let dtype = kernel.reduction.dtype;
        let probe = fold_probe(&kernel);
        assert_eq!(probe.len(), usize::from(kernel.inputs));
        let size =
            |operand| reference::size(kernel.reduction, reference::is_partial(&kernel, operand));
        let elements = reference::elements(&kernel, &probe);
        assert!((elements as u64 * dtype.bytes()).is_multiple_of(Kernel::UNIT_BYTES));
        for (operand, bytes) in probe.iter().enumerate() {
            let partial = reference::is_partial(&kernel, operand);
            let planes = 1 + usize::from(reference::has_scaled_plane(&kernel, partial));
            assert_eq!(bytes.len(), planes * elements * size(operand), "{kernel:?}");
        }

        if kernel.finish && kernel.reduction.op == Op::Avg && !dtype.is_float() {
            let span = 1i128 << (8 * dtype.bytes());
            let least = if dtype.is_signed_integer() {
                -span / 2
            } else {
                0
            };
            for index in 0..elements {
                let average =
                    reference::result(&kernel, &reference::column(&kernel, &probe, index));
                assert!(matches!(average, Value::Integer(x) if (least..least + span).contains(&x)));
            }
        }
    }
}

#[test]
fn probes_expose_faulty_addition() {
    type Add = fn(f32, f32) -> f32;
    let faults: [(&str, Add); 6] = [
        ("flushed operands", |a, b| flush(a) + flush(b)),
        ("flushed cancellation", |a, b| {
            if a.is_normal() && b.is_normal() {
                flush(a + b)
            } else {
                a + b
            }
        }),
        ("ties away from zero", |a, b| {
            ((f64::from(a) + f64::from(b)) * (1.0 + 1e-15)) as f32
        }),
        ("no negative zero", |a, b| a + b + 0.0),
        ("saturation", |a, b| {
            if a.is_finite() && b.is_finite() {
                (a + b).clamp(f32::MIN, f32::MAX)
            } else {
                a + b
            }
        }),
        ("dropped NaN", |a, b| if a.is_nan() { b } else { a + b }),
    ];
    for inputs in 2..=Kernel::MAX_INPUTS {
        for (fault, add) in faults {
            let faulty = |values: &[Value]| {
                reference::tree(values, |a, b| Value::Single(add(single(a), single(b))))
            };
            assert!(
                exposes(shapes::whole(DType::F32, Op::Sum, inputs), faulty),
                "{fault}, {inputs} inputs"
            );
        }
    }
}

#[test]
fn probes_expose_reassociation() {
    for dtype in [DType::F16, DType::Bf16, DType::F32, DType::F64] {
        for inputs in 3..=Kernel::MAX_INPUTS {
            let from_the_right = |values: &[Value]| {
                values
                    .iter()
                    .copied()
                    .rev()
                    .reduce(|a, b| reference::combine(Op::Sum, a, b))
                    .unwrap()
            };
            assert!(
                exposes(shapes::whole(dtype, Op::Sum, inputs), from_the_right),
                "{dtype}, {inputs} inputs"
            );
        }
    }
}

#[test]
fn probes_expose_rewritten_division() {
    for ranks in [3, 5, 7, 1000] {
        let by_reciprocal =
            |values: &[Value]| Value::Single(single(values[0]) * (1.0 / ranks as f32));
        assert!(
            exposes(shapes::finishing(DType::F32, Op::Avg, ranks), by_reciprocal),
            "{ranks} ranks"
        );
    }
    let distributed =
        |values: &[Value]| Value::Single(single(values[0]).mul_add(0.5, single(values[1]) * 0.5));
    assert!(exposes(shapes::whole(DType::F32, Op::Avg, 2), distributed));
}

#[test]
fn d3_probes_expose_an_average_that_overflows_or_scales_all_its_operands() {
    for dtype in [DType::Bf16, DType::F32, DType::F64] {
        for inputs in 2..=Kernel::MAX_INPUTS {
            let kernel = shapes::whole(dtype, Op::Avg, inputs);
            let probe = fold_probe(&kernel);
            let right = reference::expected(&kernel, &probe);
            let plain = |values: &[Value]| reference::result(&kernel, values);
            assert!(
                right != reference::output(&kernel, &probe, plain),
                "{kernel:?}"
            );
            let rescued = |values: &[Value]| {
                if reference::is_finite(plain(values)) {
                    return plain(values);
                }
                let scaled = Vec::from_iter(values.iter().map(|&x| reference::doubled(x, -32)));
                reference::doubled(plain(&scaled), 32)
            };
            // It takes four operands to overflow and cancel, and a fifth to be lost.
            let is_exposed = right != reference::output(&kernel, &probe, rescued);
            assert!(is_exposed || inputs != 5, "{kernel:?}");
        }
    }
}

#[test]
fn probes_expose_a_weight_that_is_fused_into_the_sum_and_an_average_that_overflows() {
    let weighted = |op| {
        let mut kernel = shapes::whole(DType::F32, op, 2);
        kernel.reduction = kernel.reduction.weighted();
        kernel
    };
    let weights = allfold_shaders::probe_weights(&weighted(Op::Sum));
    let product = |values: &[Value], at: usize| single(values[at]) * weights[at] as f32;
    let plain = |values: &[Value]| Value::Single(product(values, 0) + product(values, 1));
    let fused = |values: &[Value]| {
        Value::Single(single(values[0]).mul_add(weights[0] as f32, product(values, 1)))
    };
    assert!(!exposes(weighted(Op::Sum), plain) && exposes(weighted(Op::Sum), fused));
    assert!(exposes(weighted(Op::Avg), plain));
}

#[test]
fn probes_expose_16_bit_ties_rounded_away_from_zero() {
    for dtype in [DType::F16, DType::Bf16] {
        let nudged = |values: &[Value]| {
            Value::Single((single(values[0]) + single(values[1])) * (1.0 + f32::EPSILON))
        };
        assert!(exposes(shapes::whole(dtype, Op::Sum, 2), nudged), "{dtype}");
    }
}
