//! Vectors as plain arrays, for any processor. The compiler uses what the target always has.

use bytemuck::cast;
use half::f16;

use super::{Halves, Kernel, NAN_F32, NAN_F64, Vector, load};

/// # Safety
///
/// Whatever the kernel's type demands.
#[inline(never)]
pub(super) unsafe fn run(kernel: impl Kernel) {
    // SAFETY: these vectors need no particular instructions.
    unsafe { kernel.run::<[f32; 4], [f64; 2]>() }
}

macro_rules! vector {
    ($float:ty, $nan:expr, [$($lane:literal),*]) => {
        impl Vector for [$float; 16 / size_of::<$float>()] {
            const LANES: usize = 16 / size_of::<$float>();

            #[inline(always)]
            unsafe fn splat(value: f64) -> Self {
                [value as $float; _]
            }

            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                [$(self[$lane] + other[$lane]),*]
            }

            #[inline(always)]
            unsafe fn mul(self, other: Self) -> Self {
                [$(self[$lane] * other[$lane]),*]
            }

            #[inline(always)]
            unsafe fn div(self, other: Self) -> Self {
                [$(self[$lane] / other[$lane]),*]
            }

            #[inline(never)]
            unsafe fn min(self, other: Self) -> Self {
                // The two orders differ for zeros and NaNs, and `or` keeps both -0 and a NaN.
                let first = |a: $float, b: $float| if a < b { a } else { b }.to_bits();
                let min = |a, b| <$float>::from_bits(first(a, b) | first(b, a));
                [$(min(self[$lane], other[$lane])),*]
            }

            #[inline(never)]
            unsafe fn max(self, other: Self) -> Self {
                let negate = |vector: Self| [$(-vector[$lane]),*];
                // SAFETY: it needs no particular instructions.
                negate(unsafe { Vector::min(negate(self), negate(other)) })
            }

            #[inline(always)]
            unsafe fn canonical(self) -> Self {
                // As integers, or the compiler may take one NaN to be as good as another.
                [$(<$float>::from_bits({
                    let bits = self[$lane].to_bits();
                    let is_nan = bits << 1 > <$float>::INFINITY.to_bits() << 1;
                    if is_nan { $nan.to_bits() } else { bits }
                })),*]
            }

            #[inline(always)]
            unsafe fn is_finite(self) -> bool {
                $(self[$lane].is_finite())&*
            }
        }
    };
}

vector!(f32, NAN_F32, [0, 1, 2, 3]);
vector!(f64, NAN_F64, [0, 1]);

// These are long, and inlining them into every kernel would double the time to compile it.
impl Halves for [f32; 4] {
    #[inline(never)]
    unsafe fn load_f16(from: *const u8) -> Self {
        // SAFETY: the caller vouches for four values.
        unsafe { load::<[f16; 4]>(from) }.map(f16::to_f32_const)
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> Self {
        // SAFETY: the caller vouches for four values.
        let [a, b, c, d] = unsafe { load::<[u16; 4]>(from) };
        let widen = |bits| f32::from_bits(u32::from(bits) << 16);
        [widen(a), widen(b), widen(c), widen(d)]
    }

    #[inline(never)]
    unsafe fn narrow_f16(self, next: Self) -> Self {
        cast([self.map(f16::from_f32_const), next.map(f16::from_f32_const)])
    }

    #[inline]
    unsafe fn narrow_bf16(self, next: Self) -> Self {
        // A tie carries only into an odd result.
        let round = |value: f32| {
            let bits = value.to_bits();
            ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16
        };
        cast([self.map(round), next.map(round)])
    }
}
