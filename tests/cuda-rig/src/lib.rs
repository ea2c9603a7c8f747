//! A stand-in for the CUDA driver library. `docs/testing.md` says how to use it.
//!
//! Each stream is a thread. Device addresses are numbers that the host can't read, and kernels are
//! the source of `shaders/cuda`, compiled for the host. Where NVIDIA's documentation leaves the
//! driver a choice, this makes the one that is least forgiving.
#![cfg(target_os = "linux")]
#![expect(
    unsafe_code,
    unsafe_op_in_unsafe_fn,
    reason = "each unsafe function has the contract of the driver call that it implements"
)]

mod abi;
#[path = "../../rig/src/backing.rs"]
mod backing;
mod calls;
mod context;
mod control;
mod handles;
mod kernel;
mod machine;
mod memory;
mod order;
mod settings;
mod stream;
#[cfg(test)]
mod tests;
mod vulkan;

// The kernels' results are held to the inputs and the reference of the WGSL kernels' tests.
#[cfg(test)]
#[path = "../../../shaders/tests/kernels/inputs.rs"]
mod inputs;
#[cfg(test)]
#[path = "../../../shaders/tests/kernels/reference.rs"]
mod reference;
#[cfg(test)]
#[path = "../../../shaders/tests/kernels/shapes.rs"]
mod shapes;
