//! The floor under a reduction: kernels in plain wgpu that only read its memory.
//!
//! Which shape is fastest depends on the device, so several are tried, with the words that allfold
//! loads there. Each combines what it reads by XOR, and has a store that depends on the result but
//! hardly ever happens.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use allfold::Rank;
use allfold::wgpu30::{RankExt, wgpu};
use allfold_shaders::Words;

use crate::base::error::Result;
use crate::measure::gpu::{self, Gpu};

/// What a kernel loads at a time.
pub(super) const VECTOR_BYTES: usize = 16;

/// The most workgroups in a dispatch: the power of two below what every device allows.
const MAX_WORKGROUPS: u64 = 1 << 15;

/// A rank, and the ranges to read there. They start at 0, and are whole vectors.
pub(super) type Memory<'a> = (&'a Rank, Vec<(&'a wgpu::Buffer, Range<u64>)>);

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    /// The loads of one invocation.
    vectors: u64,
    /// How many vectors lie from each of those to the next.
    stride: u64,
    workgroup: u64,
}

impl Shape {
    /// One load, or many: side by side, interleaved among neighbours, or among the workgroup.
    /// Among them are allfold's own: `128x8/128` on a card, and `32x1024/1` on a software driver.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let many = [4, 16, 64].map(|n| [(n, 1, 128), (n, 8, 128), (n, 128, 128)]);
        let others = [
            (1, 1, 256),
            (8, 128, 128),
            (16, 1, 64),
            (32, 1, 256),
            (256, 1, 128),
            (1024, 1, 128),
            (1024, 1, 32),
        ];
        (many.into_iter().flatten().chain(others)).map(|(vectors, stride, workgroup)| Self {
            vectors,
            stride,
            workgroup,
        })
    }

    /// With `checks` it publishes the XOR of all words, which proves that the shape reads them.
    fn source(self, words: Words, checks: bool) -> String {
        let Self {
            vectors,
            stride,
            workgroup,
        } = self;
        let load = |step| match (format!("first + {}u", step * stride), checks) {
            (at, true) => format!("select(vec4u(), loaded(data[{at}]), {at} < arrayLength(&data))"),
            (at, false) => format!("loaded(data[{at}])"),
        };
        let unrolled = if vectors <= 64 { vectors } else { 8 };
        let loads: Vec<_> = (0..unrolled).map(load).collect();
        let loads = loads.join(" ^ ");
        let read = match vectors / unrolled {
            1 => format!("all = {loads};"),
            rounds => format!(
                "for (var i = 0u; i < {rounds}u; i++) {{ all ^= {loads}; first += {}u; }}",
                unrolled * stride
            ),
        };
        format!(
            "{}
             @group(0) @binding(0) var<storage, read> data: array<Vector>;
             @group(0) @binding(1) var<storage, read_write> sink: atomic<u32>;
             @compute @workgroup_size({workgroup})
             fn main(@builtin(global_invocation_id) id: vec3u) {{
                 let column = id.x % {stride}u;
                 var first = (id.x - column) * {vectors}u + column;
                 var all = vec4u();
                 {read}
                 let word = all.x ^ all.y ^ all.z ^ all.w;
                 if {checks} || word == 0x9e3779b9u {{ atomicXor(&sink, word); }}
             }}",
            words.source(),
        )
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}/{}", self.workgroup, self.vectors, self.stride)
    }
}

/// One shape, ready on every rank.
pub(super) struct ReadOnly {
    pub(super) shape: Shape,
    ranks: Vec<Dispatches>,
    timeout: Duration,
}

struct Dispatches {
    gpu: Gpu,
    pipeline: wgpu::ComputePipeline,
    /// Each with its number of workgroups.
    groups: Vec<(wgpu::BindGroup, u32)>,
    sink: wgpu::Buffer,
}

impl ReadOnly {
    pub(super) fn new(
        memory: &[Memory<'_>],
        shape: Shape,
        checks: bool,
        timeout: Duration,
    ) -> Result<Self> {
        let ranks = memory.iter().map(|m| Dispatches::new(m, shape, checks));
        Ok(Self {
            shape,
            ranks: ranks.collect::<Result<_>>()?,
            timeout,
        })
    }

    /// Reads on all ranks at once, and waits.
    pub(super) fn run(&self) -> Result<()> {
        for rank in &self.ranks {
            rank.gpu.submit(|encoder| {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                pass.set_pipeline(&rank.pipeline);
                for (group, workgroups) in &rank.groups {
                    pass.set_bind_group(0, group, &[]);
                    pass.dispatch_workgroups(*workgroups, 1, 1);
                }
            });
        }
        (self.ranks.iter()).try_for_each(|rank| rank.gpu.wait(self.timeout))
    }

    /// The XOR of all the words that `shape` reads.
    pub(super) fn checksum(memory: &[Memory<'_>], shape: Shape, timeout: Duration) -> Result<u32> {
        let kernels = Self::new(memory, shape, true, timeout)?;
        kernels.run()?;
        let mut checksum = 0;
        for ((rank, _), dispatches) in memory.iter().zip(&kernels.ranks) {
            checksum ^= rank.wrap::<u32>(&dispatches.sink, ..)?.to_vec()?[0];
        }
        Ok(checksum)
    }
}

impl Dispatches {
    fn new((rank, ranges): &Memory<'_>, shape: Shape, checks: bool) -> Result<Self> {
        let gpu = Gpu::of(rank)?;
        let (device, label) = (&gpu.device, Some("read only"));
        let pipeline = gpu.pipeline(label, shape.source(gpu.words(), checks));
        let sink = gpu::buffer(rank, "sink", 4, gpu::PLAIN)?;
        let workgroup_bytes = shape.workgroup * shape.vectors * VECTOR_BYTES as u64;
        let binding_bytes = 1 << device.limits().max_storage_buffer_binding_size.ilog2();
        let step = (MAX_WORKGROUPS * workgroup_bytes).min(binding_bytes);
        let mut groups = Vec::new();
        for (buffer, range) in ranges {
            for offset in range.clone().step_by(step as usize) {
                let bytes = step.min(range.end - offset);
                let data = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer,
                    offset,
                    size: wgpu::BufferSize::new(bytes),
                });
                let entry = |(binding, resource)| wgpu::BindGroupEntry { binding, resource };
                let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
                    label,
                    layout: &pipeline.get_bind_group_layout(0),
                    entries: &[(0, data), (1, sink.as_entire_binding())].map(entry),
                });
                groups.push((group, bytes.div_ceil(workgroup_bytes) as u32));
            }
        }
        Ok(Self {
            gpu,
            pipeline,
            groups,
            sink,
        })
    }
}
