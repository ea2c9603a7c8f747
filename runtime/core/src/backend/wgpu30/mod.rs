//! GPU ranks on wgpu 30. Everything here is portable; `vulkan` adds the fast links and the
//! timeline semaphores where the device is a Vulkan one.

pub(crate) mod adapters;
mod copy;
mod errors;
mod kernels;
mod lane;
pub(crate) mod memory;
mod programs;
mod script;
mod signature;
mod stamps;
// wgpu has its Vulkan backend on these systems only.
#[cfg_attr(
    not(any(
        windows,
        target_os = "linux",
        target_os = "android",
        target_os = "freebsd"
    )),
    path = "vulkan/absent.rs"
)]
pub(crate) mod vulkan;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_plan::{Kernel, SlotKind, Speeds};
use smallvec::SmallVec;

use self::copy::Copier;
pub(crate) use self::errors::guarded;
use self::kernels::Kernels;
use self::lane::Lane;
use self::memory::Buffers;
use self::vulkan::Vulkan;
use super::program::{Program, Script, TreeUse};
use super::{
    Block, Command, Device, Export, Mapping, Pages, Role, Span, Stopwatch, Ticket, Traits,
};
use crate::{Error, Result};

/// Makes a framework submit the work that it has recorded.
pub(crate) type FlushHook = Arc<dyn Fn() + Send + Sync>;

/// The least buffer and binding size that a device must allow.
const MIN_SLOT_BYTES: u64 = 64 << 10;

/// A wgpu device and its queue.
pub(crate) struct Gpu {
    pub(crate) lane: Lane,
    traits: Traits,
    /// The length of each part of a block that is too large for one buffer.
    part_bytes: u64,
    max_buffer_bytes: u64,
    vulkan: Option<Vulkan>,
    copier: Copier,
    kernels: Kernels,
    queries: stamps::QuerySets,
    trees: programs::Trees,
    flush: Option<FlushHook>,
}

impl Gpu {
    pub(crate) fn new(
        device: wgpu::Device,
        queue: wgpu::Queue,
        flush: Option<FlushHook>,
        timeout: Duration,
    ) -> Result<Self> {
        let (info, limits) = (device.adapter_info(), device.limits());
        let bindings = limits.max_storage_buffers_per_shader_stage;
        let slot_bytes = limits
            .max_buffer_size
            .min(limits.max_storage_buffer_binding_size);
        if bindings < 2 || slot_bytes < MIN_SLOT_BYTES || limits.max_compute_workgroup_size_x == 0 {
            return Err(Error::config(format_args!(
                "allfold needs compute shaders with 2 storage buffers of {MIN_SLOT_BYTES} bytes, \
                 but the limits of {} allow {bindings} of {slot_bytes} bytes",
                info.name
            )));
        }
        let speeds = match info.device_type {
            wgpu::DeviceType::Cpu => Speeds::SOFTWARE,
            wgpu::DeviceType::IntegratedGpu => Speeds::INTEGRATED,
            _ => Speeds::DISCRETE,
        };
        let vulkan = Vulkan::new(&device);
        let not_vulkan = || format!("it is a {} device, not a Vulkan 1.1 one", info.backend);
        let traits = Traits {
            limits: allfold_plan::Device {
                fan_in: (bindings - 1).min(Kernel::MAX_INPUTS.into()) as u8,
                max_slot_bytes: 1 << slot_bytes.ilog2(),
                speeds,
            },
            max_invocations: programs::max_invocations(&limits),
            unified: matches!(
                info.device_type,
                wgpu::DeviceType::Cpu | wgpu::DeviceType::IntegratedGpu
            ),
            host_import: (vulkan.as_ref().ok_or_else(not_vulkan)).and_then(Vulkan::host_import),
            export_domain: (vulkan.as_ref().ok_or_else(not_vulkan)).and_then(Vulkan::export_domain),
        };
        let timeline = vulkan.as_ref().map(Vulkan::timeline).transpose()?.flatten();
        Ok(Self {
            copier: Copier::new(traits.limits.max_slot_bytes),
            kernels: Kernels::default(),
            queries: stamps::QuerySets::default(),
            trees: programs::Trees::default(),
            part_bytes: 1 << limits.max_buffer_size.ilog2(),
            max_buffer_bytes: limits.max_buffer_size,
            lane: Lane::new(device, queue, timeline, timeout)?,
            traits,
            vulkan,
            flush,
        })
    }

    fn vulkan(&self) -> Result<&Vulkan> {
        (self.vulkan.as_ref()).ok_or_else(|| Error::device("the device is not a Vulkan one"))
    }

    /// A block of `bytes`, in as many parts as it takes. `part` gets each one's offset and size.
    fn block(
        &self,
        bytes: u64,
        role: Role,
        mut part: impl FnMut(u64, u64) -> Result<wgpu::Buffer>,
    ) -> Result<Block> {
        let granule = match role {
            Role::User => wgpu::COPY_BUFFER_ALIGNMENT,
            Role::Slot(_) => Kernel::UNIT_BYTES,
        };
        let bytes = bytes.max(1).next_multiple_of(granule);
        let part_bytes = if bytes <= self.max_buffer_bytes {
            bytes
        } else {
            self.part_bytes
        };
        let parts = (0..bytes.div_ceil(part_bytes))
            .map(|index| {
                part(
                    index * part_bytes,
                    part_bytes.min(bytes - index * part_bytes),
                )
            })
            .collect::<Result<_>>()?;
        Ok(Arc::new(Buffers::new(parts, role)))
    }

    fn encode(&self, commands: &[Command<'_>]) -> Result<SmallVec<[wgpu::CommandBuffer; 3]>> {
        let device = &self.lane.device;
        let mut hazards = Hazards::default();
        commands.iter().for_each(|command| hazards.add(command));
        let mut encoder = encoder(device, "allfold steps");
        transition(
            &mut encoder,
            &hazards.from_host,
            wgpu::BufferUses::MAP_WRITE,
        );
        for command in commands {
            match *command {
                Command::Publish(_) => {}
                Command::Stamp(slot) => self.stamp(&mut encoder, slot),
                Command::Launch(ref launch) => programs::record(device, &mut encoder, launch),
                Command::Copy { from, to, bytes } => {
                    self.copier.copy(device, &mut encoder, from, to, bytes)?;
                }
                Command::Reduce {
                    kernel,
                    ref inputs,
                    output,
                    units,
                } => {
                    (self.kernels).dispatch(device, &mut encoder, kernel, inputs, output, units)?
                }
            }
        }
        transition(&mut encoder, &hazards.to_host, wgpu::BufferUses::MAP_READ);
        let mut buffers = smallvec::smallvec![encoder.finish()];
        if !hazards.shared.is_empty() {
            let [acquire, release] = self.vulkan()?.ownership_transfers(&hazards.shared)?;
            SmallVec::insert(&mut buffers, 0, acquire);
            buffers.push(release);
        }
        Ok(buffers)
    }
}

/// The blocks of a submission that someone other than this device also touches.
#[derive(Default)]
struct Hazards<'a> {
    from_host: SmallVec<[&'a Buffers; 4]>,
    to_host: SmallVec<[&'a Buffers; 4]>,
    shared: SmallVec<[&'a Buffers; 4]>,
}

impl<'a> Hazards<'a> {
    fn add(&mut self, command: &Command<'a>) {
        match command {
            Command::Stamp(_) => {}
            Command::Publish(block) => Self::insert(&mut self.to_host, Buffers::of(block)),
            Command::Launch(_) => {}
            Command::Copy { from, to, .. } => {
                self.touch(from.block, false);
                self.touch(to.block, true);
            }
            Command::Reduce { inputs, output, .. } => {
                inputs
                    .iter()
                    .for_each(|input| self.touch(input.block, false));
                self.touch(output.block, true);
            }
        }
    }

    fn touch(&mut self, block: &'a Block, writes: bool) {
        use SlotKind::{Download, Exported, Pages, SharedPages};
        let buffers = Buffers::of(block);
        let list = match buffers.role {
            Role::Slot(Pages | Download) if writes => &mut self.to_host,
            Role::Slot(Pages) => &mut self.from_host,
            Role::Slot(SharedPages | Exported) => &mut self.shared,
            _ => return,
        };
        Self::insert(list, buffers);
    }

    fn insert(list: &mut SmallVec<[&'a Buffers; 4]>, buffers: &'a Buffers) {
        if !list.iter().any(|&known| std::ptr::eq(known, buffers)) {
            list.push(buffers);
        }
    }
}

fn encoder(device: &wgpu::Device, label: &str) -> wgpu::CommandEncoder {
    device.create_command_encoder(&wgpu::CommandEncoderDescriptor { label: Some(label) })
}

/// The map states are how wgpu is told to emit a barrier to or from the host.
fn transition(encoder: &mut wgpu::CommandEncoder, blocks: &[&Buffers], state: wgpu::BufferUses) {
    if !blocks.is_empty() {
        let parts = blocks.iter().flat_map(|block| &block.parts);
        let transitions = parts.map(|buffer| wgpu::BufferTransition { buffer, state });
        encoder.transition_resources(transitions, std::iter::empty());
    }
}

impl Device for Gpu {
    fn traits(&self) -> &Traits {
        &self.traits
    }

    fn allocate(&self, bytes: u64, role: Role) -> Result<Block> {
        let device = &self.lane.device;
        let block = match role {
            Role::Slot(SlotKind::Exported) => self.vulkan()?.allocate_exportable(bytes),
            _ => self.block(bytes, role, |_, bytes| {
                guarded(device, || {
                    device.create_buffer(&memory::descriptor(bytes, role))
                })
            }),
        };
        let block = block.map_err(|error| self.lane.cause(error));
        block.map_err(|error| error.context(format_args!("could not allocate {bytes} bytes")))
    }

    fn import_pages(&self, pages: &Arc<Pages>, bytes: u64, role: Role) -> Result<Block> {
        let vulkan = self.vulkan()?;
        self.block(bytes, role, |offset, bytes| {
            vulkan.import_pages(pages, offset, bytes, role)
        })
    }

    fn export(&self, block: &Block) -> Result<Export> {
        self.vulkan()?.export(Buffers::of(block))
    }

    fn import(&self, export: Export) -> Result<Block> {
        self.vulkan()?.import(export)
    }

    fn is_prepared(&self, kernel: Kernel) -> bool {
        self.kernels.is_prepared(kernel)
    }

    fn prepare(&self, kernel: Kernel, timeout: Duration) -> Result<bool> {
        self.kernels
            .prepare(self, kernel, timeout)
            .map_err(|error| self.lane.cause(error))
    }

    fn prepare_tree(&self, wanted: TreeUse, timeout: Duration) -> Result<Option<Program>> {
        self.trees.prepare(self, wanted, timeout)
    }

    fn load_wgsl(&self, wgsl: &str) -> Result<Box<dyn Script>> {
        Ok(Box::new(script::Wgsl::new(&self.lane.device, wgsl)?))
    }

    fn flush(&self) {
        if let Some(flush) = &self.flush {
            flush();
        }
    }

    fn submit(&self, commands: &[Command<'_>]) -> Result<Ticket> {
        if commands.is_empty() {
            return self.lane.submit([]);
        }
        let buffers = guarded(&self.lane.device, || self.encode(commands)).flatten();
        let submitted = buffers.and_then(|buffers| self.lane.submit(buffers));
        submitted.map_err(|error| self.lane.cause(error))
    }

    fn write_with_next(&self, to: Span<'_>, data: &[u8]) -> Result<bool> {
        let (part, offset_bytes) = Buffers::of(to.block).locate(to.offset_bytes);
        let bytes = data.len() as u64;
        let fits = (offset_bytes | bytes).is_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT)
            && offset_bytes + bytes <= part.size();
        if fits {
            self.lane.write_with_next(part, offset_bytes, data)?;
        }
        Ok(fits)
    }

    fn last_ticket(&self) -> Result<Ticket> {
        self.lane.last_ticket()
    }

    fn reached(&self, ticket: Ticket) -> Result<bool> {
        self.lane.reached(ticket)
    }

    fn wait_until(&self, ticket: Ticket, until: Instant) -> Result<bool> {
        self.lane.wait_until(ticket, until)
    }

    fn stopwatch(&self) -> Option<Stopwatch> {
        self.describe_stopwatch()
    }

    fn read_stamps(&self, slots: Range<u32>, timeout: Duration) -> Result<Vec<u64>> {
        self.resolve_stamps(slots, timeout)
    }

    fn read_clock(&self, slot: u32, timeout: Duration) -> Result<(u64, Range<Instant>)> {
        self.sample_clock(slot, timeout)
    }

    fn map(&self, block: &Block, bytes: u64, timeout: Duration) -> Result<Box<dyn Mapping>> {
        Buffers::of(block)
            .map(&self.lane, bytes, timeout)
            .map_err(|error| self.lane.cause(error))
    }
}
