//! A copy that writes front to back, which `memcpy` does not promise.

use super::simd::{self, Halves, Kernel, Level, Vector};

/// Copies `bytes` bytes. With `stream` they go past the caches, if `to` is aligned for that.
///
/// # Safety
///
/// `from` is readable and `to` writable for `bytes` bytes, and they are equal or do not overlap.
/// With `stream`, [`simd::finish_streaming`] comes before any other access to `to`.
pub(super) unsafe fn forward(
    level: Level,
    from: *const u8,
    to: *mut u8,
    bytes: usize,
    stream: bool,
) {
    let kernel = Forward {
        from,
        to,
        bytes,
        stream,
    };
    // SAFETY: the kernel demands what this function does.
    unsafe { level.run(kernel) }
}

/// The arguments of [`forward`], with its demands.
struct Forward {
    from: *const u8,
    to: *mut u8,
    bytes: usize,
    stream: bool,
}

impl Kernel for Forward {
    #[inline(always)]
    unsafe fn run<F32: Halves, F64: Vector>(self) {
        let Self {
            from,
            to,
            bytes,
            stream,
        } = self;
        let step = size_of::<F32>();
        let whole = bytes - bytes % step;
        let stream = stream && to.addr().is_multiple_of(step);
        let mut at = 0;
        // SAFETY: every access is below `bytes`, and a streaming store is at a multiple of `step`.
        unsafe {
            while at < whole {
                let vector: F32 = simd::load(from.wrapping_add(at));
                if stream {
                    vector.stream(to.wrapping_add(at));
                } else {
                    simd::store(to.wrapping_add(at), vector);
                }
                at = at.wrapping_add(step);
            }
            if whole < bytes {
                std::ptr::copy(from.add(whole), to.add(whole), bytes - whole);
            }
        }
    }
}
