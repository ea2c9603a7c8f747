//! Moves the program's own slices to and from device memory, through two staging buffers in turn.
#![expect(unsafe_code, reason = "copies to and from mapped memory")]

use std::time::Duration;

use allfold_plan::SlotKind;
use smallvec::SmallVec;

use super::{Block, Command, Device, Role, Span, Ticket};
use crate::{Result, host};

const STAGING_BYTES: u64 = 4 << 20;

/// The staging buffers for `bytes` in all, and how much each takes.
fn staging(
    device: &dyn Device,
    bytes: usize,
    kind: SlotKind,
) -> Result<(SmallVec<[Block; 2]>, usize)> {
    let limit = STAGING_BYTES.min(device.traits().limits.max_slot_bytes);
    let piece = (bytes as u64).clamp(1, limit);
    let count = (bytes as u64).div_ceil(piece).min(2);
    let blocks = (0..count).map(|_| device.allocate(piece, Role::Slot(kind)));
    Ok((blocks.collect::<Result<_>>()?, piece as usize))
}

/// Writes `data` after all that is on the queue. The last copies may still be running on return.
pub(crate) fn write(
    device: &dyn Device,
    to: Span<'_>,
    data: &[u8],
    timeout: Duration,
) -> Result<()> {
    let (blocks, piece) = staging(device, data.len(), SlotKind::Upload)?;
    let mut tickets: [Ticket; 2] = [0; 2];
    for (index, data) in data.chunks(piece).enumerate() {
        let (block, bytes) = (&blocks[index % 2], data.len() as u64);
        device.wait(tickets[index % 2], timeout)?;
        let mut mapping = device.map(block, bytes, timeout)?;
        // SAFETY: the mapping is `data.len()` bytes long, and no one else has this block.
        unsafe { host::copy(data.as_ptr(), mapping.data(), data.len()) };
        drop(mapping);
        let (from, to) = (Span::start(block), to.advanced((index * piece) as u64));
        tickets[index % 2] = device.submit(&[Command::Copy { from, to, bytes }])?;
    }
    Ok(())
}

/// Reads `data` as it is after all that is on the queue.
pub(crate) fn read(
    device: &dyn Device,
    from: Span<'_>,
    data: &mut [u8],
    timeout: Duration,
) -> Result<()> {
    let (blocks, piece) = staging(device, data.len(), SlotKind::Download)?;
    let finish = |(ticket, block, data): (Ticket, &Block, &mut [u8])| {
        device.wait(ticket, timeout)?;
        let mut mapping = device.map(block, data.len() as u64, timeout)?;
        // SAFETY: the mapping is `data.len()` bytes long, and no one else has this block.
        unsafe { host::copy(mapping.data(), data.as_mut_ptr(), data.len()) };
        Ok(())
    };
    let mut in_flight = None;
    for (index, data) in data.chunks_mut(piece).enumerate() {
        let (block, bytes) = (&blocks[index % 2], data.len() as u64);
        let (from, to) = (from.advanced((index * piece) as u64), Span::start(block));
        let ticket = device.submit(&[Command::Copy { from, to, bytes }])?;
        in_flight
            .replace((ticket, block, data))
            .map_or(Ok(()), finish)?;
    }
    in_flight.map_or(Ok(()), finish)
}
