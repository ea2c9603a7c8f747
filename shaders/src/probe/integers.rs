//! Probe columns for integers: carries, wrapping, signedness and truncation.

use allfold_plan::DType;

use super::{COLUMNS, Random, push_pairs};

pub(super) fn columns(dtype: DType, inputs: usize, random: &mut Random) -> Vec<Vec<u64>> {
    let bits = 8 * dtype.bytes();
    let ones = u64::MAX >> (64 - bits);
    let (middle, top) = (1 << (bits / 2), 1 << (bits - 1));
    let edges = [
        0,
        1,
        2,
        middle - 1,
        middle,
        top - 1,
        top,
        top + 1,
        ones - middle,
        ones - 1,
        ones,
    ];

    let mut columns = Vec::with_capacity(COLUMNS);
    push_pairs(&mut columns, &edges, inputs, random, |first| first);
    while columns.len() < COLUMNS {
        let shift = random.below(2) * random.below(bits);
        let mut element = || ((random.bits() & ones) >> shift) ^ (random.below(2) * ones);
        columns.push((0..inputs).map(|_| element()).collect());
    }
    columns
}

/// The number that an element's bits stand for.
pub(super) fn value(dtype: DType, element: u64) -> i128 {
    let unused_bits = 128 - 8 * dtype.bytes();
    if dtype.is_signed_integer() {
        i128::from(element) << unused_bits >> unused_bits
    } else {
        element.into()
    }
}
