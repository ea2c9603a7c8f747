//! Seeded operands, dense in the values where arithmetic goes wrong.

use std::hash::{DefaultHasher, Hash, Hasher};

use allfold_plan::{DType, Kernel, Op, scale};

use crate::reference::{self, Value};

pub(crate) struct Random(DefaultHasher);

impl Random {
    pub(crate) fn new(seed: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        seed.hash(&mut hasher);
        Self(hasher)
    }

    pub(crate) fn bits(&mut self) -> u64 {
        self.0.write_u8(0);
        self.0.finish()
    }

    pub(crate) fn below(&mut self, bound: u64) -> u64 {
        self.bits() % bound
    }

    /// Plain noise, or long runs of equal bits, which make ties and long carries.
    fn pattern(&mut self, width: u64) -> u64 {
        let bits = match self.below(6) {
            0 => 0,
            1 => self.bits() << self.below(width),
            2 => (self.bits() >> (64 - width)) >> self.below(width),
            3 => (1 << self.below(width)) | (1 << self.below(width)),
            _ => self.bits(),
        };
        (if self.below(3) == 0 { !bits } else { bits }) & (u64::MAX >> (64 - width))
    }

    /// The same `theme` gives exponents that lie close, so that the floats interact.
    fn float(&mut self, width: u64, exponent_bits: u64, theme: u64) -> u64 {
        let fraction_bits = width - 1 - exponent_bits;
        let top = (1 << exponent_bits) - 1;
        let barely_tiny = fraction_bits + (theme >> 32) % 4;
        let centres = [0, barely_tiny, top / 4, top / 2, top, (theme >> 8) % top];
        let centre = centres[(theme & 0xff) as usize % centres.len()];
        let spread = [0, 1, 3, fraction_bits + 4, top][(theme >> 48) as usize % 5];
        let exponent = (centre + self.below(2 * spread + 1))
            .saturating_sub(spread)
            .min(top);
        (self.below(2) << (width - 1)) | (exponent << fraction_bits) | self.pattern(fraction_bits)
    }

    fn partial_sum(&mut self, dtype: DType, ranks: u32) -> i128 {
        let mut element =
            || match reference::decode(dtype, &self.bits().to_le_bytes()[..dtype.bytes() as usize])
            {
                Value::Integer(value) => value,
                _ => unreachable!("{dtype} is an integer type"),
            };
        element() * i128::from(ranks - 1) + element()
    }
}

/// The bytes of each operand, for `units` units.
pub(crate) fn operands(kernel: &Kernel, units: usize, random: &mut Random) -> Vec<Vec<u8>> {
    let reduction = kernel.reduction;
    let dtype = reduction.dtype;
    let ranks_each = (reduction.ranks / u32::from(kernel.inputs)).max(1);
    let mut operands = vec![Vec::new(); kernel.inputs.into()];
    let unit_elements = (Kernel::UNIT_BYTES / dtype.bytes()) as usize;
    let mut theme = 0;
    for index in 0..units * unit_elements {
        // A theme lasts a unit, or tiny values would keep nearly every unit off native arithmetic.
        if index % unit_elements == 0 {
            theme = random.bits();
        }
        for (operand, bytes) in operands.iter_mut().enumerate() {
            let partial = reference::is_partial(kernel, operand);
            let size = reference::size(reduction, partial);
            let width = 8 * size as u64;
            let bits: i128 = match (dtype, size) {
                (DType::F64, _) => random.float(width, 11, theme).into(),
                (DType::F8E4M3 | DType::F8E5M2, 1) => random.below(256).into(),
                (DType::F16, 2) => random.float(width, 5, theme).into(),
                // An f32 at a scale that the type can tell apart.
                (DType::F16 | DType::F8E4M3 | DType::F8E5M2, _) if theme & 0x100 == 0 => {
                    let bits = random.float(29, 5, theme);
                    let exponent_shift = (100 + random.below(2) * 13) << 23;
                    ((bits >> 28 << 31) | ((bits & 0x0fff_ffff) + exponent_shift)).into()
                }
                _ if dtype.is_float() => random.float(width, 8, theme).into(),
                _ if partial && reduction.op == Op::Avg => random.partial_sum(dtype, ranks_each),
                _ => random.pattern(width).into(),
            };
            bytes.extend(&bits.to_le_bytes()[..size]);
        }
    }
    for (operand, bytes) in operands.iter_mut().enumerate() {
        if reference::has_scaled_plane(kernel, reference::is_partial(kernel, operand)) {
            add_scaled_plane(kernel, bytes, random);
        }
    }
    operands
}

/// Doubles some of the partial results, up to three times, so that the largest overflow.
fn add_scaled_plane(kernel: &Kernel, bytes: &mut Vec<u8>, random: &mut Random) {
    let (dtype, size) = (kernel.reduction.dtype, kernel.reduction.partial_bytes());
    let mut planes = [Vec::new(), Vec::new()];
    for sum in bytes.chunks(size as usize) {
        let (sum, power) = (reference::decode(dtype, sum), random.below(4) as i32);
        for (plane, power) in planes.iter_mut().zip([power, power - scale(size) as i32]) {
            reference::encode(dtype, reference::doubled(sum, power), size as usize, plane);
        }
    }
    *bytes = planes.concat();
}
