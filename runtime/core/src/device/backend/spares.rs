//! Keeps the staging and scratch blocks of transfers and sharded arrays between calls. A driver
//! takes longer to allocate, zero and pin a block than a card takes to fill it.
//!
//! A block has one borrower at a time, and holds whatever the last one left in it. None is imported
//! host memory, so keeping them slows no submit.

use std::collections::VecDeque;
use std::ops::Deref;

use allfold_plan::SlotKind;
use parking_lot::Mutex;

use super::{Block, Device, Role, Ticket};
use crate::Result;

const MIB: u64 = 1 << 20;

/// Enough for two staging blocks each way and a reduction's scratch. With the arena's 40 MiB, a rank
/// stays below 64.
const KEPT_BYTES: u64 = 20 << 20;

/// A block that stands in for a busy one is kept only while its rivals come to no more than this. Writes
/// behind a long kernel make wgpu's allocator grow, and their blocks would hold on to all of that.
const STAND_IN_BYTES: u64 = 8 << 20;

/// Keeps the search short.
const KEPT_BLOCKS: usize = 256;

/// A device's blocks between their uses, oldest first.
#[derive(Default)]
pub(crate) struct Spares(Mutex<VecDeque<Kept>>);

struct Kept {
    block: Block,
    kind: SlotKind,
    bytes: u64,
    /// The host may touch the block once this is reached.
    ticket: Ticket,
}

/// A borrowed block. Dropping it gives it back, if it is fit for the next borrower.
pub(crate) struct Spare<'a> {
    spares: &'a Spares,
    block: Block,
    kind: SlotKind,
    bytes: u64,
    /// `None` while a failure could leave a copy or a mapping pending.
    ticket: Option<Ticket>,
    is_surplus: bool,
}

impl Spares {
    /// Frees all blocks, for an allocation that needs their memory, and says whether there were any.
    pub(crate) fn clear(&self) -> bool {
        let all = std::mem::take(&mut *self.0.lock());
        !all.is_empty()
    }

    /// The oldest block of this kind and size, which is the first to be idle.
    fn take(&self, kind: SlotKind, bytes: u64) -> Option<Kept> {
        let mut kept = self.0.lock();
        let index = (kept.iter()).position(|it| (it.kind, it.bytes) == (kind, bytes))?;
        kept.remove(index)
    }

    /// The kept bytes that count against a stand-in. Large blocks don't count against a small one,
    /// or one large write would leave every later small one to allocate.
    fn rival_bytes(&self, kind: SlotKind, bytes: u64) -> u64 {
        let is_rival = |it: &&Kept| it.kind == kind && (bytes >= MIB || it.bytes < MIB);
        let kept = self.0.lock();
        kept.iter().filter(is_rival).map(|it| it.bytes).sum()
    }

    fn put(&self, spare: Kept) {
        if spare.bytes > KEPT_BYTES {
            return;
        }
        let (mut kept, mut total_bytes) = (self.0.lock(), 0);
        kept.push_back(spare);
        let fit = kept.iter().rev().take(KEPT_BLOCKS).take_while(|it| {
            total_bytes += it.bytes;
            total_bytes <= KEPT_BYTES
        });
        let excess = kept.len() - fit.count();
        let oldest = Vec::from_iter(kept.drain(..excess));
        // Freeing calls the driver, which no other thread should wait for.
        drop(kept);
        drop(oldest);
    }
}

impl<'a> Spare<'a> {
    /// Device memory of at least `bytes`. Drop it only after its last command is submitted: the
    /// queue then orders the next borrower's commands behind those.
    pub(crate) fn scratch(device: &'a dyn Device, bytes: u64) -> Result<Self> {
        let (mut spare, _) = Self::borrow(device, SlotKind::Scratch, bytes, true)?;
        spare.ticket = Some(0);
        Ok(spare)
    }

    /// An idle staging block of at least `bytes`, to [give back](Self::give_back) after a success.
    /// This never waits for the queue.
    pub(crate) fn staging(device: &'a dyn Device, kind: SlotKind, bytes: u64) -> Result<Self> {
        Self::borrow(device, kind, bytes, false).map(|(spare, _)| spare)
    }

    /// A block, and the ticket that the host must wait for before it touches that. The ticket is
    /// one that has been reached, unless the caller `may_wait`.
    pub(super) fn borrow(
        device: &'a dyn Device,
        kind: SlotKind,
        bytes: u64,
        may_wait: bool,
    ) -> Result<(Self, Ticket)> {
        let (spares, bytes) = (device.spares(), rounded(bytes));
        let mut is_surplus = false;
        let (block, ticket) = match spares.take(kind, bytes) {
            Some(it) if may_wait || it.ticket == 0 || device.reached(it.ticket)? => {
                (it.block, it.ticket)
            }
            busy => {
                if let Some(busy) = busy {
                    spares.0.lock().push_front(busy);
                    is_surplus = spares.rival_bytes(kind, bytes) + bytes > STAND_IN_BYTES;
                }
                (device.allocate(bytes, Role::Slot(kind))?, 0)
            }
        };
        let spare = Self {
            spares,
            block,
            kind,
            bytes,
            ticket: None,
            is_surplus,
        };
        Ok((spare, ticket))
    }

    /// Gives back a staging block that is not mapped, and is idle once `ticket` is reached.
    pub(crate) fn give_back(mut self, ticket: Ticket) {
        self.ticket = Some(ticket);
    }
}

impl Deref for Spare<'_> {
    type Target = Block;

    fn deref(&self) -> &Block {
        &self.block
    }
}

impl Drop for Spare<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.filter(|_| !self.is_surplus) {
            self.spares.put(Kept {
                block: self.block.clone(),
                kind: self.kind,
                bytes: self.bytes,
                ticket,
            });
        }
    }
}

/// Blocks come in few sizes, so that calls of about one size share them. No size is rounded beyond
/// a power of two, which a device's limit is.
fn rounded(bytes: u64) -> u64 {
    match bytes {
        ..MIB => bytes.next_power_of_two().max(4 << 10),
        _ => bytes.next_multiple_of(MIB),
    }
}
