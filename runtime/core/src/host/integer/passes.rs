//! Element-by-element loops over integers.

use std::marker::PhantomData;
use std::ops::{BitAnd, BitOr, BitXor};

use allfold_plan::{DType, Op, Reduction};

use crate::host::simd::{self, Halves, Kernel, Level, Vector};

/// Combines `count` pairs of partial results.
///
/// # Safety
///
/// Both operands hold that many, and `to` has room for them apart from both.
pub(super) unsafe fn combine(
    level: Level,
    reduction: Reduction,
    from: [*const u8; 2],
    to: *mut u8,
    count: usize,
) {
    macro_rules! by_width {
        ($method:ident) => {
            match reduction.partial_bytes() {
                1 => zip(level, from, to, count, u8::$method),
                2 => zip(level, from, to, count, u16::$method),
                4 => zip(level, from, to, count, u32::$method),
                _ => zip(level, from, to, count, u64::$method),
            }
        };
    }
    macro_rules! by_type {
        ($method:ident) => {
            match reduction.dtype {
                DType::I8 => zip(level, from, to, count, i8::$method),
                DType::I16 => zip(level, from, to, count, i16::$method),
                DType::I32 => zip(level, from, to, count, i32::$method),
                DType::I64 => zip(level, from, to, count, i64::$method),
                _ => by_width!($method),
            }
        };
    }
    let bytes = count * reduction.partial_bytes() as usize;
    // SAFETY: each loop's type has the width of a partial result, or it counts bytes.
    unsafe {
        match reduction.op {
            Op::Avg if reduction.partial_bytes() == 16 => {
                zip(level, from, to, count, u128::wrapping_add)
            }
            Op::Sum | Op::Avg => by_width!(wrapping_add),
            Op::Prod => by_width!(wrapping_mul),
            Op::Min => by_type!(min),
            Op::Max => by_type!(max),
            Op::And => bitwise(level, from, to, bytes, u64::bitand),
            Op::Or => bitwise(level, from, to, bytes, u64::bitor),
            Op::Xor => bitwise(level, from, to, bytes, u64::bitxor),
        }
    }
}

/// Works on words whatever the type, which is quick even in a build that does not vectorise.
///
/// # Safety
///
/// Both operands hold `bytes` bytes, and `to` has room for them.
unsafe fn bitwise(
    level: Level,
    from: [*const u8; 2],
    to: *mut u8,
    bytes: usize,
    function: impl Fn(u64, u64) -> u64 + Copy,
) {
    // SAFETY: every access is below `bytes`.
    unsafe {
        zip(level, from, to, bytes / 8, function);
        for at in bytes - bytes % 8..bytes {
            let [left, right] = from.map(|data| u64::from(*data.add(at)));
            *to.add(at) = function(left, right) as u8;
        }
    }
}

/// # Safety
///
/// `from` holds `count` of `T`, and `to` has room for as many of `U`.
pub(in crate::host) unsafe fn map<T: Copy, U: Copy>(
    level: Level,
    from: *const u8,
    to: *mut u8,
    count: usize,
    function: impl Fn(T) -> U,
) {
    let types = PhantomData;
    // SAFETY: the kernel demands what this function does.
    unsafe {
        level.run(Map {
            from,
            to,
            count,
            function,
            types,
        })
    }
}

/// # Safety
///
/// Both operands hold `count` of `T`, and `to` has room for as many.
unsafe fn zip<T: Copy>(
    level: Level,
    from: [*const u8; 2],
    to: *mut u8,
    count: usize,
    function: impl Fn(T, T) -> T,
) {
    let types = PhantomData;
    // SAFETY: the kernel demands what this function does.
    unsafe {
        level.run(Zip {
            from,
            to,
            count,
            function,
            types,
        })
    }
}

/// The arguments of [`map`], with its demands.
struct Map<T, U, F> {
    from: *const u8,
    to: *mut u8,
    count: usize,
    function: F,
    types: PhantomData<(T, U)>,
}

impl<T: Copy, U: Copy, F: Fn(T) -> U> Kernel for Map<T, U, F> {
    #[inline(always)]
    unsafe fn run<F32: Halves, F64: Vector>(self) {
        let Self {
            mut from,
            mut to,
            count,
            function,
            ..
        } = self;
        for _ in 0..count {
            // SAFETY: each pointer has advanced by fewer than `count` values.
            unsafe { simd::store(to, function(simd::load(from))) };
            from = from.wrapping_add(size_of::<T>());
            to = to.wrapping_add(size_of::<U>());
        }
    }
}

/// The arguments of [`zip`], with its demands.
struct Zip<T, F> {
    from: [*const u8; 2],
    to: *mut u8,
    count: usize,
    function: F,
    types: PhantomData<T>,
}

impl<T: Copy, F: Fn(T, T) -> T> Kernel for Zip<T, F> {
    #[inline(always)]
    unsafe fn run<F32: Halves, F64: Vector>(self) {
        let Self {
            from: [left, right],
            to,
            count,
            function,
            ..
        } = self;
        for index in 0..count {
            let at = index.wrapping_mul(size_of::<T>());
            // SAFETY: the index is below `count`.
            unsafe {
                let result = function(
                    simd::load(left.wrapping_add(at)),
                    simd::load(right.wrapping_add(at)),
                );
                simd::store(to.wrapping_add(at), result);
            }
        }
    }
}
