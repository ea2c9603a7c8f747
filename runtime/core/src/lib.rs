//! Reductions and other collectives across GPUs of any vendor, on wgpu.
//!
//! A [`Group`] has a [`Rank`] for each device. Ranks hold [`Buffer`]s and make collectives on them
//! together. Results have the same bits on every device, calls are ordered with your own work on
//! each queue, and a mistake is an [`Error`] on every rank, never a hang.
//!
//! ```
//! use allfold::{Group, Op};
//!
//! let group = Group::builder().ranks(2).build()?;
//!
//! // A thread for each rank,
//! let buffers = group.run(|rank| {
//!     let x = rank.upload(&[1.0 + rank.index() as f32; 1024])?;
//!     rank.all_reduce(&x, Op::Sum)?;
//!     Ok(x)
//! })?;
//!
//! // or one thread for all; blocking, or started and waited for later.
//! let pending = group.start().all_reduce(&buffers, Op::Prod)?;
//! pending.wait()?;
//! assert_eq!(buffers[1].to_vec()?, [9.0; 1024]);
//! # Ok::<(), allfold::Error>(())
//! ```
//!
//! The `wgpu30` module joins allfold to your own devices, buffers and kernels. With the feature
//! `cuda`, NVIDIA cards can be CUDA ranks, and the `cuda` module takes your streams and pointers.

#[cfg_attr(
    not(feature = "wgpu-30"),
    expect(dead_code, reason = "only the wgpu backend uses all of it")
)]
mod backend;
mod buffer;
mod builder;
mod calls;
mod claims;
#[cfg(feature = "cuda")]
pub mod cuda;
mod delays;
mod devices;
mod element;
mod error;
mod executor;
mod group;
mod host;
#[doc(hidden)]
pub mod internal;
mod links;
mod member;
mod options;
mod pending;
#[cfg_attr(
    not(feature = "mpi"),
    expect(dead_code, reason = "no line is ever made")
)]
mod processes;
mod rank;
mod record;
mod report;
mod runtime;
mod sharded;
mod stall;
mod storage;
mod unreported;
#[cfg(feature = "wgpu-30")]
pub mod wgpu30;

pub use half::{bf16, f16};

pub use self::buffer::Buffer;
pub use self::builder::{Builder, devices};
pub use self::calls::Start;
pub use self::devices::{DeviceInfo, DeviceKind};
pub use self::element::Element;
pub use self::error::{Error, ErrorKind, Result};
pub use self::group::Group;
pub use self::links::LinkInfo;
pub use self::options::{Algorithm, Engine, Link, Memory, Op};
pub use self::pending::Pending;
pub use self::rank::Rank;
pub use self::record::Scope;
pub use self::report::Report;
pub use self::sharded::{Arguments, Kernel, OnDevices, Scalar, Sharded};
