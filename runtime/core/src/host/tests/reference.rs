//! What a fold should give, one value at a time, straight from the promises in the documentation.

use allfold_plan::{DType, Op, Reduction};
use half::{bf16, f16};

/// A value of the accumulator's type.
#[derive(Clone, Copy, Debug)]
pub(super) enum Value {
    Single(f32),
    Double(f64),
    Integer(i128),
}

pub(super) fn size(reduction: Reduction, partial: bool) -> usize {
    if partial {
        reduction.partial_bytes() as usize
    } else {
        reduction.dtype.bytes() as usize
    }
}

/// Reads an element or a partial result, which its length tells apart.
pub(super) fn decode(dtype: DType, bytes: &[u8]) -> Value {
    let mut wide = [0; 16];
    wide[..bytes.len()].copy_from_slice(bytes);
    let bits = u128::from_le_bytes(wide);
    let unused = 128 - 8 * bytes.len();
    match (dtype, bytes.len()) {
        (DType::F8E4M3 | DType::F8E5M2, 1) => Value::Single(float8_value(dtype, bits as u8)),
        (DType::F16, 2) => Value::Single(f16::from_bits(bits as u16).to_f32_const()),
        (DType::Bf16, 2) => Value::Single(bf16::from_bits(bits as u16).to_f32_const()),
        (DType::F64, _) => Value::Double(f64::from_bits(bits as u64)),
        _ if dtype.is_float() => Value::Single(f32::from_bits(bits as u32)),
        _ if dtype.is_signed_integer() => Value::Integer((bits << unused) as i128 >> unused),
        _ => Value::Integer(bits as i128),
    }
}

/// Appends the value in `size` bytes, rounded or wrapped, with any NaN made canonical.
pub(super) fn encode(dtype: DType, value: Value, size: usize, bytes: &mut Vec<u8>) {
    let bits: u128 = match (value, dtype, size) {
        (Value::Single(x), _, 1) => float8_bits(dtype, x).into(),
        (Value::Single(x), DType::F16, 2) if x.is_nan() => 0x7e00,
        (Value::Single(x), DType::F16, 2) => f16::from_f32_const(x).to_bits().into(),
        (Value::Single(x), _, 2) if x.is_nan() => 0x7fc0,
        (Value::Single(x), _, 2) => bf16::from_f32_const(x).to_bits().into(),
        (Value::Single(x), ..) if x.is_nan() => 0x7fc0_0000,
        (Value::Single(x), ..) => x.to_bits().into(),
        (Value::Double(x), ..) if x.is_nan() => 0x7ff8 << 48,
        (Value::Double(x), ..) => x.to_bits().into(),
        (Value::Integer(x), ..) => x as u128,
    };
    bytes.extend_from_slice(&bits.to_le_bytes()[..size]);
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

pub(super) fn fold(reduction: Reduction, values: &[Value], finish: bool) -> Value {
    if reduction.is_weighted && reduction.op == Op::Avg {
        return saturating_sum(values);
    }
    let ranks = reduction.ranks;
    let (total, halvings) = match reduction.op {
        Op::Avg if reduction.dtype.is_float() => halved_sum(values),
        op => (tree(op, values), 0),
    };
    let result = match total {
        value if !finish || reduction.op != Op::Avg => value,
        Value::Single(x) => Value::Single(x / ranks as f32),
        Value::Double(x) => Value::Double(x / f64::from(ranks)),
        Value::Integer(x) => Value::Integer(x / i128::from(ranks)),
    };
    doubled(result, halvings)
}

fn saturating_sum(values: &[Value]) -> Value {
    if let [only] = values {
        return *only;
    }
    let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
    match [left, right].map(saturating_sum) {
        [Value::Single(a), Value::Single(b)] if a.is_finite() && b.is_finite() => {
            Value::Single((a + b).clamp(f32::MIN, f32::MAX))
        }
        [Value::Double(a), Value::Double(b)] if a.is_finite() && b.is_finite() => {
            Value::Double((a + b).clamp(f64::MIN, f64::MAX))
        }
        sides => tree(Op::Sum, &sides),
    }
}

fn doubled(value: Value, times: i32) -> Value {
    match value {
        Value::Single(x) if times != 0 => Value::Single(x * 2f32.powi(times)),
        Value::Double(x) if times != 0 => Value::Double(x * 2f64.powi(times)),
        _ => value,
    }
}

/// The tree's sum, and how often it had to be halved to fit its type.
fn halved_sum(values: &[Value]) -> (Value, i32) {
    if let [only] = values {
        return (*only, 0);
    }
    let fits = |value| match value {
        Value::Single(x) => x.is_finite(),
        Value::Double(x) => x.is_finite(),
        Value::Integer(_) => true,
    };
    let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
    let [(a, p), (b, q)] = [left, right].map(halved_sum);
    let at = |times| tree(Op::Sum, &[doubled(a, p - times), doubled(b, q - times)]);
    let mut halvings = p.max(q) + i32::from(!fits(at(p.max(q))));
    let mut sum = at(halvings);
    while halvings > 0 && fits(doubled(sum, 1)) {
        (sum, halvings) = (doubled(sum, 1), halvings - 1);
    }
    (sum, halvings)
}

fn tree(op: Op, values: &[Value]) -> Value {
    if let [only] = values {
        return *only;
    }
    let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
    macro_rules! float {
        ($float:ty, $a:ident, $b:ident) => {
            match op {
                Op::Sum | Op::Avg => $a + $b,
                Op::Prod => $a * $b,
                _ if $a.is_nan() || $b.is_nan() => <$float>::NAN,
                Op::Min => std::cmp::min_by($a, $b, <$float>::total_cmp),
                _ => std::cmp::max_by($a, $b, <$float>::total_cmp),
            }
        };
    }
    match (tree(op, left), tree(op, right)) {
        (Value::Single(a), Value::Single(b)) => Value::Single(float!(f32, a, b)),
        (Value::Double(a), Value::Double(b)) => Value::Double(float!(f64, a, b)),
        (Value::Integer(a), Value::Integer(b)) => Value::Integer(match op {
            Op::Sum | Op::Avg => a + b,
            Op::Prod => a.wrapping_mul(b),
            Op::Min => a.min(b),
            Op::Max => a.max(b),
            Op::And => a & b,
            Op::Or => a | b,
            Op::Xor => a ^ b,
        }),
        mixed => unreachable!("{mixed:?}"),
    }
}
