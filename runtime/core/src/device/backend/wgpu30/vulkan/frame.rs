//! A command buffer of allfold's own that is recorded again and again, and what must outlive each
//! run of it.

use ash::vk;

use super::barriers::Barriers;
use super::{copies, failed};
use crate::Result;
use crate::device::backend::wgpu30::hazards::Hazards;
use crate::device::backend::{Block, Command};

/// Its owner uses and drops it only while it is not pending, and drops it before the device.
pub(super) struct Frame {
    raw: ash::Device,
    pool: vk::CommandPool,
    pub(super) commands: vk::CommandBuffer,
    blocks: Vec<Block>,
    queries: vk::QueryPool,
    query_count: u32,
    /// The slot that each query stands for.
    stamps: Vec<u32>,
}

impl Frame {
    pub(super) fn new(raw: &ash::Device, family: u32) -> Result<Self> {
        let info = vk::CommandPoolCreateInfo::default()
            .queue_family_index(family)
            .flags(vk::CommandPoolCreateFlags::TRANSIENT);
        // SAFETY: the device was opened with queues of this family.
        let pool = unsafe { raw.create_command_pool(&info, None) };
        let mut frame = Self {
            raw: raw.clone(),
            pool: pool.map_err(failed("vkCreateCommandPool"))?,
            commands: vk::CommandBuffer::null(),
            blocks: Vec::new(),
            queries: vk::QueryPool::null(),
            query_count: 0,
            stamps: Vec::new(),
        };
        let info = vk::CommandBufferAllocateInfo::default()
            .command_pool(frame.pool)
            .command_buffer_count(1);
        // SAFETY: the pool is new.
        let buffers = unsafe { raw.allocate_command_buffers(&info) };
        frame.commands = buffers.map_err(failed("vkAllocateCommandBuffers"))?[0];
        Ok(frame)
    }

    /// Records copies, and stamps if `is_timed`, between `barriers` of this frame's family.
    pub(super) fn record(
        &mut self,
        barriers: &Barriers,
        commands: &[Command<'_>],
        is_timed: bool,
    ) -> Result<()> {
        let is_stamp = |command: &&Command<'_>| is_timed && matches!(command, Command::Stamp(_));
        self.reset_queries(commands.iter().filter(is_stamp).count() as u32)?;
        let (hazards, to) = (Hazards::of(commands), self.commands);
        // SAFETY: the frame is not pending, and it holds every block that it names until it has run.
        unsafe {
            self.begin()?;
            barriers.acquire(to, &hazards.from_host, &hazards.acquired);
            for command in commands {
                match *command {
                    Command::Copy { from, to, bytes } => {
                        copies::record(
                            &self.raw,
                            self.commands,
                            (from, to, bytes),
                            &mut self.blocks,
                        );
                    }
                    Command::Stamp(slot) if is_timed => {
                        let (stage, query) =
                            (vk::PipelineStageFlags::BOTTOM_OF_PIPE, self.stamps.len());
                        self.raw
                            .cmd_write_timestamp(to, stage, self.queries, query as u32);
                        self.stamps.push(slot);
                    }
                    Command::Stamp(_) => {}
                    _ => unreachable!("a plan gives a copy queue only copies"),
                }
            }
            barriers.release(to, &hazards.released);
            self.end()
        }
    }

    /// Records whatever `record` does. The caller keeps the blocks that it names.
    pub(super) fn record_with(&mut self, record: impl FnOnce(vk::CommandBuffer)) -> Result<()> {
        self.begin()?;
        record(self.commands);
        // SAFETY: it has begun.
        unsafe { self.end() }
    }

    fn begin(&mut self) -> Result<()> {
        let once = vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT;
        let info = vk::CommandBufferBeginInfo::default().flags(once);
        // SAFETY: the frame is not pending.
        unsafe {
            (self.raw.reset_command_pool(self.pool, Default::default()))
                .map_err(failed("vkResetCommandPool"))?;
            (self.raw.begin_command_buffer(self.commands, &info))
                .map_err(failed("vkBeginCommandBuffer"))
        }
    }

    /// # Safety
    /// It is recording.
    unsafe fn end(&mut self) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.raw.end_command_buffer(self.commands) }.map_err(failed("vkEndCommandBuffer"))
    }

    /// Lets go of the blocks of a frame that has run, and gives `keep` each slot and its ticks.
    pub(super) fn finish(&mut self, mut keep: impl FnMut(u32, u64)) {
        self.blocks.clear();
        if self.stamps.is_empty() {
            return;
        }
        let mut ticks = vec![0u64; self.stamps.len()];
        let flags = vk::QueryResultFlags::TYPE_64;
        // SAFETY: the pool has this many queries, each with a result of 64 bits.
        if unsafe {
            self.raw
                .get_query_pool_results(self.queries, 0, &mut ticks, flags)
        }
        .is_err()
        {
            // That marks their spans as unmeasured.
            ticks.fill(0);
        }
        (self.stamps.drain(..).zip(ticks)).for_each(|(slot, ticks)| keep(slot, ticks));
    }

    fn reset_queries(&mut self, count: u32) -> Result<()> {
        if count > self.query_count {
            let info = vk::QueryPoolCreateInfo::default()
                .query_type(vk::QueryType::TIMESTAMP)
                .query_count(count.next_power_of_two());
            // SAFETY: the frame is not pending, so nothing uses the old pool, which may be null.
            unsafe {
                let larger = self.raw.create_query_pool(&info, None);
                let larger = larger.map_err(failed("vkCreateQueryPool"))?;
                self.raw
                    .destroy_query_pool(std::mem::replace(&mut self.queries, larger), None);
            }
            self.query_count = info.query_count;
        }
        if count > 0 {
            // SAFETY: a device with copy lanes has `hostQueryReset`, and the frame is not pending.
            unsafe { self.raw.reset_query_pool(self.queries, 0, count) };
        }
        Ok(())
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        // SAFETY: it is not pending, and null handles are ignored.
        unsafe {
            self.raw.destroy_command_pool(self.pool, None);
            self.raw.destroy_query_pool(self.queries, None);
        }
    }
}
