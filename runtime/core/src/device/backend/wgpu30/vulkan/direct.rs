//! Gets commands that are recorded with ash onto wgpu's queue.
//!
//! For each command buffer that it is given, wgpu sets up an encoder and a tracker, and submits a
//! second one in front. That is a third of a small call. So on a device that allfold opened, the
//! commands go into a reused command buffer, at the end of a submit that wgpu makes anyway.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::frame::Frame;
use super::{Vulkan, logical};
use crate::Result;
use crate::device::backend::wgpu30::errors::guarded;
use crate::device::backend::wgpu30::lane::Lane;
use crate::device::backend::{Block, Command, Ticket};

/// More command buffers than this are pending only in a burst, and are not kept.
const SPARE_FRAMES: usize = 8;

/// The command buffers that are not pending.
pub(super) type SpareFrames = Mutex<Vec<Frame>>;

impl Vulkan {
    /// Submits the user's command buffers and then `commands`, which it
    /// [can record](Self::can_record). `users` is called unless recording fails.
    pub(crate) fn submit(
        &self,
        lane: &Lane,
        users: impl FnOnce() -> Vec<wgpu::CommandBuffer>,
        commands: &[Command<'_>],
    ) -> Result<Ticket> {
        let mut blocks = Vec::new();
        // SAFETY: it is called while `into` is recording, and the lane keeps the blocks below.
        let record = |into| unsafe { self.record_copies(into, commands, &mut blocks) };
        let Some(spares) = &self.spare_frames else {
            let own = guarded(&self.device, || self.encode_raw("allfold copies", record))?;
            let submitted = lane.submit(users().into_iter().chain([own]));
            lane.afterwards(move || drop(blocks));
            return submitted;
        };
        let spare = spares.lock().pop();
        let mut frame = spare.map_or_else(|| Frame::new(&self.raw, self.queue_family), Ok)?;
        frame.record_with(record)?;
        let users = users();
        // SAFETY: only a device of ours has spare frames, and the lane keeps this one and the blocks.
        let submitted =
            unsafe { logical::append(self.raw.handle(), frame.commands, || lane.submit(users)) };
        let pending = Pending {
            frame,
            spares: Arc::downgrade(spares),
            _blocks: blocks,
            _device: self.device.clone(),
        };
        lane.afterwards(move || pending.finish());
        submitted
    }
}

/// A frame that has been submitted, and what must outlive its run.
struct Pending {
    frame: Frame,
    spares: Weak<SpareFrames>,
    _blocks: Vec<Block>,
    /// It is dropped last. `Instance::poll_all` runs callbacks without holding their devices.
    _device: wgpu::Device,
}

impl Pending {
    fn finish(self) {
        if let Some(spares) = self.spares.upgrade()
            && let mut spares = spares.lock()
            && spares.len() < SPARE_FRAMES
        {
            spares.push(self.frame);
        }
    }
}
