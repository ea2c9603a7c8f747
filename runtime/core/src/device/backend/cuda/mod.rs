//! GPU ranks on NVIDIA's driver API.
//!
//! Ranks on one card share its primary context, and each has its own [`streams`]. Nothing here
//! asks to synchronise the device. The driver may do that by itself when it loads a kernel, or
//! locks or frees memory, which calls need only until their arena has grown; see the [`reaper`].
#![expect(unsafe_code, reason = "calls the driver")]

mod api;
pub(crate) mod cards;
mod clock;
mod context;
#[cfg_attr(not(unix), path = "no_external.rs")]
mod external;
mod kernels;
mod lane;
mod memory;
mod peer_access;
mod pinned;
mod reaper;
mod sharing;
mod streams;

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_plan::{Kernel, LineKernel, SlotKind};
use parking_lot::Mutex;

use self::cards::Card;
use self::clock::Clock;
use self::context::{Current, Event, Owner, Stream};
use self::kernels::Kernels;
use self::lane::{Lane, Work};
use self::memory::{Heap, Memory};
use super::program::{Program, Script, TreeUse};
use super::{
    Block, Command, CopyQueues, Device, Export, Mapping, Pages, Peering, Role, Span, Spares,
    Stopwatch, Ticket, Traits,
};
use crate::{Error, ErrorKind, Result};

/// Keeps the index of an element within a launch in 32 bits.
const MAX_INVOCATIONS: u64 = 1 << 25;

/// A rank on a CUDA device.
pub(crate) struct Cuda {
    card: Card,
    traits: Traits,
    /// For kernels, and for the copies of small calls.
    main: Lane,
    /// By [`allfold_plan::Direction`].
    copies: [Lane; 2],
    /// The user's stream as it was at the last call.
    users_work: Event,
    /// Whether recording that succeeded, if `main` has yet to wait for it.
    unjoined: Mutex<Option<Result<()>>>,
    kernels: Kernels,
    spares: Spares,
    clock: Clock,
    /// The Vulkan rank that allocates this one's exported slots.
    lender: Mutex<Option<Arc<dyn Device>>>,
    timeout: Duration,
    /// Last, so that nothing above is the last to hold the context.
    heap: Arc<Heap>,
}

impl Cuda {
    fn new(current: &Current<'_>, card: Card, user: Stream, timeout: Duration) -> Result<Self> {
        // The probes of the links are ordered with the user's stream, as calls are.
        if user.is_capturing(current)? {
            return Err(Error::config(streams::CAPTURING));
        }
        let lane = || Stream::new(current, true).map(|stream| Lane::new(Arc::new(stream)));
        let (main, copies) = (lane()?, [lane()?, lane()?]);
        let traits = Traits {
            limits: allfold_plan::Device {
                fan_in: Kernel::MAX_INPUTS,
                has_copy_queues: true,
                max_slot_bytes: 1 << 30,
            },
            max_invocations: MAX_INVOCATIONS,
            unified: false,
            on_host_cores: false,
            walks_imports: false,
            host_import: (card.registers_pages.then_some(()))
                .ok_or_else(|| "its driver does not register host memory".to_owned()),
            export_domain: Err("no Vulkan rank that exports memory shares its card".to_owned()),
        };
        Ok(Self {
            users_work: Event::new(current)?,
            heap: Arc::new(Heap::new(current, user, main.stream.clone())?),
            unjoined: Mutex::default(),
            kernels: Kernels::default(),
            spares: Spares::default(),
            clock: Clock::default(),
            lender: Mutex::default(),
            timeout,
            card,
            traits,
            main,
            copies,
        })
    }

    fn enter(&self) -> Result<Current<'_>> {
        self.heap.context.enter()
    }

    pub(crate) fn ordinal(&self) -> usize {
        self.card.ordinal
    }

    pub(crate) fn users_stream(&self) -> *mut c_void {
        self.heap.user.raw.0.cast()
    }

    /// Writes the time into `slot`, if there is one, behind the user's work so far. `false` means
    /// that their stream is capturing a graph, which the stamp would have become a part of.
    pub(crate) fn stamp_users_stream(&self, slot: Option<u32>) -> Result<bool> {
        if self.heap.is_captured() {
            return Ok(false);
        }
        if let Some(slot) = slot {
            self.clock.stamp(&self.enter()?, slot, &self.heap.user)?;
        }
        Ok(true)
    }

    /// The user's memory at `addresses` as a range of a block, which keeps `owner`.
    pub(crate) fn wrap(&self, addresses: Range<u64>, owner: Owner) -> Result<(Block, Range<u64>)> {
        (self.heap).borrow(&self.enter()?, self.card.ordinal, addresses, owner)
    }

    pub(crate) fn address_of(span: Span<'_>) -> u64 {
        Memory::address_of(span)
    }

    fn allocate_once(&self, bytes: u64, role: Role) -> Result<Block> {
        match role {
            Role::Slot(SlotKind::Exported) => self.allocate_shared(bytes),
            Role::Slot(SlotKind::Download | SlotKind::Upload) => {
                self.heap.stage(&self.enter()?, bytes, role)
            }
            _ => self.allocate_zeroed(bytes, role),
        }
    }

    /// Frees the memory that only work in flight, or nothing at all, still holds.
    fn reclaim(&self) -> Result<()> {
        self.spares.clear();
        let until = Instant::now() + reaper::PATIENCE;
        for lane in self.lanes() {
            self.wait_on(lane, lane.last_ticket(), until)?;
        }
        self.heap.reaper.free_all();
        Ok(())
    }

    fn allocate_zeroed(&self, bytes: u64, role: Role) -> Result<Block> {
        if role == Role::User {
            self.check_users_stream()?;
        }
        let current = &self.enter()?;
        // Finished work may be the last to hold memory.
        self.lanes().try_for_each(|lane| lane.collect(current))?;
        let block = (self.heap).allocate(current, bytes, role, self.card.has_pools)?;
        let start = Span::start(&block);
        let (address, bytes) = (Memory::address_of(start), Memory::room_at(start) as usize);
        // SAFETY: the range is the block, whose allocation is earlier on the same stream.
        let zero = |to: &Stream| unsafe { api::cuMemsetD8Async(address, 0, bytes, to.raw.0) }.ok();
        let kept = Vec::from_iter((!self.card.has_pools).then(|| block.clone()));
        match self.submit_main(current, Work::new(1, kept), role == Role::User, zero) {
            Ok(_) => Ok(block),
            Err(error) => {
                self.main.strand(vec![block]);
                Err(error)
            }
        }
    }
}

impl Device for Cuda {
    fn traits(&self) -> &Traits {
        &self.traits
    }

    fn allocate(&self, bytes: u64, role: Role) -> Result<Block> {
        let block = self
            .allocate_once(bytes, role)
            .or_else(|error| match error.kind() {
                ErrorKind::OutOfMemory => self
                    .reclaim()
                    .and_then(|()| self.allocate_once(bytes, role)),
                _ => Err(error),
            });
        block.map_err(|error| error.context(format_args!("could not allocate {bytes} bytes")))
    }

    fn spares(&self) -> &Spares {
        &self.spares
    }

    fn import_pages(&self, pages: &Arc<Pages>, _: u64, role: Role) -> Result<Block> {
        self.heap.register(&self.enter()?, pages, role)
    }

    fn export(&self, block: &Block) -> Result<Export> {
        self.export_shared(block)
    }

    fn import(&self, export: Export) -> Result<Block> {
        self.import_shared(export, None)
    }

    fn import_from(&self, owner: &dyn Device, block: &Block) -> Result<Block> {
        match Self::of(owner) {
            Some(_) => Ok(block.clone()),
            None => self.import_shared(owner.export(block)?, Some(block.clone())),
        }
    }

    fn peering(&self) -> Option<&dyn Peering> {
        Some(self)
    }

    fn is_prepared(&self, kernel: Kernel) -> bool {
        self.kernels.is_prepared(kernel)
    }

    fn prepare(&self, kernel: Kernel, timeout: Duration) -> Result<bool> {
        self.kernels.prepare(self, kernel, timeout)
    }

    fn is_tree_prepared(&self, wanted: TreeUse) -> bool {
        self.kernels.is_tree_prepared(wanted)
    }

    fn prepare_tree(&self, wanted: TreeUse, timeout: Duration) -> Result<Option<Program>> {
        self.kernels.prepare_tree(self, wanted, timeout)
    }

    fn are_lines_prepared(&self, kernel: LineKernel) -> bool {
        self.kernels.are_lines_prepared(kernel)
    }

    fn prepare_lines(&self, kernel: LineKernel, timeout: Duration) -> Result<Option<Program>> {
        self.kernels.prepare_lines(self, kernel, timeout)
    }

    fn load_wgsl(&self, _: &str) -> Result<Box<dyn Script>> {
        Err(Error::invalid("it can't run WGSL, being a CUDA rank"))
    }

    fn flush(&self) -> Result<()> {
        self.capture_users_work()
    }

    fn submit(&self, commands: &[Command<'_>]) -> Result<Ticket> {
        self.submit_commands(commands)
    }

    fn write_with_next(&self, _: Span<'_>, _: &[u8]) -> Result<bool> {
        Ok(false)
    }

    fn last_ticket(&self) -> Result<Ticket> {
        Ok(self.main.last_ticket())
    }

    fn reached(&self, ticket: Ticket) -> Result<bool> {
        self.wait_on(&self.main, ticket, Instant::now())
    }

    fn wait_until(&self, ticket: Ticket, until: Instant) -> Result<bool> {
        self.wait_on(&self.main, ticket, until)
    }

    fn copy_queues(&self) -> Option<&dyn CopyQueues> {
        Some(self)
    }

    fn stopwatch(&self) -> Option<Stopwatch> {
        Some(Stopwatch {
            valid_bits: 64,
            period_ns: 1.0,
        })
    }

    fn read_stamps(&self, slots: Range<u32>, timeout: Duration) -> Result<Vec<u64>> {
        self.clock.read(&self.enter()?, slots, timeout)
    }

    fn read_clock(&self, _: u32, timeout: Duration) -> Result<(u64, Range<Instant>)> {
        self.clock.now(&self.enter()?, timeout)
    }

    fn map(&self, block: &Block, _: u64, _: Duration) -> Result<Box<dyn Mapping>> {
        Ok(Memory::of(block).mapping())
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let is_stuck = !self.drain(Instant::now() + self.timeout);
        let kernels = std::mem::take(&mut self.kernels);
        if is_stuck {
            tracing::warn!("leaking a CUDA rank whose streams are still busy");
            self.lanes().for_each(Lane::leak);
            std::mem::forget((kernels, self.heap.clone()));
        } else {
            self.heap.reaper.discard(kernels);
        }
    }
}
