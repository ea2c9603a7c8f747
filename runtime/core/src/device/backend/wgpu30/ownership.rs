//! Asks wgpu whether a buffer or a queue is a given device's.
//!
//! A wgpu handle is a number within its `Instance`, so a device takes another instance's handle
//! for whichever of its own has that number. Only an error can tell them apart: one that is raised
//! on the object itself goes to the error scopes of the device that really made it.

use super::errors::{guarded, unwinding};
use super::memory::{self, Buffers};
use super::{encoder, transition, vulkan};
use crate::device::backend::Role;
use crate::{Error, Result};

/// Whether the error that `mistake` raises reaches `device`. Where it reaches another device that
/// has no handler, wgpu panics.
fn reaches(device: &wgpu::Device, mistake: impl FnOnce()) -> bool {
    let scope = device.push_error_scope(wgpu::ErrorFilter::Validation);
    let _ = unwinding(mistake);
    pollster::block_on(scope.pop()).is_some()
}

/// A lost device raises no errors, not even for a buffer with no usage.
fn is_lost(device: &wgpu::Device) -> bool {
    let descriptor = wgpu::BufferDescriptor {
        usage: wgpu::BufferUsages::empty(),
        ..memory::descriptor(4, Role::User)
    };
    !reaches(device, || drop(device.create_buffer(&descriptor)))
}

/// Fails unless the one part of `block` is an unmapped buffer of `device`.
pub(super) fn check_buffer(
    device: &wgpu::Device,
    queue: &wgpu::Queue,
    block: &Buffers,
) -> Result<()> {
    let buffer = &block.parts[0];
    let refuse = |why: &dyn std::fmt::Display| match is_lost(device) {
        true => memory::destroyed_error(),
        false => Error::invalid(format_args!(
            "the buffer is not a valid one of this rank's device ({why})"
        )),
    };
    // This finds the other devices of the instance, and leaves their handlers out of it.
    let recorded = guarded(device, || {
        let mut encoder = encoder(device, "allfold buffer check");
        transition(&mut encoder, &[block], wgpu::BufferUses::COPY_SRC);
        encoder.finish()
    });
    let recorded = recorded.map_err(|why| refuse(&why))?;
    // Only a submit tells of a map that is pending or partial, which the mistake below would end.
    if buffer.usage().intersects(memory::MAPPABLE) {
        guarded(device, || queue.submit([recorded])).map_err(|why| refuse(&why))?;
    }
    match reaches(device, || buffer.unmap()) {
        true => Ok(()),
        false => Err(refuse(&"it is from another wgpu::Instance")),
    }
}

/// Whether `queue` is the queue of `device`.
pub(super) fn is_queue_of(queue: &wgpu::Queue, device: &wgpu::Device) -> Result<bool> {
    if let Some(answer) = vulkan::is_queue_of(queue, device) {
        return Ok(answer);
    }
    let descriptor = memory::descriptor(4, Role::User);
    let buffer = guarded(device, || device.create_buffer(&descriptor))?;
    // No buffer can be written at an odd offset.
    Ok(reaches(device, || queue.write_buffer(&buffer, 1, &[])))
}
