//! A rank as plain wgpu, for the baselines and for plain buffers.

use std::time::Duration;

use allfold::wgpu30::{BufferExt, RankExt, wgpu};
use allfold::{Buffer, Element, Rank};

use crate::base::error::{Result, failed, usage};

/// The usage of a plain buffer that allfold can wrap and kernels can bind.
pub(crate) const PLAIN: wgpu::BufferUsages = wgpu::BufferUsages::STORAGE
    .union(wgpu::BufferUsages::COPY_SRC)
    .union(wgpu::BufferUsages::COPY_DST);

#[derive(Clone)]
pub(crate) struct Gpu {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
}

impl Gpu {
    pub(crate) fn of(rank: &Rank) -> Result<Self> {
        Ok(Self {
            device: rank.device()?.clone(),
            queue: rank.queue()?.clone(),
        })
    }

    /// The words that allfold's kernels load on this device.
    pub(crate) fn words(&self) -> allfold_shaders::Words {
        allfold_shaders::Words::best(
            self.device.adapter_info().device_type == wgpu::DeviceType::Cpu,
            (self.device.features()).contains(wgpu::Features::SHADER_INT64),
        )
    }

    pub(crate) fn pipeline(&self, label: Option<&str>, wgsl: String) -> wgpu::ComputePipeline {
        let (device, source) = (&self.device, wgpu::ShaderSource::Wgsl(wgsl.into()));
        device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: None,
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        })
    }

    pub(crate) fn record(
        &self,
        record: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> wgpu::CommandBuffer {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        record(&mut encoder);
        encoder.finish()
    }

    pub(crate) fn submit(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) {
        self.queue.submit([self.record(record)]);
    }

    /// Waits for all that was submitted, and for the mappings that follow it.
    pub(crate) fn wait(&self, timeout: Duration) -> Result<()> {
        let outcome = self.device.poll(wgpu::PollType::Wait {
            submission_index: None,
            timeout: Some(timeout),
        });
        (outcome.map(drop)).map_err(|error| failed!("waiting for the baseline failed: {error}"))
    }
}

/// Where a plain operand starts.
#[derive(Clone)]
pub(crate) struct Location {
    pub(crate) buffer: wgpu::Buffer,
    pub(crate) offset_bytes: u64,
}

/// The location of each operand that is not empty.
pub(crate) fn locations<T: Element>(operands: &[Buffer<T>]) -> Result<Vec<Option<Location>>> {
    let location = |operand: &Buffer<T>| {
        let parts = operand.parts()?;
        let part = parts.first().filter(|_| !operand.is_empty());
        Ok(part.map(|(buffer, range)| Location {
            buffer: wgpu::Buffer::clone(buffer),
            offset_bytes: range.start,
        }))
    };
    operands.iter().map(location).collect()
}

/// A buffer of at least `bytes`, or an error where wgpu would panic.
pub(crate) fn buffer(
    rank: &Rank,
    label: &str,
    bytes: u64,
    usage: wgpu::BufferUsages,
) -> Result<wgpu::Buffer> {
    let (device, index) = (rank.device()?, rank.index());
    let size = bytes.next_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT);
    let limit = device.limits().max_buffer_size;
    if size > limit {
        return Err(usage!(
            "a plain buffer on rank {index} holds at most {limit} bytes, not {size}"
        ));
    }
    let scope = device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
    let buffer = device.create_buffer(&wgpu::BufferDescriptor {
        label: Some(label),
        size,
        usage,
        mapped_at_creation: false,
    });
    match pollster::block_on(scope.pop()) {
        None => Ok(buffer),
        Some(_) => Err(failed!("rank {index} has no memory for {size} bytes more")),
    }
}
