//! Shows that the validation layer is there, and strict enough to be worth passing.
#![expect(unsafe_code, reason = "wgpu itself would never leave a barrier out")]

use allfold::wgpu30::{RankExt, wgpu};
use ash::vk;
use wgpu::hal::api::Vulkan;

use crate::harness::Driver::Lavapipe;
use crate::harness::{gpu, layer, on, skip};

const WRITE_ONE: &str = "
    @group(0) @binding(0) var<storage, read_write> data: array<u32>;
    @compute @workgroup_size(1) fn main() { data[0] = 1u; }";

#[test]
fn the_layer_catches_a_fill_that_races_a_kernel() {
    if std::env::var_os("VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC").is_none() {
        return skip("the validation layer, set to follow shaders' accesses");
    }
    on(&[Lavapipe], |builder| {
        let group = builder.build()?;
        let (device, queue) = (group.ranks()[0].device()?, group.ranks()[0].queue()?);
        let kernel = gpu::compile(device, WRITE_ONE);
        let messages = |has_barrier| {
            let buffer = gpu::buffer(device, 256, gpu::COPYABLE | wgpu::BufferUsages::STORAGE);
            layer::messages_of(|| {
                let write = gpu::dispatch(device, &kernel, &[buffer.as_entire_binding()], 1);
                queue.submit([write, raw_fill(device, &buffer, has_barrier)]);
                device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
            })
        };
        assert_eq!(messages(true), [""; 0]);
        let messages = messages(false);
        let is_the_race = |text: &String| {
            text.contains("SYNC-HAZARD-WRITE-AFTER-WRITE") && text.contains("vkCmdDispatch")
        };
        assert!(messages.iter().any(is_the_race), "{messages:#?}");
        Ok(())
    });
}

fn raw_fill(device: &wgpu::Device, buffer: &wgpu::Buffer, barrier: bool) -> wgpu::CommandBuffer {
    let mut encoder = device.create_command_encoder(&Default::default());
    let after_kernel = [vk::MemoryBarrier::default()
        .src_access_mask(vk::AccessFlags::SHADER_WRITE)
        .dst_access_mask(vk::AccessFlags::TRANSFER_WRITE)];
    // SAFETY: the handles are live and of one device, the command buffer is recording, and the
    // caller keeps the buffer until the queue is idle. No one reads the bytes that are raced on.
    unsafe {
        let raw = device.as_hal::<Vulkan>().unwrap().raw_device().clone();
        let target = buffer.as_hal::<Vulkan>().unwrap().raw_handle();
        encoder.as_hal_mut::<Vulkan, _, _>(|encoder| {
            let commands = encoder.unwrap().raw_handle();
            if barrier {
                raw.cmd_pipeline_barrier(
                    commands,
                    vk::PipelineStageFlags::COMPUTE_SHADER,
                    vk::PipelineStageFlags::TRANSFER,
                    vk::DependencyFlags::empty(),
                    &after_kernel,
                    &[],
                    &[],
                );
            }
            raw.cmd_fill_buffer(commands, target, 0, 256, 2);
        });
    }
    encoder.finish()
}
