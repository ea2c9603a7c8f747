//! The words that make up a kernel's 16-byte loads and stores.

use crate::arithmetic::wgsl;

/// A card makes one access of either kind. lavapipe makes one for each word, so there wide words
/// take a third off a kernel's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Words {
    /// Four of 32 bits, which every device has.
    Narrow,
    /// Two of 64 bits, which need `SHADER_INT64`.
    Wide,
}

impl Words {
    /// The better kind for a device.
    pub fn best(is_software: bool, has_int64: bool) -> Self {
        match is_software && has_int64 {
            true => Self::Wide,
            false => Self::Narrow,
        }
    }

    /// WGSL for the type `Vector`, and for `loaded` and `stored`, which convert it to and from
    /// a `vec4u`.
    pub fn source(self) -> &'static str {
        match self {
            Self::Narrow => wgsl!("words/narrow")[0],
            Self::Wide => wgsl!("words/wide")[0],
        }
    }
}
