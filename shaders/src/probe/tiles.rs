//! The probe of a tree kernel. Each tile keeps to one kind of value, since in a mixed one the
//! large values and the NaNs would hide what happens to the rest.

use allfold_plan::{Aggregate, Combine, DType, Factors, Leaf, Measure, Statistic, TreeKernel};

use super::random::Random;

/// Each kind of value several times. They fill several workgroups on a card, and a part of one more.
const PROBE_TILES: u64 = 396;

/// The bytes of each input of the known-answer probe for `kernel`: a whole number of tiles, the
/// same on every call.
pub fn tree_probe(kernel: &TreeKernel) -> Vec<Vec<u8>> {
    let mut random = Random::default();
    let mut input = || {
        let mut bytes = Vec::new();
        for tile in 0..PROBE_TILES {
            for _ in 0..kernel.tile() {
                let bits = match kernel.accumulator.combine {
                    Combine::FloatAdd | Combine::FloatMultiply => {
                        float(kernel, tile, &mut random).into()
                    }
                    _ => integer(kernel, tile, &mut random),
                };
                bytes.extend(&bits.to_le_bytes()[..kernel.element_bytes as usize]);
            }
        }
        bytes
    };
    (0..kernel.inputs()).map(|_| input()).collect()
}

/// The elements of the known-answer probe for a kernel on lines. Each 512 bytes keep to one kind.
pub fn line_probe(statistic: Statistic, dtype: DType) -> Vec<u8> {
    let measure = match statistic {
        Statistic::Prod => Measure::Prod,
        Statistic::Squares | Statistic::Moments | Statistic::Summary => Measure::Norm,
        _ => Measure::Sum,
    };
    // Every value of an 8-bit float comes up among random bytes.
    let dtype = if dtype.float8().is_some() {
        DType::U8
    } else {
        dtype
    };
    let measure = if dtype.is_float() {
        measure
    } else {
        Measure::Sum
    };
    tree_probe(&Aggregate { dtype, measure }.kernel(false)).swap_remove(0)
}

fn float(kernel: &TreeKernel, tile: u64, random: &mut Random) -> u64 {
    let fraction_bits = match (kernel.leaf, kernel.element_bytes) {
        (Leaf::F16, _) => 10,
        (Leaf::Bf16, _) => 7,
        (_, 4) => 23,
        _ => 52,
    };
    let sign_bit = 8 * kernel.element_bytes - 1;
    let special = (1 << (sign_bit - fraction_bits)) - 1;
    let one = special / 2;
    let multiplies = kernel.accumulator.combine == Combine::FloatMultiply;
    let is_sparse = tile % 2 == 1;
    // Tile 1 has only negative zeros, whose sum must be one too.
    if tile == 1 || (is_sparse && random.below(kernel.tile()) >= 3) {
        let zero = u64::from(tile % 4 == 1 || random.below(2) == 0) << sign_bit;
        return if multiplies {
            one << fraction_bits
        } else {
            zero
        };
    }
    // The exponents at which one term, or the product of a few, crosses each end of the range.
    let factors = match kernel.factors {
        _ if multiplies && !is_sparse => kernel.tile(),
        Factors::One if !multiplies => 1,
        _ => 2,
    };
    let low = |term: u64| one - one.saturating_sub(term) / factors;
    let exponent = match tile / 4 % 10 {
        0 => one - 1,
        1 => one - 6 + random.below(12),
        2 => low(0),
        3 => low(0).saturating_sub(fraction_bits / 2 / factors + 1),
        4 => low(fraction_bits),
        5 => low(fraction_bits + 3),
        6 => one + (one - 3) / factors,
        // Sums that overflow on the way, and squares that all underflow to zero.
        7 => special - 2,
        8 => low(0) / 2,
        _ => [0, one, one, special - 1, special][random.below(5) as usize],
    };
    let exponent = (exponent + random.below(2)).min(special);
    let fraction = match random.below(4) {
        _ if exponent == special && tile % 64 < 32 => 0,
        0 => random.below(4),
        _ => random.below(1 << fraction_bits),
    };
    random.below(2) << sign_bit | exponent << fraction_bits | fraction
}

/// Also the bits of floats that are only compared.
fn integer(kernel: &TreeKernel, tile: u64, random: &mut Random) -> u128 {
    let bits = u128::from(random.bits()) << 64 | u128::from(random.bits());
    let top = 1 << (8 * kernel.element_bytes - 1);
    match tile % 6 {
        0 => bits,
        // Products of odd numbers never wrap to zero.
        1 => bits | 1,
        // No float is NaN without this bit.
        2 => bits & !(top >> 1),
        // Ties, and carries through every word.
        3 => bits & (top | 3),
        4 => !(bits & 3),
        _ => [0, top, top - 1, top >> 1][bits as usize % 4],
    }
}
