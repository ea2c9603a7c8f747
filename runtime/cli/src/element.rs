//! From an element type that is known at run time to the Rust type.

use allfold::Op;

use crate::files::ElementType;

/// Evaluates `$body` with `$T` as the Rust type of an [`ElementType`].
macro_rules! with_element {
    ($type:expr, $T:ident => $body:expr) => {
        $crate::element::with_element!(@each $type, $T, $body,
            F16 allfold::f16, Bf16 allfold::bf16, F32 f32, F64 f64,
            I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64)
    };
    (@each $type:expr, $T:ident, $body:expr, $($variant:ident $rust:ty),*) => {
        match $type {$(
            $crate::files::ElementType::$variant => {
                type $T = $rust;
                $body
            }
        )*}
    };
}

pub(crate) use with_element;

/// Whether `op` is defined on the type.
pub(crate) fn accepts(element_type: ElementType, op: Op) -> bool {
    use ElementType::{Bf16, F16, F32, F64};
    !(matches!(element_type, F16 | Bf16 | F32 | F64) && matches!(op, Op::And | Op::Or | Op::Xor))
}
