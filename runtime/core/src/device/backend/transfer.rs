//! Moves the program's own slices to and from device memory, through two staging buffers in turn.
//!
//! A byte has the same place within its word in a staging buffer as on the device, so that only
//! the ends of a ragged write need a kernel.
#![expect(unsafe_code, reason = "copies to and from mapped memory")]

use std::ops::Range;
use std::time::Duration;

use allfold_plan::{SlotKind, WORD_BYTES};
use smallvec::SmallVec;

use super::{Block, Command, Device, Span, Spare, Ticket};
use crate::{Error, Result, host};

const STAGING_BYTES: u64 = 4 << 20;

/// What passes through a staging buffer at once.
struct Piece {
    /// Its range of the program's slice.
    data: Range<usize>,
    /// The bytes before it in its first word.
    lead: usize,
}

/// Staging buffers, each with the ticket of its last copy.
type Staging<'a> = SmallVec<[(Spare<'a>, Ticket); 2]>;

/// The staging buffers for `bytes` at `place`, and the pieces that take turns in them.
fn staging<'a>(
    device: &'a dyn Device,
    place: Span<'_>,
    bytes: usize,
    kind: SlotKind,
) -> Result<(Staging<'a>, impl Iterator<Item = Piece> + use<>)> {
    let lead = (place.offset_bytes % WORD_BYTES) as usize;
    let limit = STAGING_BYTES.min(device.traits().limits.max_slot_bytes);
    let end = lead + bytes;
    let room = end.clamp(1, limit as usize);
    // A write that fits its two buffers never waits for the queue. A longer one must do so anyway.
    let count = end.div_ceil(room);
    let blocks = (0..count.min(2)).map(|_| Spare::borrow(device, kind, room as u64, count > 2));
    let pieces = (0..end).step_by(room).map(move |start| Piece {
        data: start.saturating_sub(lead)..end.min(start + room) - lead,
        lead: lead.saturating_sub(start),
    });
    Ok((blocks.collect::<Result<_>>()?, pieces))
}

/// Writes `data` after all that is on the queue. The last copies may still be running on return.
pub(crate) fn write(
    device: &dyn Device,
    to: Span<'_>,
    data: &[u8],
    timeout: Duration,
) -> Result<()> {
    let (mut blocks, pieces) = staging(device, to, data.len(), SlotKind::Upload)?;
    for (index, piece) in pieces.enumerate() {
        let ((block, ticket), to) = (&mut blocks[index % 2], to.advanced(piece.data.start as u64));
        let (data, lead) = (&data[piece.data], piece.lead);
        device.wait_behind_user(*ticket, timeout)?;
        let mut mapping = device.map(block, (lead + data.len()) as u64, timeout)?;
        // SAFETY: the mapping is `lead + data.len()` bytes long, and no one else has this block.
        unsafe { host::copy(data.as_ptr(), mapping.data().add(lead), data.len()) };
        drop(mapping);
        let (from, bytes) = (Span::start(block).advanced(lead as u64), data.len() as u64);
        *ticket = device.submit(&[Command::Copy { from, to, bytes }])?;
    }
    (blocks.into_iter()).for_each(|(block, ticket)| block.give_back(ticket));
    Ok(())
}

/// Reads `data` as it is after all that is on the queue.
pub(crate) fn read(
    device: &dyn Device,
    from: Span<'_>,
    data: &mut [u8],
    timeout: Duration,
) -> Result<()> {
    let (blocks, pieces) = staging(device, from, data.len(), SlotKind::Download)?;
    let mut finish = |(ticket, block, piece): (Ticket, &Block, Piece)| {
        let (data, lead) = (&mut data[piece.data], piece.lead);
        device.wait_behind_user(ticket, timeout)?;
        let mut mapping = device.map(block, (lead + data.len()) as u64, timeout)?;
        // SAFETY: the mapping is `lead + data.len()` bytes long, and no one else has this block.
        unsafe { host::copy(mapping.data().add(lead), data.as_mut_ptr(), data.len()) };
        Ok::<_, Error>(())
    };
    let mut in_flight = None;
    for (index, piece) in pieces.enumerate() {
        let (block, mut from) = (
            &*blocks[index % 2].0,
            from.advanced(piece.data.start as u64),
        );
        from.offset_bytes -= piece.lead as u64;
        let (to, bytes) = (Span::start(block), (piece.lead + piece.data.len()) as u64);
        let ticket = device.submit(&[Command::Copy { from, to, bytes }])?;
        (in_flight.replace((ticket, block, piece))).map_or(Ok(()), &mut finish)?;
    }
    in_flight.map_or(Ok(()), finish)?;
    blocks.into_iter().for_each(|(block, _)| block.give_back(0));
    Ok(())
}
