//! The CUDA kernels, as PTX that `cuda/generate` made of the source beside it.
//!
//! Each takes one parameter, by value, and runs in blocks of [`BLOCK_THREADS`] along x alone, with
//! no shared memory.

mod entry;
mod parameters;

pub use entry::Entry;
pub use parameters::{FoldParameters, LineParameters, TreeParameters};

/// The threads in a block of any kernel.
pub const BLOCK_THREADS: u32 = 256;

/// The oldest driver that loads the PTX, as `cuDriverGetVersion` counts.
pub const OLDEST_DRIVER: i32 = 12000;
