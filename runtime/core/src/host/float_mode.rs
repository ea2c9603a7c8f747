//! Shields arithmetic from the floating-point mode of the thread that runs it.
//!
//! Libraries built with fast-math and some drivers leave a thread flushing subnormals or rounding
//! in another direction, and a new thread inherits its parent's mode.

/// Runs `work` with subnormals kept, rounding to nearest even and traps off, then gives the thread
/// its mode back. A thread that has the default mode pays for one register read.
pub(crate) fn with_default<T>(work: impl FnOnce() -> T) -> T {
    let mode = register::read();
    let _restore = (mode & register::CONTROL != register::DEFAULT).then(|| {
        register::write(register::DEFAULT);
        Restore(mode)
    });
    call(work)
}

/// The compiler takes the mode to be constant. Inlined, arithmetic could move across the switch.
#[inline(never)]
fn call<T>(work: impl FnOnce() -> T) -> T {
    // Nor may the compiler take this for a pure function, which it could move as a whole.
    std::hint::black_box(work())
}

struct Restore(register::Mode);

impl Drop for Restore {
    fn drop(&mut self) {
        register::write(self.0);
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
pub(super) mod register {
    use std::arch::asm;

    pub(in crate::host) type Mode = u32;
    /// All but the six sticky exception flags.
    pub(in crate::host) const CONTROL: Mode = !0x3f;
    pub(super) const DEFAULT: Mode = 0x1f80;

    pub(in crate::host) fn read() -> Mode {
        let mut mode = 0;
        // SAFETY: it writes the four bytes of `mode` and nothing else.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode
    }

    pub(in crate::host) fn write(mode: Mode) {
        // SAFETY: the mode is the one that Rust assumes, or one that the thread had on entry.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
pub(super) mod register {
    use std::arch::asm;

    pub(in crate::host) type Mode = u64;
    pub(in crate::host) const CONTROL: Mode = !0;
    pub(super) const DEFAULT: Mode = 0;

    pub(in crate::host) fn read() -> Mode {
        let mode;
        // SAFETY: FPCR is readable in user mode, and reading it has no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode
    }

    pub(in crate::host) fn write(mode: Mode) {
        // SAFETY: the mode is the one that Rust assumes, or one that the thread had on entry.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}

/// Other processors are taken to be in their default mode.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub(super) type Mode = u32;
    pub(super) const CONTROL: Mode = !0;
    pub(super) const DEFAULT: Mode = 0;

    pub(super) fn read() -> Mode {
        DEFAULT
    }

    pub(super) fn write(_: Mode) {}
}
