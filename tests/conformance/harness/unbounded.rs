//! Floats whose exponent has no limit, in integer arithmetic.

/// `significand` times 2 to the `exponent`, rounded to `digits` bits after every operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unbounded {
    significand: i128,
    exponent: i32,
    digits: u32,
}

impl Unbounded {
    /// A finite `value`, for an accumulator of `bytes`.
    pub(crate) fn new(value: f64, bytes: usize) -> Self {
        let (field, fraction) = (value.to_bits() >> 52 & 0x7ff, value.to_bits() % (1 << 52));
        let magnitude = i128::from(fraction | u64::from(field > 0) << 52);
        let number = Self {
            significand: if value < 0.0 { -magnitude } else { magnitude },
            exponent: field.max(1) as i32 - 1075,
            digits: if bytes == 8 { 53 } else { 24 },
        };
        number.rounded(i32::MIN)
    }

    /// To nearest even, with no bit below 2 to the `least`.
    fn rounded(self, least: i32) -> Self {
        let magnitude = self.significand.unsigned_abs();
        let Some(top) = magnitude.checked_ilog2() else {
            return self;
        };
        let exponent = (self.exponent + top as i32 + 1 - self.digits as i32).max(least);
        let kept = match exponent - self.exponent {
            shift @ ..=0 => magnitude << -shift,
            128.. => 0,
            shift => (magnitude + (1 << (shift - 1)) - 1 + (magnitude >> shift & 1)) >> shift,
        };
        self.with(self.significand.signum() * kept as i128, exponent)
    }

    fn with(self, significand: i128, exponent: i32) -> Self {
        Self {
            significand,
            exponent,
            ..self
        }
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        let size = |x: &Self| (x.significand != 0, x.exponent);
        let [small, large] = match size(&self) < size(&other) {
            true => [self, other],
            false => [other, self],
        };
        let gap = large.exponent - small.exponent;
        if small.significand == 0 || gap > 64 {
            return large;
        }
        let sum = (large.significand << gap) + small.significand;
        self.with(sum, small.exponent).rounded(i32::MIN)
    }

    /// With `has_subnormals`, only the upper limit is gone.
    pub(crate) fn squared(self, has_subnormals: bool) -> Self {
        let square = self.with(self.significand.pow(2), 2 * self.exponent);
        square.rounded(if has_subnormals {
            self.least()
        } else {
            i32::MIN
        })
    }

    /// The nearest accumulator to the quotient. An odd last bit stands for a remainder.
    pub(crate) fn divided(self, count: usize) -> f64 {
        let (dividend, count) = (self.significand.abs() << 70, count as i128);
        let quotient = (dividend / count) | i128::from(dividend % count != 0);
        (self.with(self.significand.signum() * quotient, self.exponent - 70)).bounded()
    }

    /// The nearest accumulator to the square root.
    pub(crate) fn root(self) -> f64 {
        let shift = 70 + self.exponent.rem_euclid(2);
        let square = self.significand << shift;
        let root = square.isqrt() | i128::from(square.isqrt().pow(2) != square);
        self.with(root, (self.exponent - shift) / 2).bounded()
    }

    fn least(self) -> i32 {
        if self.digits == 53 { -1074 } else { -149 }
    }

    fn bounded(self) -> f64 {
        let rounded = self.rounded(self.least());
        let exponent = rounded.exponent.clamp(-2000, 2000);
        rounded.significand as f64 * 2f64.powi(exponent / 2) * 2f64.powi(exponent - exponent / 2)
    }
}
