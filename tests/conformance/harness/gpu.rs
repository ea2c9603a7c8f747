//! What a user does with wgpu itself, beside allfold.

use allfold::wgpu30::{RankExt, wgpu};
use allfold::{Rank, Result};
use wgpu::BufferUsages as Usage;

pub(crate) const COPYABLE: Usage = Usage::COPY_SRC.union(Usage::COPY_DST);

pub(crate) fn buffer(device: &wgpu::Device, bytes: u64, usage: Usage) -> wgpu::Buffer {
    device.create_buffer(&wgpu::BufferDescriptor {
        label: Some("the user's buffer"),
        size: bytes,
        usage,
        mapped_at_creation: false,
    })
}

/// What `plain` holds, read with no help from allfold.
pub(crate) fn read<T: bytemuck::Pod>(rank: &Rank, plain: &wgpu::Buffer) -> Result<Vec<T>> {
    let device = rank.device()?;
    let staging = buffer(device, plain.size(), Usage::MAP_READ | Usage::COPY_DST);
    let mut encoder = device.create_command_encoder(&Default::default());
    encoder.copy_buffer_to_buffer(plain, 0, &staging, 0, None);
    // Mapping alone gets no barrier to the host from wgpu.
    let (buffer, state) = (&staging, wgpu::BufferUses::MAP_READ);
    let to_host = wgpu::BufferTransition { buffer, state };
    encoder.transition_resources([to_host].into_iter(), std::iter::empty());
    rank.queue()?.submit([encoder.finish()]);
    let (sender, mapped) = std::sync::mpsc::channel();
    staging.map_async(wgpu::MapMode::Read, .., move |result| {
        sender.send(result).unwrap();
    });
    device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    mapped.recv().unwrap().unwrap();
    let view = staging.get_mapped_range(..).unwrap();
    Ok(bytemuck::pod_collect_to_vec(&view))
}

pub(crate) fn compile(device: &wgpu::Device, wgsl: &str) -> wgpu::ComputePipeline {
    let module = device.create_shader_module(wgpu::ShaderModuleDescriptor {
        label: Some("the user's kernel"),
        source: wgpu::ShaderSource::Wgsl(wgsl.into()),
    });
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some("the user's kernel"),
        layout: None,
        module: &module,
        entry_point: Some("main"),
        compilation_options: Default::default(),
        cache: None,
    })
}

/// Records one dispatch, with `bindings` in order.
pub(crate) fn dispatch(
    device: &wgpu::Device,
    kernel: &wgpu::ComputePipeline,
    bindings: &[wgpu::BindingResource<'_>],
    workgroups: u32,
) -> wgpu::CommandBuffer {
    let entries: Vec<_> = (0..)
        .zip(bindings.iter().cloned())
        .map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource })
        .collect();
    let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: Some("the user's bindings"),
        layout: &kernel.get_bind_group_layout(0),
        entries: &entries,
    });
    let mut encoder = device.create_command_encoder(&Default::default());
    let mut pass = encoder.begin_compute_pass(&Default::default());
    pass.set_pipeline(kernel);
    pass.set_bind_group(0, &group, &[]);
    pass.dispatch_workgroups(workgroups, 1, 1);
    drop(pass);
    encoder.finish()
}
