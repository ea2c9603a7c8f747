//! Element types that are known only at run time.

/// Evaluates `$body` with `$T` as the element type of a `DType`.
#[allow(
    unused,
    clippy::allow_attributes,
    reason = "the collectives will use it"
)]
macro_rules! with_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_type!($dtype, $T, $body,
            F16 allfold::f16, Bf16 allfold::bf16, F32 f32, F64 f64,
            I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64)
    };
    ($dtype:expr, $T:ident, $body:expr, $($name:ident $type:ty),*) => {
        match $dtype {$(
            allfold_plan::DType::$name => {
                type $T = $type;
                $body
            }
        )*}
    };
}

#[allow(
    unused,
    clippy::allow_attributes,
    reason = "the collectives will use it"
)]
pub(crate) use with_type;
