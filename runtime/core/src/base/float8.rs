//! The two 8-bit floats. They hold and convert values, and leave arithmetic to `f32`.

use std::cmp::Ordering;
use std::fmt;

use allfold_plan::Float8;

macro_rules! float8 {
    ($(#[$doc:meta])* $name:ident = $layout:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        #[expect(non_camel_case_types, reason = "it stands beside `f16` and `bf16`")]
        pub struct $name(u8);

        #[expect(unsafe_code, reason = "declares plain data")]
        // SAFETY: it is one byte, and every byte is a value.
        unsafe impl bytemuck::Zeroable for $name {}
        #[expect(unsafe_code, reason = "declares plain data")]
        // SAFETY: likewise.
        unsafe impl bytemuck::Pod for $name {}

        impl $name {
            /// The largest finite value.
            pub const MAX: Self = Self($layout.max);
            /// The least finite value.
            pub const MIN: Self = Self($layout.max | 0x80);
            /// The NaN that results have.
            pub const NAN: Self = Self($layout.nan);

            /// The value with these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its bits.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// The nearest value, ties to even. A finite `value` that is too large saturates.
            pub const fn from_f32(value: f32) -> Self {
                Self($layout.narrow(value))
            }

            /// The same value, exactly.
            pub const fn to_f32(self) -> f32 {
                $layout.widen(self.0)
            }

            /// Whether it is a NaN.
            pub const fn is_nan(self) -> bool {
                self.to_f32().is_nan()
            }
        }

        impl From<$name> for f32 {
            fn from(value: $name) -> Self {
                value.to_f32()
            }
        }

        impl From<$name> for f64 {
            fn from(value: $name) -> Self {
                value.to_f32().into()
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), f)
            }
        }
    };
}

float8! {
    /// The 8-bit float with four bits of exponent and no infinity, which PyTorch calls
    /// `float8_e4m3fn`. It reaches 448, and an infinity saturates too.
    ///
    /// ```
    /// use allfold::{Group, Op, f8e4m3};
    ///
    /// let group = Group::builder().ranks(2).build()?;
    /// let x = group.shard(&[1.5, 400.0, 2.0, 400.0].map(f8e4m3::from_f32))?;
    /// group.all_reduce(x.shards(), Op::Sum)?;
    /// assert_eq!(x.shards()[0].to_vec()?, [f8e4m3::from_f32(3.5), f8e4m3::MAX]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    f8e4m3 = Float8::E4M3
}

float8! {
    /// The 8-bit float with five bits of exponent, which PyTorch calls `float8_e5m2`. It reaches
    /// 57,344, and has infinities.
    f8e5m2 = Float8::E5M2
}
