//! Seeded inputs, and comparison bit for bit.

use std::fmt::Display;

use super::reference::Scalar;

/// SplitMix64.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }

    pub(crate) fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Values of which most show the order of a fold, and some are the type's special ones. One
    /// stretch in eight is all tiny, so that subnormals meet each other.
    pub(crate) fn values<T: Scalar>(&mut self, len: usize) -> Vec<T> {
        let value = |index: usize| {
            let bits = match T::EXPONENT_BITS {
                0 => self.integer(8 * size_of::<T>() as u32),
                exponent => self.float(8 * size_of::<T>() as u32, exponent, index / 4 % 8 == 7),
            };
            bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()])
        };
        (0..len).map(value).collect()
    }

    /// Floats that are mostly of the greatest sizes, so that their sums overflow or cancel exactly,
    /// and else tiny, or now and then special. Every other stretch is ordinary.
    pub(crate) fn huge_values<T: Scalar>(&mut self, len: usize) -> Vec<T> {
        let width = 8 * size_of::<T>() as u32;
        let least_normal = 1u64 << (width - 1 - T::EXPONENT_BITS);
        let infinity = (1 << (width - 1)) - least_normal;
        let value = |index: usize| {
            let magnitude = match (index / 150 % 4, self.below(64)) {
                (0 | 2, _) => ((infinity / 2) & infinity) + self.bits() % least_normal,
                (_, 0) => infinity + self.bits() % 2,
                (_, 1..=12) => self.bits() % (2 * least_normal),
                (1, _) => infinity - 1,
                _ => infinity - 1 - self.bits() % (3 * least_normal),
            };
            let bits = (self.bits() & 1) << (width - 1) | magnitude;
            bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()])
        };
        (0..len).map(value).collect()
    }

    fn integer(&mut self, width: u32) -> u64 {
        let top = 1 << (width - 1);
        match self.below(4) {
            0 => self.pick(&[0, 1, u64::MAX, top, top - 1]),
            _ => self.bits(),
        }
    }

    fn float(&mut self, width: u32, exponent_bits: u32, tiny: bool) -> u64 {
        let fraction_bits = width - 1 - exponent_bits;
        let (top, full) = ((1 << exponent_bits) - 1, (1 << fraction_bits) - 1);
        let any = self.bits() & full;
        let (exponent, fraction) = match self.below(32) {
            _ if tiny => (self.bits() % 3, any),
            0 | 1 => (0, 0),
            2 => (self.pick(&[0, 1, top - 1]), self.pick(&[0, 1, full])),
            // An infinity, or a NaN with a payload.
            3 => (top, self.pick(&[0, any | 1])),
            4 => (self.bits() % top, any),
            _ => (top / 2 - 3 + self.bits() % 7, any),
        };
        (self.bits() & 1) << (width - 1) | exponent << fraction_bits | fraction
    }
}

/// Unlike `==`, this tells the zeros apart, and one NaN from another.
#[track_caller]
pub(crate) fn assert_same<T: Scalar>(found: &[T], expected: &[T], what: impl Display) {
    assert_eq!(found.len(), expected.len(), "{what}: the lengths differ");
    if bytemuck::cast_slice::<T, u8>(found) == bytemuck::cast_slice::<T, u8>(expected) {
        return;
    }
    let bytes = bytemuck::bytes_of::<T>;
    let mut wrong = (0..found.len()).filter(|&i| bytes(&found[i]) != bytes(&expected[i]));
    let first = wrong.next().unwrap();
    let show = |value| format!("{value:?} {:02x?}", bytes(value));
    panic!(
        "{what}: {} of {} {} are wrong; element {first} is {}, not {}",
        1 + wrong.count(),
        found.len(),
        std::any::type_name::<T>(),
        show(&found[first]),
        show(&expected[first]),
    );
}
