//! The two ends of an integer average: widening for an exact sum, and division with no `div`.

use allfold_plan::{DType, Reduction};

use super::passes::map;
use crate::host::simd::Level;

/// Turns `count` elements into partial results.
///
/// # Safety
///
/// `from` holds that many elements, and `to` has room for as many partial results.
pub(super) unsafe fn widen(level: Level, dtype: DType, from: *const u8, to: *mut u8, count: usize) {
    // SAFETY: the types are those of `Reduction::partial_bytes`.
    unsafe {
        match dtype {
            DType::I8 => map::<i8, i32>(level, from, to, count, From::from),
            DType::I16 => map::<i16, i32>(level, from, to, count, From::from),
            DType::I32 => map::<i32, i64>(level, from, to, count, From::from),
            DType::I64 => map::<i64, i128>(level, from, to, count, From::from),
            DType::U8 => map::<u8, u32>(level, from, to, count, From::from),
            DType::U16 => map::<u16, u32>(level, from, to, count, From::from),
            DType::U32 => map::<u32, u64>(level, from, to, count, From::from),
            DType::U64 => map::<u64, u128>(level, from, to, count, From::from),
            _ => unreachable!("{dtype} is not an integer"),
        }
    }
}

/// Turns `count` exact sums into elements, truncating toward zero. The thread rounds to nearest.
///
/// # Safety
///
/// `from` holds that many partial results, and `to` has room for as many elements.
pub(super) unsafe fn divide(
    level: Level,
    reduction: Reduction,
    from: *const u8,
    to: *mut u8,
    count: usize,
) {
    let ranks = Divisor::new(reduction.ranks);
    // SAFETY: the widths are those of `Reduction::partial_bytes` and of the element. An unsigned
    // sum of at most `MAX_RANKS` elements leaves the sign bit clear, so it reads as a signed one.
    unsafe {
        match reduction.dtype.bytes() {
            1 => map(level, from, to, count, move |sum| {
                ranks.divide_32(sum) as u8
            }),
            2 => map(level, from, to, count, move |sum| {
                ranks.divide_32(sum) as u16
            }),
            4 => map(level, from, to, count, move |sum| {
                ranks.divide_64(sum) as u32
            }),
            _ => map(level, from, to, count, move |sum| ranks.divide_128(sum)),
        }
    }
}

/// A number of ranks, prepared for division by multiplication in f64, which every level has vectors
/// of. Arithmetic wraps because checks for overflow would keep a loop from being vectorised.
#[derive(Clone, Copy)]
struct Divisor {
    ranks: u64,
    reciprocal: f64,
    /// Half of the largest remainder.
    middle: f64,
}

impl Divisor {
    /// From here to twice as much, floats are the integers, and their low bits count from here.
    const INTEGERS: f64 = (1u64 << 52) as f64;

    fn new(ranks: u32) -> Self {
        Self {
            ranks: ranks.into(),
            reciprocal: f64::from(ranks).recip(),
            middle: (f64::from(ranks) - 1.0) / 2.0,
        }
    }

    #[inline(always)]
    fn divide_32(self, sum: i32) -> i32 {
        let quotient = self.floor(sum.unsigned_abs().into()) as i32;
        if sum < 0 {
            quotient.wrapping_neg()
        } else {
            quotient
        }
    }

    /// For quotients below 2^32.
    #[inline(always)]
    fn divide_64(self, sum: i64) -> i64 {
        let quotient = self.floor(sum.unsigned_abs()).cast_signed();
        if sum < 0 {
            quotient.wrapping_neg()
        } else {
            quotient
        }
    }

    /// Long division with two digits of 32 bits. It gives the low half of the quotient.
    #[inline(always)]
    fn divide_128(self, sum: i128) -> u64 {
        let magnitude = sum.unsigned_abs();
        let upper = (magnitude >> 32) as u64;
        let high = self.floor(upper);
        let remainder = upper.wrapping_sub(high.wrapping_mul(self.ranks));
        let quotient = high << 32 | self.floor(remainder << 32 | u64::from(magnitude as u32));
        if sum < 0 {
            quotient.wrapping_neg()
        } else {
            quotient
        }
    }

    /// `value / ranks`, if that is below 2^32.
    ///
    /// `(value - middle) / ranks` is nearer to that than to any other integer, by at least
    /// `1 / ranks`, and the product misses it by less than 2^-19.
    #[inline(always)]
    fn floor(self, value: u64) -> u64 {
        let value = f64::from_bits(Self::INTEGERS.to_bits() | value) - Self::INTEGERS;
        let near = (value - self.middle) * self.reciprocal;
        // `near` may be just below zero, so it is rounded in the middle of the range.
        let rounder = 1.5 * Self::INTEGERS;
        (near + rounder).to_bits().wrapping_sub(rounder.to_bits())
    }
}
