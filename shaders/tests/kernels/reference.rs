//! What a kernel must compute, one element at a time in the CPU's own arithmetic.

use allfold_plan::{DType, Kernel, Op, Reduction, scale};
use half::{bf16, f16};

/// A value in the accumulator's type.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Value {
    Single(f32),
    Double(f64),
    Integer(i128),
}

pub(crate) fn is_partial(kernel: &Kernel, operand: usize) -> bool {
    kernel.partial_inputs & (1 << operand) != 0
}

pub(crate) fn size(reduction: Reduction, partial: bool) -> usize {
    (if partial {
        reduction.partial_bytes()
    } else {
        reduction.dtype.bytes()
    }) as usize
}

/// Reads an element or a partial result, which differ in length wherever they differ at all.
pub(crate) fn decode(dtype: DType, bytes: &[u8]) -> Value {
    let negative = dtype.is_signed_integer() && bytes[bytes.len() - 1] >= 0x80;
    let mut extended = [if negative { 0xff } else { 0 }; 16];
    extended[..bytes.len()].copy_from_slice(bytes);
    let bits = i128::from_le_bytes(extended);
    match (dtype, bytes.len()) {
        _ if !dtype.is_float() => Value::Integer(bits),
        (_, 1) => Value::Single(float8_value(dtype, bits as u8)),
        (DType::F16, 2) => Value::Single(f16::from_bits(bits as u16).to_f32()),
        (DType::Bf16, 2) => Value::Single(bf16::from_bits(bits as u16).to_f32()),
        (_, 4) => Value::Single(f32::from_bits(bits as u32)),
        _ => Value::Double(f64::from_bits(bits as u64)),
    }
}

/// Appends `value` in `size` bytes, rounding or wrapping it, with NaN made canonical.
pub(crate) fn encode(dtype: DType, value: Value, size: usize, bytes: &mut Vec<u8>) {
    let bits: i128 = match (value, dtype, size) {
        (Value::Integer(x), ..) => x,
        (Value::Double(x), ..) if x.is_nan() => 0x7ff8 << 48,
        (Value::Double(x), ..) => x.to_bits().into(),
        (Value::Single(x), _, 1) => float8_bits(dtype, x).into(),
        (Value::Single(x), _, 4) if x.is_nan() => 0x7fc0_0000,
        (Value::Single(x), _, 4) => x.to_bits().into(),
        (Value::Single(x), DType::F16, _) if x.is_nan() => 0x7e00,
        (Value::Single(x), DType::F16, _) => f16::from_f32(x).to_bits().into(),
        (Value::Single(x), ..) if x.is_nan() => 0x7fc0,
        (Value::Single(x), ..) => bf16::from_f32(x).to_bits().into(),
    };
    bytes.extend(&bits.to_le_bytes()[..size]);
}

/// The value of an 8-bit float, from its fields.
fn float8_value(dtype: DType, bits: u8) -> f32 {
    let (steps, bias) = if dtype == DType::F8E4M3 {
        (8, 7)
    } else {
        (4, 15)
    };
    let (exponent, fraction) = (i32::from(bits & 0x7f) / steps, i32::from(bits) % steps);
    let magnitude = match (dtype, exponent, fraction) {
        (DType::F8E5M2, 31, 0) => f32::INFINITY,
        (DType::F8E5M2, 31, _) | (DType::F8E4M3, 15, 7) => f32::NAN,
        (_, 0, _) => fraction as f32 / steps as f32 * 2f32.powi(1 - bias),
        _ => (1.0 + fraction as f32 / steps as f32) * 2f32.powi(exponent - bias),
    };
    if bits < 0x80 { magnitude } else { -magnitude }
}

/// The bits of the 8-bit float for `x`, by a search among the finite values.
fn float8_bits(dtype: DType, x: f32) -> u8 {
    let (mut low, mut high) = (0, if dtype == DType::F8E4M3 { 0x7e } else { 0x7b });
    if x.is_nan() {
        return if dtype == DType::F8E4M3 { 0x7f } else { 0x7e };
    } else if x.is_infinite() && dtype == DType::F8E5M2 {
        low = 0x7c;
    }
    while low < high {
        let bits = (low + high) / 2;
        let tie = (float8_value(dtype, bits) + float8_value(dtype, bits + 1)) / 2.0;
        match x.abs() < tie || (x.abs() == tie && bits % 2 == 0) {
            true => high = bits,
            false => low = bits + 1,
        }
    }
    low | u8::from(x.is_sign_negative()) << 7
}

macro_rules! combine_floats {
    ($op:expr, $a:expr, $b:expr) => {
        match $op {
            Op::Sum | Op::Avg => $a + $b,
            Op::Prod => $a * $b,
            _ if $a.is_nan() || $b.is_nan() => $a + $b,
            Op::Min => std::cmp::min_by($a, $b, |a, b| a.total_cmp(b)),
            _ => std::cmp::max_by($a, $b, |a, b| a.total_cmp(b)),
        }
    };
}

pub(crate) fn combine(op: Op, a: Value, b: Value) -> Value {
    match (a, b) {
        (Value::Single(a), Value::Single(b)) => Value::Single(combine_floats!(op, a, b)),
        (Value::Double(a), Value::Double(b)) => Value::Double(combine_floats!(op, a, b)),
        (Value::Integer(a), Value::Integer(b)) => Value::Integer(match op {
            Op::Sum | Op::Avg => a + b,
            Op::Prod => a.wrapping_mul(b),
            Op::Min => a.min(b),
            Op::Max => a.max(b),
            Op::And => a & b,
            Op::Or => a | b,
            Op::Xor => a ^ b,
        }),
        _ => unreachable!("one fold has one accumulator type"),
    }
}

/// Pairing neighbours, level by level, gives the tree of docs/results-and-errors.md.
pub(crate) fn tree(values: &[Value], combine: impl Fn(Value, Value) -> Value) -> Value {
    let mut level = values.to_vec();
    while level.len() > 1 {
        level = level
            .chunks(2)
            .filter_map(|pair| pair.iter().copied().reduce(&combine))
            .collect();
    }
    level[0]
}

/// The sum of the products. That of an average saturates.
fn weighted(op: Op, values: &[Value], weights: &[f64]) -> Value {
    let product = |(&value, &weight): (&Value, &f64)| match value {
        Value::Single(_) => combine(Op::Prod, value, Value::Single(weight as f32)),
        _ => combine(Op::Prod, value, Value::Double(weight)),
    };
    let add = |a, b| match combine(Op::Sum, a, b) {
        sum if op == Op::Sum || !is_finite(a) || !is_finite(b) => sum,
        Value::Single(sum) => Value::Single(sum.clamp(f32::MIN, f32::MAX)),
        Value::Double(sum) => Value::Double(sum.clamp(f64::MIN, f64::MAX)),
        Value::Integer(_) => unreachable!("integers have no weights"),
    };
    tree(
        &Vec::from_iter(values.iter().zip(weights).map(product)),
        add,
    )
}

/// The exact result for one element of each operand.
pub(crate) fn result(kernel: &Kernel, values: &[Value]) -> Value {
    let Reduction { op, ranks, .. } = kernel.reduction;
    if kernel.reduction.is_weighted {
        return weighted(op, values, allfold_shaders::probe_weights(kernel));
    }
    match tree(values, |a, b| combine(op, a, b)) {
        total if op != Op::Avg || !kernel.finish => total,
        Value::Single(sum) => Value::Single(sum / ranks as f32),
        Value::Double(sum) => Value::Double(sum / f64::from(ranks)),
        Value::Integer(sum) => Value::Integer(sum / i128::from(ranks)),
    }
}

/// The operands' values at one index.
pub(crate) fn column(kernel: &Kernel, operands: &[Vec<u8>], index: usize) -> Vec<Value> {
    let read = |(operand, bytes): (usize, &Vec<u8>)| {
        let size = size(kernel.reduction, is_partial(kernel, operand));
        decode(kernel.reduction.dtype, &bytes[index * size..][..size])
    };
    operands.iter().enumerate().map(read).collect()
}

pub(crate) fn has_scaled_plane(kernel: &Kernel, partial: bool) -> bool {
    partial && kernel.reduction.has_scaled_plane()
}

/// How many values each operand has.
pub(crate) fn elements(kernel: &Kernel, operands: &[Vec<u8>]) -> usize {
    let partial = is_partial(kernel, 0);
    let planes = 1 + usize::from(has_scaled_plane(kernel, partial));
    operands[0].len() / size(kernel.reduction, partial) / planes
}

/// The output's first plane, with `result` doing the arithmetic.
pub(crate) fn output(
    kernel: &Kernel,
    operands: &[Vec<u8>],
    result: impl Fn(&[Value]) -> Value,
) -> Vec<u8> {
    let reduction = kernel.reduction;
    let mut bytes = Vec::new();
    for index in 0..elements(kernel, operands) {
        let value = result(&column(kernel, operands, index));
        encode(
            reduction.dtype,
            value,
            size(reduction, !kernel.finish),
            &mut bytes,
        );
    }
    bytes
}

pub(crate) fn is_finite(value: Value) -> bool {
    match value {
        Value::Single(x) => x.is_finite(),
        Value::Double(x) => x.is_finite(),
        Value::Integer(_) => true,
    }
}

/// A float times 2 to the `power`.
pub(crate) fn doubled(value: Value, power: i32) -> Value {
    let [a, b] = [power / 2, power - power / 2].map(|half| 2f64.powi(half));
    match value {
        Value::Single(x) => Value::Single((f64::from(x) * a * b) as f32),
        Value::Double(x) => Value::Double(x * a * b),
        Value::Integer(_) => unreachable!("integers do not overflow"),
    }
}

/// The sum of floats that each stand for themselves times a power of two, in the same form. It is
/// halved just as often as it takes to fit.
fn unbounded_sum(values: &[(Value, i32)]) -> (Value, i32) {
    let (mut sum, mut power) = values[0];
    if values.len() > 1 {
        let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
        let [(a, p), (b, q)] = [left, right].map(unbounded_sum);
        let at = |power| combine(Op::Sum, doubled(a, p - power), doubled(b, q - power));
        power = p.max(q) + i32::from(!is_finite(at(p.max(q))));
        sum = at(power);
    }
    while power > 0 && is_finite(doubled(sum, 1)) {
        (sum, power) = (doubled(sum, 1), power - 1);
    }
    (sum, power)
}

/// All that the kernel must write, as [`normalised`] has it.
pub(crate) fn expected(kernel: &Kernel, operands: &[Vec<u8>]) -> Vec<u8> {
    let reduction = kernel.reduction;
    if !reduction.has_scaled_plane() {
        return output(kernel, operands, |values| result(kernel, values));
    }
    let (dtype, count) = (reduction.dtype, elements(kernel, operands));
    let (wide, scale) = (
        size(reduction, true),
        scale(reduction.partial_bytes()) as i32,
    );
    let [mut first, mut second] = [Vec::new(), Vec::new()];
    for index in 0..count {
        let read = |(operand, value): (usize, Value)| {
            if is_finite(value) || !is_partial(kernel, operand) {
                return (value, 0);
            }
            let scaled = decode(dtype, &operands[operand][(count + index) * wide..][..wide]);
            (doubled(scaled, scale - 16), 16)
        };
        let values = column(kernel, operands, index).into_iter().enumerate();
        let (sum, power) = unbounded_sum(&Vec::from_iter(values.map(read)));
        let value = doubled(result(kernel, &[sum]), power);
        encode(dtype, value, size(reduction, !kernel.finish), &mut first);
        if !kernel.finish {
            encode(dtype, doubled(sum, power - scale), wide, &mut second);
        }
    }
    normalised(kernel, &[first, second].concat())
}

/// An output, less what is free in partial results: a NaN's payload, and the scaled plane beside a
/// finite sum.
pub(crate) fn normalised(kernel: &Kernel, output: &[u8]) -> Vec<u8> {
    if kernel.finish {
        return output.to_vec();
    }
    let (dtype, size) = (kernel.reduction.dtype, size(kernel.reduction, true));
    let values = Vec::from_iter(output.chunks(size).map(|bytes| decode(dtype, bytes)));
    let mut bytes = Vec::new();
    for (index, &value) in values.iter().enumerate() {
        let sum = (index.checked_sub(values.len() / 2)).filter(|_| has_scaled_plane(kernel, true));
        let is_free = sum.is_some_and(|sum| is_finite(values[sum]));
        let value = if is_free { Value::Integer(0) } else { value };
        encode(dtype, value, size, &mut bytes);
    }
    bytes
}
