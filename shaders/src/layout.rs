//! How a kernel's operands and output lie in 16-byte vectors.
//!
//! A unit is one vector of elements, or the one, two or four vectors that hold their partial
//! results. Each of those is a *part*, and goes through the tree by itself. A
//! [scaled plane](allfold_plan::Reduction::has_scaled_plane) is the second half of its binding.

use allfold_plan::Kernel;

pub(crate) fn parts(kernel: &Kernel) -> u32 {
    (kernel.reduction.partial_bytes() / kernel.reduction.dtype.bytes()) as u32
}

pub(crate) fn is_partial(kernel: &Kernel, operand: u8) -> bool {
    (kernel.partial_inputs >> operand) & 1 == 1
}

/// How many vectors a unit of partial results takes, in all its planes.
fn partial_vectors(kernel: &Kernel) -> u32 {
    parts(kernel) << u32::from(kernel.reduction.has_scaled_plane())
}

/// How many vectors a unit of the operand takes.
pub(crate) fn operand_vectors(kernel: &Kernel, operand: u8) -> u32 {
    if is_partial(kernel, operand) {
        partial_vectors(kernel)
    } else {
        1
    }
}

/// How many vectors a unit of the output takes.
pub(crate) fn output_vectors(kernel: &Kernel) -> u32 {
    if kernel.finish {
        1
    } else {
        partial_vectors(kernel)
    }
}
