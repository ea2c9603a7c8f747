//! The measures that work on bits: integer arithmetic, and comparisons of any type. They are
//! associative, so a running result equals the tree's.

use allfold_plan::{Aggregate, Measure};
use bytemuck::cast_slice;

/// The most bytes in a batch.
pub(super) const BATCH_BYTES: usize = 4096;

macro_rules! folds {
    ($($name:ident: $word:ty, $signed:ty, $sum:ty;)*) => {$(
        /// The partial result of a batch that starts at global index `first`. `least` is the
        /// least key of the earlier batches, which spares most the search for an index.
        #[inline(always)]
        pub(super) fn $name(
            aggregate: Aggregate,
            [x, y]: [&[u8]; 2],
            first: u64,
            least: &mut Option<u64>,
        ) -> u128 {
            const BITS: u32 = <$word>::BITS;
            let (x, y): (&[$word], &[$word]) = (cast_slice(x), cast_slice(y));
            let order = aggregate.key_order();
            let [flip, negative_flip, infinity] = [order.flip, order.negative_flip, order.infinity]
                .map(|mask| (mask >> (64 - BITS)) as $word);
            let key = |bits: $word| {
                let negative = (bits as $signed >> (BITS - 1)) as $word;
                let is_nan = bits & (<$word>::MAX >> 1) > infinity;
                if is_nan { 0 } else { bits ^ (negative & negative_flip) ^ flip }
            };
            // These are loops, because an iterator's `fold` might not be inlined.
            let mut total: $word = 0;
            match aggregate.measure {
                Measure::Sum => {
                    for &x in x {
                        total = total.wrapping_add(x);
                    }
                }
                Measure::Prod => {
                    total = 1;
                    for &x in x {
                        total = total.wrapping_mul(x);
                    }
                }
                Measure::Dot | Measure::Norm => {
                    for (&x, &y) in x.iter().zip(y) {
                        total = total.wrapping_add(x.wrapping_mul(y));
                    }
                }
                Measure::Mean => {
                    // In halves, as no vector has 128-bit lanes.
                    let (mut low, mut high): ($sum, $sum) = (0, 0);
                    for &x in x {
                        let biased = u64::from(x ^ flip);
                        low += biased as u32 as $sum;
                        high += (biased >> 32) as $sum;
                    }
                    return (u128::from(high) << 32) + u128::from(low);
                }
                Measure::Min | Measure::Max | Measure::ArgMin | Measure::ArgMax => {
                    total = <$word>::MAX;
                    for &x in x {
                        total = total.min(key(x));
                    }
                }
                Measure::Var | Measure::Std | Measure::LogSumExp => unreachable!("only lines have it"),
            }
            if !matches!(aggregate.measure, Measure::ArgMin | Measure::ArgMax) {
                return total.into();
            }
            let mut index = u64::MAX;
            if least.is_none_or(|least| u64::from(total) < least) {
                *least = Some(total.into());
                let mut position = u16::MAX;
                for (at, &x) in x.iter().enumerate() {
                    position = position.min(if key(x) == total { at as u16 } else { u16::MAX });
                }
                index = first + u64::from(position);
            }
            u128::from(total) << 64 | u128::from(index)
        }
    )*};
}

folds! {
    fold_u8: u8, i8, u32;
    fold_u16: u16, i16, u32;
    fold_u32: u32, i32, u64;
    fold_u64: u64, i64, u64;
}
