//! Runs the kernels on every adapter present, against a scalar reference.

mod fold;
mod gpu;
mod inputs;
mod probe;
mod realign;
mod reference;
mod shapes;
mod translation;
