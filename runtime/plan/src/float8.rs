//! The two 8-bit floats as bit layouts, with their conversions from and to f32.

/// An 8-bit float: a sign, an exponent and a fraction. Its conversions have no branches that would
/// keep a loop from being vectorised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Float8 {
    /// The stored bits of the significand.
    pub fraction_bits: u32,
    /// What the exponent's field has more than the exponent.
    pub bias: u32,
    /// The bits of the largest finite value.
    pub max: u8,
    /// The bits of the NaN that results have.
    pub nan: u8,
    /// Whether the bits after `max` are the infinity. All later ones are NaNs.
    pub has_infinity: bool,
}

const F32_INFINITY: u32 = 0x7f80_0000;
const F32_NAN: u32 = 0x7fc0_0000;

impl Float8 {
    /// Four bits of exponent, and no infinity. It reaches 448.
    pub const E4M3: Self = Self {
        fraction_bits: 3,
        bias: 7,
        max: 0x7e,
        nan: 0x7f,
        has_infinity: false,
    };

    /// Five bits of exponent: the upper half of an f16. It reaches 57,344.
    pub const E5M2: Self = Self {
        fraction_bits: 2,
        bias: 15,
        max: 0x7b,
        nan: 0x7e,
        has_infinity: true,
    };

    /// The bits that an f32 has more.
    const fn dropped_bits(self) -> u32 {
        23 - self.fraction_bits
    }

    /// The difference between the two exponent biases, in place in an f32.
    const fn rebias(self) -> u32 {
        (127 - self.bias) << 23
    }

    /// The floats just above this one are spaced as the subnormals are.
    const fn anchor(self) -> f32 {
        f32::from_bits(self.rebias() + ((1 + self.dropped_bits()) << 23))
    }

    /// The value of `bits`, which is exact.
    #[inline(always)]
    pub const fn widen(self, bits: u8) -> f32 {
        let (sign, magnitude) = (bits as u32 & 0x80, bits as u32 & 0x7f);
        let (anchor, max) = (self.anchor(), self.max as u32);
        let subnormal = (f32::from_bits(anchor.to_bits() | magnitude) - anchor).to_bits();
        let normal = (magnitude << self.dropped_bits()) + self.rebias();
        let is_subnormal = magnitude >> self.fraction_bits == 0;
        let finite = if is_subnormal { subnormal } else { normal };
        let is_infinite = self.has_infinity && magnitude == max + 1;
        let special = if is_infinite { F32_INFINITY } else { F32_NAN };
        f32::from_bits(sign << 24 | if magnitude > max { special } else { finite })
    }

    /// The bits of the nearest value, ties to even. What is too large becomes the largest, but for
    /// an infinity in a type that has one.
    #[inline(always)]
    pub const fn narrow(self, value: f32) -> u8 {
        let (sign, magnitude) = (value.to_bits() >> 24 & 0x80, value.abs().to_bits());
        let (anchor, dropped) = (self.anchor(), self.dropped_bits());
        let subnormal = ((value.abs() + anchor).to_bits()).wrapping_sub(anchor.to_bits());
        // A tie carries only into an odd result.
        let half = (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
        let normal = magnitude.wrapping_add(half).wrapping_sub(self.rebias()) >> dropped;
        let is_subnormal = magnitude < self.rebias() + (1 << 23);
        let rounded = if is_subnormal { subnormal } else { normal };
        let most = self.max as u32 + (self.has_infinity && magnitude == F32_INFINITY) as u32;
        let bits = sign | if rounded < most { rounded } else { most };
        if magnitude > F32_INFINITY {
            self.nan
        } else {
            bits as u8
        }
    }
}
