//! Copies between allfold's own buffers, recorded with ash.
//!
//! wgpu puts a barrier between any two copies that write one buffer, so the tensors of a fused
//! call would cross one at a time. It also takes a command buffer of its own for each change of
//! ownership.

use ash::vk;

use super::Vulkan;
use crate::device::backend::wgpu30::hazards::Hazards;
use crate::device::backend::wgpu30::memory::Buffers;
use crate::device::backend::{Block, Command, Role, Span};

type Copy<'a> = (Span<'a>, Span<'a>, u64);

fn as_copy<'a>(command: &Command<'a>) -> Option<Copy<'a>> {
    match *command {
        Command::Copy { from, to, bytes } => Some((from, to, bytes)),
        _ => None,
    }
}

impl Vulkan {
    /// One command buffer for wgpu's queue, if `commands` are copies of whole words between
    /// allfold's own buffers.
    ///
    /// # Safety
    /// wgpu does not know the blocks, so the caller keeps those returned until it has run.
    pub(crate) unsafe fn encode_copies(
        &self,
        commands: &[Command<'_>],
    ) -> Option<(wgpu::CommandBuffer, Vec<Block>)> {
        let is_ours = |span: Span<'_>| !Buffers::of(span.block).natives.is_empty();
        let suits = |(from, to, bytes): Copy<'_>| {
            let bits = from.offset_bytes | to.offset_bytes | bytes;
            is_ours(from) && is_ours(to) && bits.is_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT)
        };
        if !commands.iter().all(|c| as_copy(c).is_some_and(suits)) {
            return None;
        }
        let (barriers, hazards) = (self.barriers_beside_wgpu(), Hazards::of(commands));
        let (mut blocks, mut last) = (Vec::new(), None);
        // SAFETY: the command buffer is recording, and the caller keeps the blocks.
        let buffer = self.encode_raw("allfold copies", |into| unsafe {
            barriers.acquire(into, &hazards.from_host, &hazards.acquired);
            for copy in commands.iter().filter_map(as_copy) {
                if last
                    .replace(copy)
                    .is_some_and(|last| !continues(last, copy))
                {
                    barriers.separate(into);
                }
                record(&self.raw, into, copy, &mut blocks);
            }
            barriers.release(into, &hazards.released);
            barriers.separate(into);
        });
        Some((buffer, blocks))
    }
}

/// Whether both copies fill, or both empty, ascending parts of one slot, from or into the user's
/// buffers. The ranges that a batch writes there never overlap, so a run of those needs no order.
fn continues((from, to, bytes): Copy<'_>, (next_from, next_to, _): Copy<'_>) -> bool {
    let is_users = |span: Span<'_>| Buffers::of(span.block).role == Role::User;
    let follows = |slot: Span<'_>, next: Span<'_>| {
        !is_users(slot)
            && std::sync::Arc::ptr_eq(slot.block, next.block)
            && next.offset_bytes >= slot.offset_bytes + bytes
    };
    (follows(to, next_to) && is_users(from) && is_users(next_from))
        || (follows(from, next_from) && is_users(to) && is_users(next_to))
}

/// Records a copy across the parts of both blocks, and adds those to `blocks`.
///
/// # Safety
/// `into` is recording, and the ranges do not overlap.
pub(super) unsafe fn record(
    raw: &ash::Device,
    into: vk::CommandBuffer,
    (from, to, bytes): Copy<'_>,
    blocks: &mut Vec<Block>,
) {
    blocks.extend([from.block.clone(), to.block.clone()]);
    let mut done = 0;
    while done < bytes {
        let [(source, source_at, source_room), (destination, at, room)] =
            [from, to].map(|span| locate(Buffers::of(span.block), span.offset_bytes + done));
        let region = vk::BufferCopy {
            src_offset: source_at,
            dst_offset: at,
            size: (bytes - done).min(source_room).min(room),
        };
        // SAFETY: both ranges are within their buffers.
        unsafe { raw.cmd_copy_buffer(into, source, destination, &[region]) };
        done += region.size;
    }
}

/// The buffer that holds a byte of `block`, the byte's offset in it, and the bytes from there on.
fn locate(block: &Buffers, offset_bytes: u64) -> (vk::Buffer, u64, u64) {
    let part_bytes = block.parts[0].size();
    let (index, at) = (
        (offset_bytes / part_bytes) as usize,
        offset_bytes % part_bytes,
    );
    let room = block.parts[index].size().saturating_sub(at);
    assert!(room > 0, "a copy leaves its block");
    (block.natives[index].buffer, at, room)
}
