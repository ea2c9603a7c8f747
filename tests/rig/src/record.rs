//! Command buffers, recorded as data. lavapipe only provides their handles.

use std::ffi::c_void;
use std::sync::Arc;

use ash::vk::{
    self, AccessFlags2 as Access, AllocationCallbacks, CommandBuffer, PipelineStageFlags2 as Stage,
};

use crate::abi::{array, hooks, status};
use crate::device::{Device, Objects};
use crate::kernels::{Bindings, Dispatch};
use crate::memory::Region;
use crate::queries::QueryCommand;

#[derive(Clone)]
pub(crate) enum Command {
    Copy {
        from: Region,
        to: Region,
    },
    /// Repeats the bytes to the region's end.
    Fill(Region, Vec<u8>),
    Barrier(Barrier),
    Dispatch(Dispatch),
    Query(QueryCommand),
}

/// Each pair is the source and then the destination.
#[derive(Clone)]
pub(crate) struct Barrier {
    pub(crate) stages: [Stage; 2],
    pub(crate) accesses: [Access; 2],
    /// `None` for all memory.
    pub(crate) region: Option<Region>,
    pub(crate) families: [u32; 2],
}

#[derive(Default)]
pub(crate) struct Recording {
    pool: vk::CommandPool,
    pub(crate) commands: Arc<Vec<Command>>,
    pub(crate) bindings: Bindings,
}

impl Objects {
    pub(crate) fn region(&self, buffer: vk::Buffer, offset_bytes: u64, bytes: u64) -> Region {
        self.buffers[&buffer].region(offset_bytes, bytes)
    }

    pub(crate) fn recording(&mut self, handle: CommandBuffer) -> &mut Recording {
        self.recordings
            .get_mut(&handle)
            .expect("a live command buffer")
    }
}

pub(crate) unsafe fn record(handle: CommandBuffer, command: impl FnOnce(&Objects) -> Command) {
    let device = Device::of(handle);
    let mut objects = device.objects.lock();
    let command = command(&objects);
    Arc::make_mut(&mut objects.recording(handle).commands).push(command);
}

hooks! {
    PFN_vkCreateCommandPool => create_pool,
    PFN_vkDestroyCommandPool => destroy_pool,
    PFN_vkAllocateCommandBuffers => allocate,
    PFN_vkFreeCommandBuffers => free,
    PFN_vkBeginCommandBuffer => begin,
    PFN_vkEndCommandBuffer => end,
    PFN_vkCmdCopyBuffer => copy,
    PFN_vkCmdFillBuffer => fill,
    PFN_vkCmdUpdateBuffer => update,
    PFN_vkCmdPipelineBarrier => barrier,
    PFN_vkCmdPipelineBarrier2 => barrier2,
}

unsafe extern "system" fn create_pool(
    device: vk::Device,
    info: *const vk::CommandPoolCreateInfo<'_>,
    allocator: *const AllocationCallbacks<'_>,
    out: *mut vk::CommandPool,
) -> vk::Result {
    let device = Device::of(device);
    status(|| {
        *out = device
            .below
            .create_command_pool(&(*info).queue_family_index(0), allocator.as_ref())?;
        device.card.add("live objects", 1);
        Ok(())
    })
}

unsafe extern "system" fn destroy_pool(
    device: vk::Device,
    pool: vk::CommandPool,
    allocator: *const AllocationCallbacks<'_>,
) {
    let device = Device::of(device);
    device
        .objects
        .lock()
        .recordings
        .retain(|_, recording| recording.pool != pool);
    device.destroyed((pool != vk::CommandPool::null()).then_some(pool));
    device.below.destroy_command_pool(pool, allocator.as_ref());
}

unsafe extern "system" fn allocate(
    device: vk::Device,
    info: *const vk::CommandBufferAllocateInfo<'_>,
    out: *mut CommandBuffer,
) -> vk::Result {
    let (device, pool) = (Device::of(device), (*info).command_pool);
    status(|| {
        for (index, handle) in device
            .below
            .allocate_command_buffers(&*info)?
            .into_iter()
            .enumerate()
        {
            let recording = Recording {
                pool,
                ..Default::default()
            };
            device.objects.lock().recordings.insert(handle, recording);
            *out.add(index) = handle;
        }
        Ok(())
    })
}

unsafe extern "system" fn free(
    device: vk::Device,
    pool: vk::CommandPool,
    count: u32,
    handles: *const CommandBuffer,
) {
    let (device, handles) = (Device::of(device), array(handles, count));
    device
        .objects
        .lock()
        .recordings
        .retain(|handle, _| !handles.contains(handle));
    device.below.free_command_buffers(pool, handles);
}

unsafe extern "system" fn begin(
    handle: CommandBuffer,
    _: *const vk::CommandBufferBeginInfo<'_>,
) -> vk::Result {
    let device = Device::of(handle);
    let mut objects = device.objects.lock();
    let recording = objects.recording(handle);
    (recording.commands, recording.bindings) = Default::default();
    vk::Result::SUCCESS
}

unsafe extern "system" fn end(_: CommandBuffer) -> vk::Result {
    vk::Result::SUCCESS
}

unsafe extern "system" fn copy(
    handle: CommandBuffer,
    from: vk::Buffer,
    to: vk::Buffer,
    count: u32,
    copies: *const vk::BufferCopy,
) {
    for copy in array(copies, count) {
        record(handle, |objects| Command::Copy {
            from: objects.region(from, copy.src_offset, copy.size),
            to: objects.region(to, copy.dst_offset, copy.size),
        });
    }
}

unsafe extern "system" fn fill(
    handle: CommandBuffer,
    buffer: vk::Buffer,
    offset_bytes: u64,
    bytes: u64,
    word: u32,
) {
    record(handle, |objects| {
        let mut region = objects.region(buffer, offset_bytes, bytes);
        region.addresses.end -= region.bytes() % 4;
        Command::Fill(region, word.to_ne_bytes().repeat(256))
    });
}

unsafe extern "system" fn update(
    handle: CommandBuffer,
    buffer: vk::Buffer,
    offset_bytes: u64,
    bytes: u64,
    data: *const c_void,
) {
    let data = array(data.cast::<u8>(), bytes as u32).to_vec();
    record(handle, |objects| {
        Command::Fill(objects.region(buffer, offset_bytes, bytes), data)
    });
}

/// The flags of the first barrier command have the same values in the second.
unsafe extern "system" fn barrier(
    handle: CommandBuffer,
    from: vk::PipelineStageFlags,
    to: vk::PipelineStageFlags,
    _: vk::DependencyFlags,
    global_count: u32,
    globals: *const vk::MemoryBarrier<'_>,
    buffer_count: u32,
    buffers: *const vk::BufferMemoryBarrier<'_>,
    _: u32,
    _: *const vk::ImageMemoryBarrier<'_>,
) {
    let stages = [from, to].map(|stage| Stage::from_raw(stage.as_raw().into()));
    let widen = |access: vk::AccessFlags| Access::from_raw(access.as_raw().into());
    for each in array(globals, global_count) {
        record_global(
            handle,
            stages,
            [each.src_access_mask, each.dst_access_mask].map(widen),
        );
    }
    for each in array(buffers, buffer_count) {
        record(handle, |objects| {
            Command::Barrier(Barrier {
                stages,
                accesses: [each.src_access_mask, each.dst_access_mask].map(widen),
                region: Some(objects.region(each.buffer, each.offset, each.size)),
                families: [each.src_queue_family_index, each.dst_queue_family_index],
            })
        });
    }
    if global_count + buffer_count == 0 {
        record_global(handle, stages, [Access::NONE; 2]);
    }
}

unsafe extern "system" fn barrier2(handle: CommandBuffer, info: *const vk::DependencyInfo<'_>) {
    let info = &*info;
    for each in array(info.p_memory_barriers, info.memory_barrier_count) {
        let stages = [each.src_stage_mask, each.dst_stage_mask];
        record_global(handle, stages, [each.src_access_mask, each.dst_access_mask]);
    }
    for each in array(
        info.p_buffer_memory_barriers,
        info.buffer_memory_barrier_count,
    ) {
        record(handle, |objects| {
            Command::Barrier(Barrier {
                stages: [each.src_stage_mask, each.dst_stage_mask],
                accesses: [each.src_access_mask, each.dst_access_mask],
                region: Some(objects.region(each.buffer, each.offset, each.size)),
                families: [each.src_queue_family_index, each.dst_queue_family_index],
            })
        });
    }
}

unsafe fn record_global(handle: CommandBuffer, stages: [Stage; 2], accesses: [Access; 2]) {
    let families = [vk::QUEUE_FAMILY_IGNORED; 2];
    record(handle, |_| {
        Command::Barrier(Barrier {
            stages,
            accesses,
            region: None,
            families,
        })
    });
}
