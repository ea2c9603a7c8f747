//! Internal to `allfold`.
mod numeric;
pub use numeric::{DType, Kernel, MAX_RANKS, Op, Reduction, tree_split};
