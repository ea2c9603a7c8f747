//! What checking or timing a call takes: its buffers, inputs with a known result, and clocks.

pub(crate) mod case;
pub(crate) mod gpu;
pub(crate) mod operands;
pub(crate) mod pattern;
pub(crate) mod timing;
