//! AVX-512, and AVX2 with F16C.
//!
//! `vmin` and `vmax` return their second operand for a NaN or for two zeros. So both orders are
//! computed: `or` keeps a NaN and -0, and `and` keeps +0 but needs the NaNs put back.
//!
//! bf16 is rounded with integers, because `vcvtneps2bf16` flushes subnormals.

use std::arch::x86_64::*;

use super::{Halves, Kernel, NAN_F32, NAN_F64, Vector, load, methods};

/// Both kinds of NaN and both infinities, as `vfpclass` names them.
const NOT_FINITE: i32 = 0x99;

pub(super) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

pub(super) fn has_avx512() -> bool {
    has_avx2()
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

/// # Safety
///
/// [`has_avx2`], and whatever the kernel's type demands.
#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn run_avx2(kernel: impl Kernel) {
    // SAFETY: these vectors use only the features enabled here.
    unsafe { kernel.run::<__m256, __m256d>() }
}

/// # Safety
///
/// [`has_avx512`], and whatever the kernel's type demands.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
pub(super) unsafe fn run_avx512(kernel: impl Kernel) {
    // SAFETY: these vectors use only the features enabled here.
    unsafe { kernel.run::<__m512, __m512d>() }
}

impl Vector for __m256 {
    const LANES: usize = 8;

    methods! {
        fn splat(value: f64) -> Self { _mm256_set1_ps(value as f32) }
        fn add(self, other: Self) -> Self { _mm256_add_ps(self, other) }
        fn mul(self, other: Self) -> Self { _mm256_mul_ps(self, other) }
        fn div(self, other: Self) -> Self { _mm256_div_ps(self, other) }
        fn min(self, other: Self) -> Self {
            _mm256_or_ps(_mm256_min_ps(self, other), _mm256_min_ps(other, self))
        }
        fn max(self, other: Self) -> Self {
            let larger = _mm256_and_ps(_mm256_max_ps(self, other), _mm256_max_ps(other, self));
            _mm256_or_ps(larger, _mm256_cmp_ps::<_CMP_UNORD_Q>(self, other))
        }
        fn canonical(self) -> Self {
            let is_nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(self, self);
            _mm256_blendv_ps(self, _mm256_set1_ps(NAN_F32), is_nan)
        }
        fn is_finite(self) -> bool {
            _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(_mm256_sub_ps(self, self), self)) == 0
        }
        fn stream(self, to: *mut u8) { _mm256_stream_ps(to.cast(), self) }
    }
}

impl Vector for __m256d {
    const LANES: usize = 4;

    methods! {
        fn splat(value: f64) -> Self { _mm256_set1_pd(value) }
        fn add(self, other: Self) -> Self { _mm256_add_pd(self, other) }
        fn mul(self, other: Self) -> Self { _mm256_mul_pd(self, other) }
        fn div(self, other: Self) -> Self { _mm256_div_pd(self, other) }
        fn min(self, other: Self) -> Self {
            _mm256_or_pd(_mm256_min_pd(self, other), _mm256_min_pd(other, self))
        }
        fn max(self, other: Self) -> Self {
            let larger = _mm256_and_pd(_mm256_max_pd(self, other), _mm256_max_pd(other, self));
            _mm256_or_pd(larger, _mm256_cmp_pd::<_CMP_UNORD_Q>(self, other))
        }
        fn canonical(self) -> Self {
            let is_nan = _mm256_cmp_pd::<_CMP_UNORD_Q>(self, self);
            _mm256_blendv_pd(self, _mm256_set1_pd(NAN_F64), is_nan)
        }
        fn is_finite(self) -> bool {
            _mm256_movemask_pd(_mm256_cmp_pd::<_CMP_UNORD_Q>(_mm256_sub_pd(self, self), self)) == 0
        }
        fn stream(self, to: *mut u8) { _mm256_stream_pd(to.cast(), self) }
    }
}

impl Vector for __m512 {
    const LANES: usize = 16;

    methods! {
        fn splat(value: f64) -> Self { _mm512_set1_ps(value as f32) }
        fn add(self, other: Self) -> Self { _mm512_add_ps(self, other) }
        fn mul(self, other: Self) -> Self { _mm512_mul_ps(self, other) }
        fn div(self, other: Self) -> Self { _mm512_div_ps(self, other) }
        fn min(self, other: Self) -> Self {
            _mm512_or_ps(_mm512_min_ps(self, other), _mm512_min_ps(other, self))
        }
        fn max(self, other: Self) -> Self {
            let larger = _mm512_and_ps(_mm512_max_ps(self, other), _mm512_max_ps(other, self));
            let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self, other);
            _mm512_mask_mov_ps(larger, is_nan, _mm512_set1_ps(NAN_F32))
        }
        fn canonical(self) -> Self {
            let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self, self);
            _mm512_mask_mov_ps(self, is_nan, _mm512_set1_ps(NAN_F32))
        }
        fn is_finite(self) -> bool { _mm512_fpclass_ps_mask::<NOT_FINITE>(self) == 0 }
        fn stream(self, to: *mut u8) { _mm512_stream_ps(to.cast(), self) }
    }
}

impl Vector for __m512d {
    const LANES: usize = 8;

    methods! {
        fn splat(value: f64) -> Self { _mm512_set1_pd(value) }
        fn add(self, other: Self) -> Self { _mm512_add_pd(self, other) }
        fn mul(self, other: Self) -> Self { _mm512_mul_pd(self, other) }
        fn div(self, other: Self) -> Self { _mm512_div_pd(self, other) }
        fn min(self, other: Self) -> Self {
            _mm512_or_pd(_mm512_min_pd(self, other), _mm512_min_pd(other, self))
        }
        fn max(self, other: Self) -> Self {
            let larger = _mm512_and_pd(_mm512_max_pd(self, other), _mm512_max_pd(other, self));
            let is_nan = _mm512_cmp_pd_mask::<_CMP_UNORD_Q>(self, other);
            _mm512_mask_mov_pd(larger, is_nan, _mm512_set1_pd(NAN_F64))
        }
        fn canonical(self) -> Self {
            let is_nan = _mm512_cmp_pd_mask::<_CMP_UNORD_Q>(self, self);
            _mm512_mask_mov_pd(self, is_nan, _mm512_set1_pd(NAN_F64))
        }
        fn is_finite(self) -> bool { _mm512_fpclass_pd_mask::<NOT_FINITE>(self) == 0 }
        fn stream(self, to: *mut u8) { _mm512_stream_pd(to.cast(), self) }
    }
}

impl Halves for __m256 {
    methods! {
        fn load_f16(from: *const u8) -> Self { _mm256_cvtph_ps(load(from)) }
        fn load_bf16(from: *const u8) -> Self {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(load(from))))
        }
        fn narrow_f16(self, next: Self) -> Self {
            let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self);
            let high = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(next);
            _mm256_castsi256_ps(_mm256_set_m128i(high, low))
        }
        fn narrow_bf16(self, next: Self) -> Self {
            // Packing alternates between its operands in each 128-bit half.
            let packed = _mm256_packus_epi32(round_bf16_avx2(self), round_bf16_avx2(next));
            _mm256_castsi256_ps(_mm256_permute4x64_epi64::<0b11_01_10_00>(packed))
        }
    }
}

impl Halves for __m512 {
    methods! {
        fn load_f16(from: *const u8) -> Self { _mm512_cvtph_ps(load(from)) }
        fn load_bf16(from: *const u8) -> Self {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(load(from))))
        }
        fn narrow_f16(self, next: Self) -> Self {
            let low = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self);
            let high = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(next);
            _mm512_castsi512_ps(_mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high))
        }
        fn narrow_bf16(self, next: Self) -> Self {
            // Packing alternates between its operands in each 128-bit quarter.
            let packed = _mm512_packus_epi32(round_bf16_avx512(self), round_bf16_avx512(next));
            let order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
            _mm512_castsi512_ps(_mm512_permutexvar_epi64(order, packed))
        }
    }
}

/// The nearest bf16, in the low half of each lane. A tie carries only into an odd result.
#[inline(always)]
unsafe fn round_bf16_avx2(value: __m256) -> __m256i {
    // SAFETY: only methods that have these instructions call this.
    unsafe {
        let bits = _mm256_castps_si256(value);
        let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
        let bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
        _mm256_srli_epi32::<16>(_mm256_add_epi32(bits, bias))
    }
}

/// The nearest bf16, in the low half of each lane. A tie carries only into an odd result.
#[inline(always)]
unsafe fn round_bf16_avx512(value: __m512) -> __m512i {
    // SAFETY: only methods that have these instructions call this.
    unsafe {
        let bits = _mm512_castps_si512(value);
        let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
        let bias = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff));
        _mm512_srli_epi32::<16>(_mm512_add_epi32(bits, bias))
    }
}
