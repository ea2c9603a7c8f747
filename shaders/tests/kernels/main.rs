//! Runs the kernels on every adapter present, against a scalar reference.

mod amd;
mod fold;
mod gpu;
mod inputs;
mod probe;
mod radv;
mod realign;
mod reference;
mod shapes;
mod translation;
