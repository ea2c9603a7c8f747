//! What an event's category means. `assemble/work.rs` adds what only names and whole files tell.

use super::event::Event;
use crate::model::Role;
use crate::{Kind, Timing};

pub(super) type Class = (Kind, Timing, Role);

pub(super) const KERNEL: Class = (Kind::Compute, Timing::Device, Role::Plain);
pub(super) const COPY: Class = (Kind::Copy, Timing::Device, Role::Plain);
pub(super) const FILL: Class = (Kind::Fill, Timing::Device, Role::Plain);
pub(super) const LAUNCH: Class = (Kind::Launch, Timing::Host, Role::Plain);
pub(super) const SCOPE: Class = (Kind::Annotation, Timing::Host, Role::Scope);
pub(super) const OPERATOR: Class = (Kind::Host, Timing::Host, Role::Operator);
pub(super) const OVERHEAD: Class = (Kind::Host, Timing::Host, Role::Overhead);
pub(super) const HOST: Class = (Kind::Host, Timing::Host, Role::Plain);

pub(super) fn of_allfold(category: &[u8], event: &Event<'_>) -> Class {
    let (kind, role) = match category {
        b"copy" | b"message" => (Kind::Copy, Role::Plain),
        b"reduce" => (Kind::Comm, Role::Plain),
        b"marker" => (Kind::Marker, Role::Plain),
        b"call" => (Kind::Call, Role::Plain),
        b"batch" => (Kind::Batch, Role::Plain),
        b"relay" => (Kind::Relay, Role::Plain),
        b"kernel" => (Kind::Compute, Role::Kernel),
        b"scope" => (Kind::Compute, Role::Scope),
        b"host" => (Kind::Host, Role::Scope),
        b"compile" => (Kind::Host, Role::Compile),
        b"wait" => (Kind::Annotation, Role::Wait),
        _ => (Kind::Annotation, Role::Plain),
    };
    let timing = match event.arg("timing") {
        b"device" => Timing::Device,
        b"unmeasured" => Timing::Unmeasured,
        _ => Timing::Host,
    };
    (kind, timing, role)
}

pub(super) fn of_others(event: &Event<'_>) -> Class {
    match event.category {
        b"cpu_op" | b"Operator" => OPERATOR,
        b"python_function" => (Kind::Host, Timing::Host, Role::Frame),
        b"kernel" | b"Kernel" | b"mtia_ccp_events" => KERNEL,
        b"Memcpy" => COPY,
        b"Memset" => FILL,
        b"Runtime" => LAUNCH,
        b"collective_comm" => (Kind::Comm, Timing::Device, Role::Plain),
        b"gpu_user_annotation" | b"cuda_sync" => (Kind::Annotation, Timing::Device, Role::Plain),
        b"user_annotation" => of_annotation(event.name),
        b"Trace" => (Kind::Annotation, Timing::Host, Role::Recording),
        b"overhead" => OVERHEAD,
        // Each accelerator has its prefix, such as `cuda`, `xpu` or `privateuse1`.
        other if other.ends_with(b"_runtime") || other.ends_with(b"_driver") => LAUNCH,
        other if other.ends_with(b"_kernel") => KERNEL,
        other if other.ends_with(b"_memcpy") => COPY,
        other if other.ends_with(b"_memset") => FILL,
        other if other.ends_with(b"_annotation") || other.ends_with(b"_sync") => {
            (Kind::Annotation, Timing::Device, Role::Plain)
        }
        _ => of_arguments(event),
    }
}

/// PyTorch labels each collective with its backend. Gloo's and MPI's labels last as long as the
/// collective does, and the others only as long as its launch.
fn of_annotation(name: &[u8]) -> Class {
    let mut words = name.splitn(2, |&byte| byte == b':');
    match words.next().zip(words.next()) {
        Some((b"gloo" | b"mpi", _)) => (Kind::Comm, Timing::Host, Role::Plain),
        Some((backend, _)) if backend.ends_with(b"ccl") => {
            (Kind::Annotation, Timing::Host, Role::Operator)
        }
        _ => SCOPE,
    }
}

/// For a category that is unknown, or missing as JAX's are.
fn of_arguments(event: &Event<'_>) -> Class {
    let has = |name| !event.arg(name).is_empty();
    if has("stream") && (has("correlation") || has("device")) {
        on_a_stream(event.name)
    } else if has("correlation") || has("correlation_id") {
        LAUNCH
    } else if has("step_num") {
        SCOPE
    } else if event.name.starts_with(b"$") {
        (Kind::Host, Timing::Host, Role::Frame)
    } else {
        HOST
    }
}

/// For what is known to have run on a device.
pub(super) fn on_a_stream(name: &[u8]) -> Class {
    match name {
        _ if name.starts_with(b"Memcpy") => COPY,
        _ if name.starts_with(b"Memset") => FILL,
        _ => KERNEL,
    }
}
