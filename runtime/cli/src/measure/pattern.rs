//! Inputs whose fold is known exactly, in any order and without the library's arithmetic.

use allfold::{Buffer, Element, Op, Wire, bf16, f8e4m3, f8e5m2, f16};

use super::case::Part;
use crate::base::error::Result;

/// The data repeats after this many elements. It is a prime, so a chunk in the wrong place shows.
const PERIOD: usize = 8191;
/// The elements that are written or read at a time, which bounds the host's memory.
const PIECE: usize = 256 * PERIOD;

pub(crate) trait Sample: Element {
    /// An input for `op`, from random bits.
    fn sample(op: Op, bits: u64) -> Self;

    /// The fold of values that `sample` gave.
    fn fold(op: Op, values: &[Self]) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Sample for $type {
            // A product of many even numbers would wrap to zero.
            fn sample(op: Op, bits: u64) -> Self {
                bits as Self | Self::from(op == Op::Prod)
            }

            fn fold(op: Op, values: &[Self]) -> Self {
                let wide = values.iter().map(|&value| i128::from(value));
                let folded = wide.reduce(|a, b| match op {
                    Op::Prod => a.wrapping_mul(b),
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    Op::And => a & b,
                    Op::Or => a | b,
                    Op::Xor => a ^ b,
                    _ => a + b,
                });
                let divisor = if op == Op::Avg { values.len() } else { 1 };
                (folded.expect("there is a rank") / divisor as i128) as Self
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! floats {
    ($($type:ty: $accumulator:ty, $round:path;)*) => {$(
        impl Sample for $type {
            // Small integers add exactly, and powers of two multiply exactly.
            fn sample(op: Op, bits: u64) -> Self {
                $round(match op {
                    Op::Prod => [1.0, -1.0, 2.0, -2.0][bits as usize % 4],
                    _ => (bits % 511) as $accumulator - 255.0,
                })
            }

            fn fold(op: Op, values: &[Self]) -> Self {
                let wide = values.iter().map(|&value| <$accumulator>::from(value));
                let folded = wide.reduce(|a, b| match op {
                    Op::Prod => a * b,
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    _ => a + b,
                });
                let divisor = if op == Op::Avg { values.len() } else { 1 };
                $round(folded.expect("there is a rank") / divisor as $accumulator)
            }
        }
    )*};
}

floats! {
    f8e4m3: f32, f8e4m3::from_f32;
    f8e5m2: f32, f8e5m2::from_f32;
    f16: f32, f16::from_f32;
    bf16: f32, bf16::from_f32;
    f32: f32, f32::from;
    f64: f64, f64::from;
}

/// One period of each rank's input, and of their fold.
pub(crate) struct Pattern<T> {
    inputs: Vec<Vec<T>>,
    folded: Vec<T>,
}

impl<T: Sample> Pattern<T> {
    pub(crate) fn new(ranks: usize, op: Op) -> Self {
        let value = |rank, index| T::sample(op, scramble((rank * PERIOD + index) as u64));
        let column = |index| {
            (0..ranks)
                .map(|rank| value(rank, index))
                .collect::<Vec<_>>()
        };
        let input = |rank| (0..PERIOD).map(|index| value(rank, index)).collect();
        Self {
            inputs: (0..ranks).map(input).collect(),
            folded: (0..PERIOD).map(|i| T::fold(op, &column(i))).collect(),
        }
    }

    /// The same for f32 on a `wire`, which holds each input exactly but rounds their fold.
    pub(crate) fn over(mut self, wire: Option<Wire>) -> Self {
        if let Some(wire) = wire {
            for value in bytemuck::cast_slice_mut(&mut self.folded) {
                *value = match wire {
                    Wire::F16 => f16::from_f32(*value).to_f32(),
                    _ => bf16::from_f32(*value).to_f32(),
                };
            }
        }
        self
    }

    /// Up to a piece of the `len` elements from `part` on. Every piece of a part is the same.
    fn piece(&self, part: Part, len: usize) -> Vec<T> {
        let period = part.rank.map_or(&self.folded, |rank| &self.inputs[rank]);
        let values = period.iter().cycle().skip(part.first % PERIOD);
        values.take(len.min(PIECE)).copied().collect()
    }

    /// Writes the input of `rank`, from element `first` on.
    pub(crate) fn fill(&self, buffer: &Buffer<T>, rank: usize, first: usize) -> Result<()> {
        let rank = Some(rank);
        repeat(buffer, &self.piece(Part { rank, first }, buffer.len()))
    }

    /// Counts the elements of `buffer` whose bits are not those from `part` on.
    pub(crate) fn count_wrong(&self, buffer: &Buffer<T>, part: Part) -> Result<u64> {
        let expected = self.piece(part, buffer.len());
        let (mut found, mut wrong) = (expected.clone(), 0);
        for start in (0..buffer.len()).step_by(PIECE) {
            let found = &mut found[..PIECE.min(buffer.len() - start)];
            buffer.slice(start..start + found.len())?.read(found)?;
            let differs = |(a, b): &(&T, &T)| bytemuck::bytes_of(*a) != bytemuck::bytes_of(*b);
            wrong += found.iter().zip(&expected).filter(differs).count() as u64;
        }
        Ok(wrong)
    }
}

/// Overwrites an earlier result, so that a call which does nothing can't pass.
pub(crate) fn spoil<T: Element>(buffer: &Buffer<T>) -> Result<()> {
    let junk: T = bytemuck::pod_read_unaligned(&[0xa5; 8][..size_of::<T>()]);
    repeat(buffer, &vec![junk; buffer.len().min(PIECE)])
}

fn repeat<T: Element>(buffer: &Buffer<T>, piece: &[T]) -> Result<()> {
    for start in (0..buffer.len()).step_by(PIECE) {
        let len = PIECE.min(buffer.len() - start);
        buffer.slice(start..start + len)?.write(&piece[..len])?;
    }
    Ok(())
}

fn scramble(seed: u64) -> u64 {
    let round = |bits: u64, _| (bits ^ (bits >> 31)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (0..3).fold(seed + 1, round).rotate_left(32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_wrong_element_is_counted_in_any_piece() {
        let group = allfold::Group::builder().devices("cpu").build().unwrap();
        let buffer = group.ranks()[0].zeros::<i16>(PIECE + 9).unwrap();
        let pattern = Pattern::new(2, Op::Sum);
        let wrong = |rank, first| pattern.count_wrong(&buffer, Part { rank, first }).unwrap();
        pattern.fill(&buffer, 1, 5).unwrap();
        assert_eq!(wrong(Some(1), 5), 0);
        for (rank, first) in [(Some(0), 5), (None, 5), (Some(1), 5 + (1 << 18))] {
            assert!(wrong(rank, first) > PIECE as u64 * 99 / 100);
        }
        for index in [0, PIECE + 8] {
            spoil(&buffer.slice(index..=index).unwrap()).unwrap();
        }
        assert_eq!(wrong(Some(1), 5), 2);
    }
}
