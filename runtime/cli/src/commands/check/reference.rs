//! The promised results, in the CPU's scalar arithmetic and with none of the library's code.

use allfold::{Element, Op, bf16, f8e4m3, f8e5m2, f16};

pub(super) trait Number: Element {
    /// The stored bits of a float's significand.
    const FRACTION_BITS: Option<u32>;
    /// What partial results are held in.
    type Wide: Copy;

    fn wide(self) -> Self::Wide;
    fn apply(op: Op, a: Self::Wide, b: Self::Wide) -> Self::Wide;
    /// A float times 2 to the `power`.
    fn doubled(value: Self::Wide, power: i32) -> Self::Wide;
    fn is_finite(value: Self::Wide) -> bool;
    /// The result, from the fold of all values and what it is to be divided by.
    fn narrow(total: Partial<Self>, divisor: usize) -> Self;
}

/// A partial result, and how often it had to be halved to fit its type. Only an average halves.
type Partial<T> = (<T as Number>::Wide, i32);

macro_rules! float {
    ($type:ty, $wide:ty, $round:path) => {
        impl Number for $type {
            const FRACTION_BITS: Option<u32> = Some(<$type>::MANTISSA_DIGITS - 1);
            type Wide = $wide;

            fn wide(self) -> $wide {
                self.into()
            }

            fn apply(op: Op, a: $wide, b: $wide) -> $wide {
                match op {
                    Op::Prod => a * b,
                    Op::Min | Op::Max if !a.is_nan() && !b.is_nan() => {
                        let takes_a = a.total_cmp(&b).is_lt() == (op == Op::Min);
                        if takes_a { a } else { b }
                    }
                    // It also carries a NaN through a minimum or a maximum.
                    _ => a + b,
                }
            }

            fn doubled(value: $wide, power: i32) -> $wide {
                value * <$wide>::powi(2.0, power)
            }

            fn is_finite(value: $wide) -> bool {
                value.is_finite()
            }

            fn narrow((total, halvings): Partial<Self>, divisor: usize) -> Self {
                let quiet_bit = 1 << (<$type>::MANTISSA_DIGITS - 2);
                match total.is_nan() {
                    true => Self::from_bits(Self::INFINITY.to_bits() | quiet_bit),
                    false => $round(Self::doubled(total / divisor as $wide, halvings)),
                }
            }
        }
    };
}

float!(f16, f32, f16::from_f32);
float!(bf16, f32, bf16::from_f32);
float!(f32, f32, f32::from);
float!(f64, f64, f64::from);

/// The 8-bit floats fold as f32 does. They have so few values that rounding is a search.
macro_rules! float8 {
    ($type:ty, $fraction_bits:literal) => {
        impl Number for $type {
            const FRACTION_BITS: Option<u32> = Some($fraction_bits);
            type Wide = f32;

            fn wide(self) -> f32 {
                self.into()
            }

            fn apply(op: Op, a: f32, b: f32) -> f32 {
                f32::apply(op, a, b)
            }

            fn doubled(value: f32, power: i32) -> f32 {
                f32::doubled(value, power)
            }

            fn is_finite(value: f32) -> bool {
                value.is_finite()
            }

            fn narrow(total: Partial<Self>, divisor: usize) -> Self {
                let (value, max) = (f32::narrow(total, divisor), Self::MAX.to_bits());
                let at = |bits| Self::from_bits(bits).to_f32();
                let reaches = |&bits: &u8| match (at(bits - 1) + at(bits)) / 2.0 {
                    tie if tie == value.abs() => bits % 2 == 0,
                    tie => tie < value.abs(),
                };
                let magnitude = (1..=max + 1).take_while(reaches).count() as u8;
                match value.is_nan() {
                    true => Self::NAN,
                    false => Self::from_bits(magnitude | u8::from(value.is_sign_negative()) << 7),
                }
            }
        }
    };
}

float8!(f8e4m3, 3);
float8!(f8e5m2, 2);

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            const FRACTION_BITS: Option<u32> = None;
            type Wide = i128;

            fn wide(self) -> i128 {
                self.into()
            }

            fn apply(op: Op, a: i128, b: i128) -> i128 {
                match op {
                    Op::And => a & b,
                    Op::Or => a | b,
                    Op::Xor => a ^ b,
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    Op::Prod => a.wrapping_mul(b),
                    _ => a + b,
                }
            }

            fn doubled(value: i128, _: i32) -> i128 {
                value
            }

            fn is_finite(_: i128) -> bool {
                true
            }

            fn narrow((total, _): Partial<Self>, divisor: usize) -> Self {
                (total / divisor as i128) as Self
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, u8, u16, u32, u64);

fn combine<T: Number>(op: Op, (a, p): Partial<T>, (b, q): Partial<T>) -> Partial<T> {
    let at = |halvings| T::apply(op, T::doubled(a, p - halvings), T::doubled(b, q - halvings));
    let mut halvings = p.max(q) + i32::from(op == Op::Avg && !T::is_finite(at(p.max(q))));
    let mut total = at(halvings);
    while halvings > 0 && T::is_finite(T::doubled(total, 1)) {
        (total, halvings) = (T::doubled(total, 1), halvings - 1);
    }
    // More would say nothing of an infinity or a NaN.
    (total, halvings.min(64))
}

fn finish<T: Number>(op: Op, total: Partial<T>, count: usize) -> T {
    T::narrow(total, if op == Op::Avg { count } else { 1 })
}

pub(super) fn tree<T: Number>(op: Op, values: &[T]) -> T {
    let leaves = values.iter().map(|value| (value.wide(), 0)).collect();
    let total = by_levels(leaves, |a, b| combine::<T>(op, a, b));
    finish(op, total, values.len())
}

/// Neighbours combine in pairs, level by level, and an odd one out moves up as it is.
fn by_levels<A: Copy>(mut level: Vec<A>, add: impl Fn(A, A) -> A) -> A {
    while level.len() > 1 {
        let parent = |pair: &[A]| match *pair {
            [a, b] => add(a, b),
            _ => pair[0],
        };
        level = level.chunks(2).map(parent).collect();
    }
    level[0]
}

/// What an all-reduce of the ranks' `inputs` leaves in each.
pub(super) fn all_reduced<T: Number>(op: Op, inputs: &[Vec<T>], is_ring: bool) -> Vec<T> {
    let leaf = |_, value: T| (value.wide(), 0);
    let totals = fold_ranks(inputs, is_ring, leaf, |a, b| combine::<T>(op, a, b));
    totals.map(|it| finish(op, it, inputs.len())).collect()
}

/// The same with `weights`.
pub(super) fn weighed<T: Number>(
    op: Op,
    inputs: &[Vec<T>],
    weights: &[f64],
    is_ring: bool,
) -> Vec<T>
where
    T::Wide: Float,
{
    let total = if op == Op::Avg {
        weights.iter().sum()
    } else {
        1.0
    };
    let leaf =
        |rank: usize, value: T| T::apply(Op::Prod, value.wide(), Float::of(weights[rank] / total));
    let add = |a, b| match T::apply(Op::Sum, a, b) {
        sum if op == Op::Avg && T::is_finite(a) && T::is_finite(b) => sum.saturated(),
        sum => sum,
    };
    let totals = fold_ranks(inputs, is_ring, leaf, add);
    totals.map(|it| T::narrow((it, 0), 1)).collect()
}

/// What floats accumulate in.
pub(super) trait Float {
    fn of(value: f64) -> Self;
    fn saturated(self) -> Self;
}

macro_rules! accumulators {
    ($($type:ty),*) => {$(
        impl Float for $type {
            fn of(value: f64) -> Self {
                value as Self
            }

            fn saturated(self) -> Self {
                self.clamp(Self::MIN, Self::MAX)
            }
        }
    )*};
}

accumulators!(f32, f64);

/// For each element, the fold of every rank's `leaf` in the order of an all-reduce.
fn fold_ranks<T: Copy, A: Copy>(
    inputs: &[Vec<T>],
    is_ring: bool,
    leaf: impl Fn(usize, T) -> A,
    add: impl Fn(A, A) -> A,
) -> impl Iterator<Item = A> {
    let (ranks, bytes) = (inputs.len(), size_of_val(&inputs[0][..]));
    let share_len = bytes.div_ceil(ranks).next_multiple_of(256) / size_of::<T>();
    (0..inputs[0].len()).map(move |index| {
        let mut column = Vec::from_iter((0..ranks).map(|rank| leaf(rank, inputs[rank][index])));
        if !is_ring {
            return by_levels(column, &add);
        }
        column.rotate_left(index / share_len + 1);
        column[1..].iter().copied().fold(column[0], &add)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_answers() {
        assert_eq!(tree(Op::Sum, &[1.0f32, 1e8, -1e8, 1.0]), 0.0);
        assert_eq!(tree(Op::Sum, &[1.0f32, 1e8, -1e8, 1.0, 5.0]), 5.0);
        assert_eq!(tree(Op::Avg, &[-1, -2, -4]), -2);
        assert_eq!(tree(Op::Avg, &[u64::MAX; 3]), u64::MAX);
        assert_eq!(tree(Op::Sum, &[16384i16; 2]), i16::MIN);
        assert_eq!(tree(Op::Avg, &[f16::MAX; 4]), f16::MAX);
        assert_eq!(tree(Op::Avg, &[f32::MIN; 4]), f32::MIN);
        assert_eq!(tree(Op::Sum, &[f32::MIN; 4]), f32::NEG_INFINITY);
        let cancelling = [f64::MAX, f64::MAX, f64::MIN, f64::MIN, f64::from_bits(5)];
        assert_eq!(tree(Op::Avg, &cancelling).to_bits(), 1);
        assert_eq!(tree(Op::Min, &[0.0f32, -0.0]).to_bits(), 1 << 31);
        assert_eq!(tree(Op::Max, &[1.0, -f32::NAN]).to_bits(), 0x7fc0_0000);
        let inputs = [vec![1.0f32], vec![1e8], vec![-1e8]];
        assert_eq!(all_reduced(Op::Sum, &inputs, false), [0.0]);
        assert_eq!(all_reduced(Op::Sum, &inputs, true), [1.0]);
    }
}
