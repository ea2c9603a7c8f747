//! What a reduction must give, one element at a time in the CPU's own arithmetic.

use allfold::{Element, Op, bf16, f8e4m3, f8e5m2, f16};

use super::unbounded::Unbounded;

/// An element type, with the arithmetic that allfold promises for it.
pub(crate) trait Scalar: Element {
    /// The bits of a float's exponent, or 0 for an integer.
    const EXPONENT_BITS: u32;
    type Accumulator: Copy + 'static;

    /// The nearest value to a small number.
    fn of(value: f64) -> Self;
    /// Exact for floats.
    fn to_f64(self) -> f64;
    fn widen(self) -> Self::Accumulator;
    fn combine(op: Op, a: Self::Accumulator, b: Self::Accumulator) -> Self::Accumulator;
    /// The result, from the fold of `count` values.
    fn finish(op: Op, total: Self::Accumulator, count: usize) -> Self;

    /// The operations that the type has.
    fn ops() -> &'static [Op] {
        use Op::*;
        let all = &[Sum, Prod, Min, Max, Avg, And, Or, Xor];
        &all[..if Self::EXPONENT_BITS > 0 { 5 } else { 8 }]
    }
}

macro_rules! floats {
    ($($type:ty: $exponent_bits:literal, $wide:ty, $nan:literal, $round:expr;)*) => {$(
        impl Scalar for $type {
            const EXPONENT_BITS: u32 = $exponent_bits;
            type Accumulator = $wide;

            fn of(value: f64) -> Self {
                $round(value as $wide)
            }

            fn to_f64(self) -> f64 {
                self.into()
            }

            fn widen(self) -> $wide {
                self.into()
            }

            fn combine(op: Op, a: $wide, b: $wide) -> $wide {
                match op {
                    Op::Sum | Op::Avg => a + b,
                    Op::Prod => a * b,
                    _ if a.is_nan() || b.is_nan() => <$wide>::NAN,
                    Op::Min => std::cmp::min_by(a, b, <$wide>::total_cmp),
                    Op::Max => std::cmp::max_by(a, b, <$wide>::total_cmp),
                    _ => panic!("floats have no {op}"),
                }
            }

            fn finish(op: Op, total: $wide, count: usize) -> Self {
                match op {
                    _ if total.is_nan() => Self::from_bits($nan),
                    Op::Avg => $round(total / count as $wide),
                    _ => $round(total),
                }
            }
        }
    )*};
}

floats! {
    f16: 5, f32, 0x7e00, f16::from_f32;
    bf16: 8, f32, 0x7fc0, bf16::from_f32;
    f32: 8, f32, 0x7fc0_0000, std::convert::identity;
    f64: 11, f64, 0x7ff8_0000_0000_0000, std::convert::identity;
}

/// The 8-bit floats fold as f32 does. Their conversions here use none of the library's.
macro_rules! floats_of_8_bits {
    ($($type:ty: $exponent_bits:literal, $max:literal, $nan:literal;)*) => {$(
        impl Scalar for $type {
            const EXPONENT_BITS: u32 = $exponent_bits;
            type Accumulator = f32;

            fn of(value: f64) -> Self {
                let at = |bits| Self::from_bits(bits).to_f64();
                let is_beyond = |&bits: &u8| {
                    let tie = (at(bits) + at(bits + 1)) / 2.0;
                    value.abs() > tie || (value.abs() == tie && bits % 2 == 1)
                };
                let magnitude = match value.abs() == at($max + 1) {
                    true => $max + 1,
                    false => std::array::from_fn::<_, $max, _>(|i| i as u8).partition_point(is_beyond) as u8,
                };
                let sign = u8::from(value.is_sign_negative()) << 7;
                Self::from_bits(if value.is_nan() { $nan } else { sign | magnitude })
            }

            fn to_f64(self) -> f64 {
                let (bits, steps) = (i32::from(self.to_bits() & 0x7f), 128 >> $exponent_bits);
                let (exponent, bias) = (bits / steps, (1 << ($exponent_bits - 1)) - 1);
                let significand = f64::from(bits % steps + steps * exponent.min(1)) / f64::from(steps);
                let magnitude = match bits {
                    _ if bits <= $max => significand * 2f64.powi(exponent.max(1) - bias),
                    0x7c => f64::INFINITY,
                    _ => f64::NAN,
                };
                if self.to_bits() < 0x80 { magnitude } else { -magnitude }
            }

            fn widen(self) -> f32 {
                self.to_f64() as f32
            }

            fn combine(op: Op, a: f32, b: f32) -> f32 {
                f32::combine(op, a, b)
            }

            fn finish(op: Op, total: f32, count: usize) -> Self {
                Self::of(f32::finish(op, total, count).into())
            }
        }
    )*};
}

floats_of_8_bits! {
    f8e4m3: 4, 0x7e, 0x7f;
    f8e5m2: 5, 0x7b, 0x7e;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Scalar for $type {
            const EXPONENT_BITS: u32 = 0;
            type Accumulator = i128;

            fn of(value: f64) -> Self {
                value as i64 as Self
            }

            fn to_f64(self) -> f64 {
                self as f64
            }

            fn widen(self) -> i128 {
                self.into()
            }

            fn combine(op: Op, a: i128, b: i128) -> i128 {
                match op {
                    Op::Sum | Op::Avg => a + b,
                    Op::Prod => a.wrapping_mul(b),
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    Op::And => a & b,
                    Op::Or => a | b,
                    Op::Xor => a ^ b,
                    _ => panic!("the reference has no {op}"),
                }
            }

            fn finish(op: Op, total: i128, count: usize) -> Self {
                (if op == Op::Avg { total / count as i128 } else { total }) as Self
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, u8, u16, u32, u64);

/// The fixed tree over `values`, whose left half is the largest power of two.
pub(crate) fn in_tree_order<T: Copy, A>(
    values: &[T],
    leaf: &impl Fn(T) -> A,
    combine: &impl Fn(A, A) -> A,
) -> A {
    if let [only] = values {
        return leaf(*only);
    }
    let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
    let left = in_tree_order(left, leaf, combine);
    combine(left, in_tree_order(right, leaf, combine))
}

/// The fold of `values` by the fixed tree.
pub(crate) fn tree<T: Scalar>(op: Op, values: &[T]) -> T {
    let total = in_tree_order(values, &T::widen, &|a, b| T::combine(op, a, b));
    finish(op, total, values, || {
        in_tree_order(values, &unbounded, &Unbounded::plus)
    })
}

/// The fold of `values` from left to right, round the ring, so that `last` comes last.
pub(crate) fn ring<T: Scalar>(op: Op, values: &[T], last: usize) -> T {
    let (early, late) = values.split_at(last + 1);
    let chain = || late.iter().chain(early).copied();
    let total = chain().map(T::widen).reduce(|a, b| T::combine(op, a, b));
    finish(op, total.unwrap(), values, || {
        chain().map(unbounded).reduce(Unbounded::plus).unwrap()
    })
}

/// The fold of `values` with `weights`: by the tree, or round the ring so that `last` comes last.
///
/// f64 has over twice the digits of f32, so a result that is rounded to both is as if to f32 alone.
pub(crate) fn weighted<T: Scalar>(op: Op, weights: &[f64], values: &[T], last: Option<usize>) -> T {
    let is_single = size_of::<T::Accumulator>() == 4;
    let round = |x: f64| if is_single { f64::from(x as f32) } else { x };
    let max = if is_single { f32::MAX.into() } else { f64::MAX };
    let total = if op == Op::Avg {
        weights.iter().sum()
    } else {
        1.0
    };
    let product = |(value, weight): (&T, &f64)| round(value.to_f64() * round(weight / total));
    let mut products = Vec::from_iter(values.iter().zip(weights).map(product));
    let add = |a: f64, b: f64| match op == Op::Avg && a.is_finite() && b.is_finite() {
        true => round(a + b).clamp(-max, max),
        false => round(a + b),
    };
    let sum = match last {
        None => in_tree_order(&products, &|x| x, &add),
        Some(last) => {
            products.rotate_left(last + 1);
            products.into_iter().reduce(add).unwrap()
        }
    };
    T::finish(Op::Sum, T::of(sum).widen(), 1)
}

pub(crate) fn unbounded<T: Scalar>(value: T) -> Unbounded {
    Unbounded::new(value.to_f64(), size_of::<T::Accumulator>())
}

/// The result of `values`, from their fold. An average's `sum` has no upper limit.
fn finish<T: Scalar>(
    op: Op,
    total: T::Accumulator,
    values: &[T],
    sum: impl Fn() -> Unbounded,
) -> T {
    let result = T::finish(op, total, values.len());
    if op != Op::Avg || result.to_f64().is_finite() {
        return result;
    }
    let special = values.iter().filter(|value| !value.to_f64().is_finite());
    match (special.map(|value| value.widen())).reduce(|a, b| T::combine(op, a, b)) {
        Some(special) => T::finish(op, special, 1),
        None => T::of(sum().divided(values.len())),
    }
}

/// `fold` of the ranks' values at each index.
pub(crate) fn columns<T: Scalar>(inputs: &[Vec<T>], fold: impl Fn(usize, &[T]) -> T) -> Vec<T> {
    let mut column = Vec::new();
    let at = |index: usize| {
        column.clear();
        column.extend(inputs.iter().map(|input| input[index]));
        fold(index, &column)
    };
    (0..inputs[0].len()).map(at).collect()
}

/// The element-wise reduction of the ranks' `inputs`.
pub(crate) fn reduced<T: Scalar>(op: Op, inputs: &[Vec<T>]) -> Vec<T> {
    columns(inputs, |_, column| tree(op, column))
}
