//! The types that buffers hold.

use allfold_plan::DType;
use half::{bf16, f16};

use super::float8::{f8e4m3, f8e5m2};

/// A type that collectives work on: [`f8e4m3`], [`f8e5m2`], [`f16`](struct@f16), [`bf16`], `f32`,
/// `f64`, and the integers of 8 to 64 bits. Each is a `Pod` of bytemuck 1, so generic code can view
/// them as bytes.
pub trait Element: Sealed + bytemuck::Pod + PartialEq + std::fmt::Debug + Send + Sync {}

/// Keeps the set of types closed.
pub trait Sealed {
    #[doc(hidden)]
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl Element for $type {}
        impl Sealed for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(
    f8e4m3 => F8E4M3, f8e5m2 => F8E5M2,
    f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64,
    i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64
);
