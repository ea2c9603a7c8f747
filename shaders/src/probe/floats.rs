//! Probe columns for floats: every pair of edge values, then random ones aimed at each known fault.

use allfold_plan::{DType, Op, Reduction, scale};

use super::{COLUMNS, Random, push_pairs};

pub(super) fn columns(reduction: Reduction, inputs: usize, random: &mut Random) -> Vec<Vec<u64>> {
    let format = Format::of(reduction.dtype);
    let mut columns = Vec::with_capacity(COLUMNS);
    push_pairs(
        &mut columns,
        &format.edges(),
        inputs,
        random,
        |first| match reduction.op {
            Op::Sum | Op::Avg => format.sign(),
            Op::Prod => format.power(format.bias()),
            _ => first,
        },
    );
    if reduction.dtype.float8().is_some() {
        let beside = |bits| Vec::from_iter((0..inputs as u64).map(|row| (bits + 37 * row) % 256));
        columns.extend((0..256).map(beside));
    }
    // One tiny value takes its whole unit off native arithmetic, so each aim has a run to itself.
    let run = (COLUMNS - columns.len()).div_ceil(Aim::ALL.len());
    for index in 0..COLUMNS - columns.len() {
        let aim = Aim::ALL[index / run];
        columns.push(
            (0..inputs)
                .map(|row| format.draw(aim, row, random))
                .collect(),
        );
    }
    columns
}

/// The two planes of an average's partial result, given the bits of a sum of that `size`. In the
/// top binade, most sums become ones that are two or four times as large, and so overflow.
pub(super) fn planes(sum: u64, size: u64) -> [u64; 2] {
    let format = Format::of(if size == 8 { DType::F64 } else { DType::F32 });
    let infinity = format.power(2 * format.bias() + 1);
    let doublings = sum % 3;
    if sum & infinity != format.power(2 * format.bias()) || doublings == 0 {
        return [sum, sum];
    }
    let scaled = sum - format.power(u64::from(scale(size)) - doublings);
    [sum & format.sign() | infinity, scaled]
}

/// What a random column is meant to expose.
#[derive(Clone, Copy)]
enum Aim {
    /// Values near 1, where every operation rounds: fusing, reassociation, reciprocal division.
    Rounding,
    /// Short fractions, whose products land halfway between two floats.
    Ties,
    /// Large values that cancel beside small ones, which survive only in one order.
    Order,
    /// Subnormals, and normal values that cancel into them.
    Flushing,
    /// Values on both sides of the size at which a kernel stops trusting native addition.
    Threshold,
    /// Products that end among the subnormals.
    Underflow,
    /// Sums near the largest value.
    Overflow,
    /// The largest values, which overflow together or cancel, beside tiny ones that then decide.
    Beyond,
}

impl Aim {
    const ALL: [Self; 8] = {
        use Aim::*;
        [
            Rounding, Ties, Order, Flushing, Threshold, Underflow, Overflow, Beyond,
        ]
    };
}

#[derive(Clone, Copy)]
struct Format {
    exponent_bits: u64,
    fraction_bits: u64,
}

impl Format {
    fn of(dtype: DType) -> Self {
        let exponent_bits = match dtype {
            DType::F8E4M3 => 4,
            DType::F16 | DType::F8E5M2 => 5,
            DType::F64 => 11,
            _ => 8,
        };
        Self {
            exponent_bits,
            fraction_bits: 8 * dtype.bytes() - 1 - exponent_bits,
        }
    }

    fn sign(self) -> u64 {
        1 << (self.exponent_bits + self.fraction_bits)
    }

    fn bias(self) -> u64 {
        (1 << (self.exponent_bits - 1)) - 1
    }

    /// The bits with this exponent field and no fraction.
    fn power(self, exponent: u64) -> u64 {
        exponent << self.fraction_bits
    }

    fn edges(self) -> Vec<u64> {
        let least_normal = self.power(1);
        let one = self.power(self.bias());
        let infinity = self.power(2 * self.bias() + 1);
        let magnitudes = [
            0,
            1,
            3,
            least_normal - 1,
            least_normal,
            least_normal + least_normal / 2,
            // Half an ulp of one.
            one - self.power(self.fraction_bits + 1),
            one - least_normal,
            one,
            one + 1,
            // Half an ulp of the largest value.
            infinity - self.power(self.fraction_bits + 2),
            infinity - 1,
            infinity,
            // A signalling NaN and a quiet one.
            infinity + 1,
            self.sign() - 1,
        ];
        magnitudes
            .iter()
            .flat_map(|&bits| [bits, bits | self.sign()])
            .collect()
    }

    fn draw(self, aim: Aim, row: usize, random: &mut Random) -> u64 {
        let (bias, width) = (self.bias(), self.fraction_bits);
        let fraction = random.below(self.power(1));
        let (exponent, fraction) = match aim {
            Aim::Rounding => (bias - 2 + random.below(4), fraction),
            Aim::Ties => (bias, fraction >> (width / 2) << (width / 2)),
            Aim::Order if random.below(3) == 0 => (bias.saturating_sub(12), fraction),
            Aim::Order => ((bias + 14).min(2 * bias), 0),
            Aim::Flushing => (random.below(3), fraction),
            Aim::Threshold => (width - 2 + random.below(6), fraction % 4),
            Aim::Underflow if row < 2 => (bias / 2 - random.below(width / 2 + 2), fraction),
            Aim::Underflow => (bias, fraction),
            Aim::Beyond if row >= 4 || random.below(16) == 0 => (random.below(2), fraction),
            Aim::Beyond => (2 * bias, self.power(1) - 1),
            Aim::Overflow => (2 * bias - random.below(2), fraction),
        };
        (random.below(2) * self.sign()) | self.power(exponent) | fraction
    }
}
