//! A block as a range of the unified address space, and how each kind of it is given back.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_plan::{BIND_ALIGNMENT, Kernel};
use cudarc::driver::sys::{CUmemorytype, CUpointer_attribute as Attribute};

use super::api;
use super::context::{Context, Current, Event, Owner, Stream, poll};
use super::external::Imported;
use super::pinned::{Registration, Staging};
use super::reaper::Reaper;
use crate::device::backend::{Block, DeviceMemory, Extents, Mapping, Pages, Role, Span};
use crate::{Error, Result};

/// What a rank's blocks need until the last of them is gone.
pub(super) struct Heap {
    pub(super) context: Arc<Context>,
    /// The stream of the user's work. It waits for each submit on `kernels` that touches memory.
    pub(super) user: Stream,
    pub(super) kernels: Arc<Stream>,
    /// For a free that can't get an event of its own. Recording it again only delays earlier ones.
    last_resort: Arc<Event>,
    /// Last, so that its thread makes the last release of the context.
    pub(super) reaper: Reaper,
}

pub(super) struct Memory {
    address: u64,
    bytes: u64,
    role: Role,
    backing: Backing,
    heap: Arc<Heap>,
}

enum Backing {
    /// Allocated and freed in stream order, with no wait.
    Pooled,
    Plain(Allocation),
    Staging(Staging),
    Pages(Arc<Registration>),
    Imported(Imported),
    Borrowed(Owner),
    Released,
}

/// An address that only `cuMemFree` gives back. Dropping it may wait for the device.
pub(super) struct Allocation {
    pub(super) address: u64,
    pub(super) context: Arc<Context>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it is ours, and all work that used it is complete.
        (self.context).destroy(|| unsafe { api::cuMemFree_v2(self.address) });
    }
}

impl Heap {
    pub(super) fn new(current: &Current<'_>, user: Stream, kernels: Arc<Stream>) -> Result<Self> {
        let context = current.context.clone();
        Ok(Self {
            last_resort: Arc::new(Event::new(current)?),
            reaper: Reaper::start(context.clone())?,
            context,
            user,
            kernels,
        })
    }

    fn block(self: &Arc<Self>, address: u64, bytes: u64, role: Role, backing: Backing) -> Block {
        Arc::new(Memory {
            address,
            bytes,
            role,
            backing,
            heap: self.clone(),
        })
    }

    /// Memory of any contents. If it is `pooled`, it exists from this point of `kernels` on, and
    /// no other card can reach it.
    pub(super) fn allocate(
        self: &Arc<Self>,
        _: &Current<'_>,
        bytes: u64,
        role: Role,
        pooled: bool,
    ) -> Result<Block> {
        let bytes = bytes.max(1).next_multiple_of(Kernel::UNIT_BYTES);
        let mut address = 0;
        // SAFETY: the context is current.
        unsafe {
            match pooled {
                true => api::cuMemAllocAsync(&mut address, bytes as usize, self.kernels.raw.0),
                false => api::cuMemAlloc_v2(&mut address, bytes as usize),
            }
        }
        .ok()?;
        let backing = match pooled {
            true => Backing::Pooled,
            false => Backing::Plain(Allocation {
                address,
                context: self.context.clone(),
            }),
        };
        Ok(self.block(address, bytes, role, backing))
    }

    pub(super) fn stage(
        self: &Arc<Self>,
        current: &Current<'_>,
        bytes: u64,
        role: Role,
    ) -> Result<Block> {
        let staging = Staging::new(current, bytes)?;
        // Under unified addressing, the driver's own host memory has one address everywhere.
        let address = staging.data.0.expose_provenance() as u64;
        Ok(self.block(address, bytes, role, Backing::Staging(staging)))
    }

    pub(super) fn register(
        self: &Arc<Self>,
        current: &Current<'_>,
        pages: &Arc<Pages>,
        role: Role,
    ) -> Result<Block> {
        let registration = Registration::of(current, pages)?;
        match registration.address(current) {
            Ok(at) => Ok(self.block(at, pages.bytes(), role, Backing::Pages(registration))),
            Err(error) => {
                self.reaper.park(pages.bytes(), registration);
                Err(error)
            }
        }
    }

    pub(super) fn hold(self: &Arc<Self>, imported: Imported, role: Role) -> Block {
        let (address, bytes) = imported.extent();
        self.block(address, bytes, role, Backing::Imported(imported))
    }

    /// The user's allocation that holds `addresses`, and where those lie in it.
    pub(super) fn borrow(
        self: &Arc<Self>,
        _: &Current<'_>,
        ordinal: usize,
        addresses: Range<u64>,
        owner: Owner,
    ) -> Result<(Block, Range<u64>)> {
        let backing = Backing::Borrowed(owner);
        let Range { start, end } = addresses;
        if start == end {
            return Ok((self.block(start, 0, Role::User, backing), 0..0));
        }
        let refuse = |why: String| Err(Error::invalid(format_args!("{start:#x} {why}")));
        let kind = match attribute::<u32>(Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, start) {
            Ok(kind) => kind,
            Err(error) => return refuse(format!("is no memory that CUDA knows ({error})")),
        };
        if kind == CUmemorytype::CU_MEMORYTYPE_HOST as u32 {
            return refuse("is host memory, not the device's".to_owned());
        }
        let home = attribute::<u32>(Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, start)?;
        if home as usize != ordinal {
            return refuse(format!("is on CUDA device {home}, not on {ordinal}"));
        }
        // Pooled and mapped memory belong to no context.
        let context = attribute::<usize>(Attribute::CU_POINTER_ATTRIBUTE_CONTEXT, start);
        if context.is_ok_and(|context| ![0, self.context.raw.0.addr()].contains(&context)) {
            return refuse("does not belong to the device's primary context".to_owned());
        }
        let first = attribute::<u64>(Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, start)?;
        let limit =
            first + attribute::<usize>(Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE, start)? as u64;
        if end > limit {
            let (room, bytes) = (limit - start, end - start);
            return refuse(format!(
                "has {room} bytes until the end of its allocation, not {bytes}"
            ));
        }
        // Views of one allocation get one origin, so that a call sees how they overlap.
        let origin = first - first % BIND_ALIGNMENT;
        let block = self.block(origin, limit - origin, Role::User, backing);
        Ok((block, start - origin..end - origin))
    }

    /// Whether anything that we put on the user's stream now would land in a graph of theirs.
    pub(super) fn is_captured(&self) -> bool {
        let current = self.context.enter();
        (current.and_then(|current| self.user.is_capturing(&current))).unwrap_or(false)
    }

    /// Frees one of the user's buffers once their work so far, which may use it, is done.
    fn free_behind_user(&self, allocation: Allocation) {
        let recorded = self.context.enter().and_then(|current| {
            let event = Event::new(&current).map_or_else(|_| self.last_resort.clone(), Arc::new);
            event.record(&current, &self.user).map(|()| event)
        });
        let Ok(event) = recorded else {
            // The context has failed, and runs nothing.
            return self.reaper.discard(allocation);
        };
        self.reaper.later(move || {
            let is_done = || event.is_done(&allocation.context.enter()?);
            while let Ok(false) = poll(Instant::now() + Duration::from_secs(3600), is_done) {}
            drop(allocation);
        });
    }
}

/// `T` must have the size of the attribute.
fn attribute<T: Default + bytemuck::Pod>(which: Attribute, address: u64) -> Result<T> {
    let mut value = T::default();
    // SAFETY: the callers choose `T` as the manual does, and any address may be asked about.
    unsafe { api::cuPointerGetAttribute((&raw mut value).cast(), which, address) }.ok()?;
    Ok(value)
}

impl Drop for Heap {
    fn drop(&mut self) {
        let (kernels, context) = (self.kernels.clone(), self.context.clone());
        // The pool hands its unused memory back only when something is synchronised.
        // SAFETY: the stream is live.
        let trim = move || context.destroy(|| unsafe { api::cuStreamSynchronize(kernels.raw.0) });
        self.reaper.later(move || _ = trim());
    }
}

impl Memory {
    pub(super) fn of(block: &Block) -> &Self {
        let block: &dyn Any = &**block;
        (block.downcast_ref()).expect("a device is given only its own blocks")
    }

    pub(super) fn address_of(span: Span<'_>) -> u64 {
        Self::of(span.block).address + span.offset_bytes
    }

    /// The context of the card that holds `span`, unless it is in host memory.
    pub(super) fn card_of<'a>(span: Span<'a>) -> Option<&'a Context> {
        let memory = Self::of(span.block);
        let is_on_host = matches!(memory.backing, Backing::Staging(_) | Backing::Pages(_));
        (!is_on_host).then_some(&memory.heap.context)
    }

    /// How many bytes there are from `span` on.
    pub(super) fn room_at(span: Span<'_>) -> u64 {
        Self::of(span.block).bytes - span.offset_bytes
    }

    /// Whether its free is queued behind all work on the kernels' stream, which so need not keep it.
    pub(super) fn is_pooled(&self) -> bool {
        matches!(self.backing, Backing::Pooled)
    }

    /// The Vulkan block that it maps.
    pub(super) fn original(&self) -> Option<&Block> {
        match &self.backing {
            Backing::Imported(imported) => imported.original(),
            _ => None,
        }
    }

    /// The host's view of a staging block.
    pub(super) fn mapping(&self) -> Box<dyn Mapping> {
        struct Pointer(*mut u8);
        impl Mapping for Pointer {
            fn data(&mut self) -> *mut u8 {
                self.0
            }
        }
        let Backing::Staging(staging) = &self.backing else {
            unreachable!("only staging blocks are mapped");
        };
        Box::new(Pointer(staging.data.0.cast()))
    }
}

impl DeviceMemory for Memory {
    fn identity(&self) -> u64 {
        self.address
    }

    fn extents(&self, bytes: Range<u64>) -> Extents {
        smallvec::smallvec![(0, self.address + bytes.start, self.address + bytes.end)]
    }

    fn can_bind(&self, _: u64, _: u64) -> bool {
        true
    }

    fn is_concurrent(&self) -> bool {
        true
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let (heap, is_users) = (&self.heap, self.role == Role::User);
        match std::mem::replace(&mut self.backing, Backing::Released) {
            kept @ (Backing::Pooled | Backing::Plain(_)) if is_users && heap.is_captured() => {
                tracing::warn!("leaking a buffer that was dropped during the capture of a graph");
                std::mem::forget(kept);
            }
            Backing::Pooled => {
                let stream = if is_users { &heap.user } else { &*heap.kernels };
                // SAFETY: the stream is behind the allocation and every use: the user's waits for
                // the kernels', and a copy stream keeps a block until it is done.
                (heap.context)
                    .destroy(|| unsafe { api::cuMemFreeAsync(self.address, stream.raw.0) });
            }
            Backing::Plain(allocation) if is_users => heap.free_behind_user(allocation),
            Backing::Plain(allocation) => heap.reaper.park(self.bytes, allocation),
            Backing::Staging(staging) => heap.reaper.park(staging.bytes, staging),
            Backing::Pages(registration) => heap.reaper.park(self.bytes, registration),
            Backing::Imported(imported) => heap.reaper.park(self.bytes, imported),
            Backing::Borrowed(owner) => heap.context.let_go(owner),
            Backing::Released => {}
        }
    }
}
