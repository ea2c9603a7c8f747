//! A fixed sequence of random numbers, so that a probe is the same in every run.

/// A 128-bit linear congruential generator, of which only the good upper half is used.
#[derive(Default)]
pub(super) struct Random(u128);

impl Random {
    pub(super) fn bits(&mut self) -> u64 {
        const MULTIPLIER: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835;
        self.0 = self.0.wrapping_add(1).wrapping_mul(MULTIPLIER);
        (self.0 >> 64) as u64
    }

    pub(super) fn below(&mut self, bound: u64) -> u64 {
        self.bits() % bound
    }
}
