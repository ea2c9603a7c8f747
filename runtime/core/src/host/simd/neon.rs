//! NEON, whose `fmin` and `fmax` treat NaNs and zeros just as allfold does.

use std::arch::aarch64::*;

use super::{Halves, Kernel, NAN_F32, NAN_F64, Vector, load, methods};

/// # Safety
///
/// The target has NEON, and the demands of the kernel's type are met.
#[inline(never)]
pub(super) unsafe fn run(kernel: impl Kernel) {
    // SAFETY: these vectors use only NEON.
    unsafe { kernel.run::<float32x4_t, float64x2_t>() }
}

impl Vector for float32x4_t {
    const LANES: usize = 4;

    methods! {
        fn splat(value: f64) -> Self { vdupq_n_f32(value as f32) }
        fn add(self, other: Self) -> Self { vaddq_f32(self, other) }
        fn mul(self, other: Self) -> Self { vmulq_f32(self, other) }
        fn div(self, other: Self) -> Self { vdivq_f32(self, other) }
        fn min(self, other: Self) -> Self { vminq_f32(self, other) }
        fn max(self, other: Self) -> Self { vmaxq_f32(self, other) }
        fn canonical(self) -> Self { vbslq_f32(vceqq_f32(self, self), self, vdupq_n_f32(NAN_F32)) }
        fn is_finite(self) -> bool { vminvq_u32(vcaltq_f32(self, vdupq_n_f32(f32::INFINITY))) != 0 }
    }
}

impl Vector for float64x2_t {
    const LANES: usize = 2;

    methods! {
        fn splat(value: f64) -> Self { vdupq_n_f64(value) }
        fn add(self, other: Self) -> Self { vaddq_f64(self, other) }
        fn mul(self, other: Self) -> Self { vmulq_f64(self, other) }
        fn div(self, other: Self) -> Self { vdivq_f64(self, other) }
        fn min(self, other: Self) -> Self { vminq_f64(self, other) }
        fn max(self, other: Self) -> Self { vmaxq_f64(self, other) }
        fn canonical(self) -> Self { vbslq_f64(vceqq_f64(self, self), self, vdupq_n_f64(NAN_F64)) }
        fn is_finite(self) -> bool {
            vminvq_u32(vreinterpretq_u32_u64(vcaltq_f64(self, vdupq_n_f64(f64::INFINITY)))) != 0
        }
    }
}

impl Halves for float32x4_t {
    methods! {
        fn load_f16(from: *const u8) -> Self { vcvt_f32_f16(vreinterpret_f16_u16(load(from))) }
        fn load_bf16(from: *const u8) -> Self {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(load(from)))
        }
        fn narrow_f16(self, next: Self) -> Self {
            vreinterpretq_f32_f16(vcvt_high_f16_f32(vcvt_f16_f32(self), next))
        }
        fn narrow_bf16(self, next: Self) -> Self {
            vreinterpretq_f32_u16(vcombine_u16(round_bf16(self), round_bf16(next)))
        }
    }
}

/// The nearest bf16. A tie carries only into an odd result.
#[inline(always)]
unsafe fn round_bf16(value: float32x4_t) -> uint16x4_t {
    // SAFETY: only methods that have NEON call this.
    unsafe {
        let bits = vreinterpretq_u32_f32(value);
        let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
        vaddhn_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff)))
    }
}
