//! Brings parts of a shard to the host engine. Unlike a buffer's own transfers, it waits through
//! the runtime, so an abort stops it and a deadline ends the group.

use allfold_plan::SlotKind;

use crate::device::backend::{Block, Command, Role, Span};
use crate::memory::storage::View;
use crate::{Rank, Result, host};

/// The host copies one piece of this size while the device copies the next.
const PIECE_BYTES: u64 = 4 << 20;

/// The memory for one part at a time. No part is longer than the first.
#[derive(Default)]
pub(super) struct Download {
    staging: Vec<Block>,
    words: Vec<u64>,
}

impl Download {
    /// The bytes of `part`, which is on `rank`'s device, after all that is on its queue.
    #[expect(unsafe_code, reason = "reads mapped memory")]
    pub(super) fn read(&mut self, rank: &Rank, part: &View) -> Result<&[u8]> {
        let member = rank.member();
        let (device, blame) = (member.gpu(), |error| member.blame(error));
        let piece_bytes = PIECE_BYTES.min(device.traits().limits.max_slot_bytes);
        let mut tickets = Vec::new();
        for (index, start) in (0..part.bytes).step_by(piece_bytes as usize).enumerate() {
            let bytes = piece_bytes.min(part.bytes - start);
            if index == self.staging.len() {
                let block = device.allocate(bytes, Role::Slot(SlotKind::Download));
                self.staging.push(block.map_err(blame)?);
            }
            let from = part.span().expect("it has a block").advanced(start);
            let to = Span::start(&self.staging[index]);
            tickets.push(
                device
                    .submit(&[Command::Copy { from, to, bytes }])
                    .map_err(blame)?,
            );
        }
        self.words.resize(part.bytes.div_ceil(8) as usize, 0);
        let data = &mut bytemuck::cast_slice_mut::<_, u8>(&mut self.words)[..part.bytes as usize];
        let pieces = data.chunks_mut(piece_bytes as usize).zip(&self.staging);
        for ((piece, block), ticket) in pieces.zip(tickets) {
            rank.handle.runtime.wait_for_queue(member, ticket)?;
            let mapping = device.map(block, piece.len() as u64, member.timeout);
            let mut mapping = mapping.map_err(blame)?;
            // SAFETY: the mapping is as long as the piece, and no one else has this block.
            unsafe { host::copy(mapping.data(), piece.as_mut_ptr(), piece.len()) };
        }
        Ok(data)
    }
}
