//! The memory behind buffers, without its element type.
#![expect(
    unsafe_code,
    reason = "the host reads and writes buffers through pointers"
)]

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use allfold_plan::{BIND_ALIGNMENT, WORD_BYTES};

use crate::device::backend::{Block, Command, Extents, Pages, Role, Span, transfer};
use crate::memory::claims::Claim;
use crate::memory::member::Member;
use crate::{Element, Error, ErrorKind, Result, host};

/// No machine has more, and offsets below it can be added without overflow.
const MAX_BYTES: u64 = 1 << 48;

/// A rank's memory as the host sees it, as its device does, or both.
pub(crate) struct Storage {
    pub(crate) member: Arc<Member>,
    pub(crate) block: Option<Block>,
    host: Option<HostMemory>,
}

struct HostMemory {
    data: *mut u8,
    /// A `Vec<T>` or an `Arc<Pages>`, which is not touched until the storage goes.
    owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: `data` points into `owner`, which is `Send`.
unsafe impl Send for HostMemory {}
// SAFETY: every access through `data` holds a claim, and claims exclude races.
unsafe impl Sync for HostMemory {}

/// A range of a storage, which it keeps alive.
#[derive(Clone)]
pub(crate) struct View {
    pub(crate) storage: Arc<Storage>,
    pub(crate) offset_bytes: u64,
    pub(crate) bytes: u64,
}

impl View {
    /// `len` zeroed elements on `member`.
    pub(crate) fn allocate<T: Element>(member: &Arc<Member>, len: usize) -> Result<Self> {
        let failed = || {
            let message = format_args!("could not allocate {len} elements of {}", T::DTYPE);
            member.blame(Error::new(ErrorKind::OutOfMemory, message))
        };
        let bytes = (len as u64).checked_mul(T::DTYPE.bytes());
        let bytes = bytes
            .filter(|&bytes| bytes <= MAX_BYTES)
            .ok_or_else(failed)?;
        let Some(device) = &member.device else {
            let vec = bytemuck::try_zeroed_vec::<T>(len).map_err(|()| failed())?;
            return Ok(Self::of_vec(member, vec));
        };
        if member.maps_buffers {
            let pages = Arc::new(Pages::new(bytes).map_err(|error| member.blame(error))?);
            match device.import_pages(&pages, bytes, Role::User) {
                Ok(block) => {
                    let (data, owner) = (pages.data(), Box::new(pages));
                    return Ok(Self::whole(
                        member,
                        Some(block),
                        Some(HostMemory { data, owner }),
                        bytes,
                    ));
                }
                Err(error) => tracing::debug!("a buffer of {bytes} bytes stays unmapped: {error}"),
            }
        }
        let block = device
            .allocate(bytes, Role::User)
            .map_err(|error| member.blame(error))?;
        Ok(Self::whole(member, Some(block), None, bytes))
    }

    /// The memory of `vec` itself, for a CPU rank.
    pub(crate) fn of_vec<T: Element>(member: &Arc<Member>, mut vec: Vec<T>) -> Self {
        let (data, bytes) = (vec.as_mut_ptr().cast(), size_of_val(&vec[..]) as u64);
        let owner = Box::new(vec);
        Self::whole(member, None, Some(HostMemory { data, owner }), bytes)
    }

    /// A range of memory that the user allocated on `member`'s device.
    #[cfg(any(feature = "wgpu-30", feature = "cuda"))]
    pub(crate) fn of_block(member: &Arc<Member>, block: Block, bytes: Range<u64>) -> Self {
        Self::whole(member, Some(block), None, bytes.end).slice(bytes)
    }

    fn whole(
        member: &Arc<Member>,
        block: Option<Block>,
        host: Option<HostMemory>,
        bytes: u64,
    ) -> Self {
        let member = member.clone();
        Self {
            storage: Arc::new(Storage {
                member,
                block,
                host,
            }),
            offset_bytes: 0,
            bytes,
        }
    }

    /// The `Vec` behind this view, if the view is all of it and nothing else refers to it.
    pub(crate) fn take_vec<T: Element>(&mut self) -> Option<Vec<T>> {
        let host = Arc::get_mut(&mut self.storage)?.host.as_mut()?;
        let vec = host.owner.downcast_mut::<Vec<T>>()?;
        let is_whole = size_of_val(&vec[..]) as u64 == self.bytes;
        is_whole.then(|| {
            self.bytes = 0;
            std::mem::take(vec)
        })
    }

    pub(crate) fn slice(&self, bytes: Range<u64>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.bytes);
        Self {
            storage: self.storage.clone(),
            offset_bytes: self.offset_bytes + bytes.start,
            bytes: bytes.end - bytes.start,
        }
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.offset_bytes..self.offset_bytes + self.bytes
    }

    /// Where its bytes lie, in terms that are the same for every view of them.
    pub(crate) fn extents(&self) -> Extents {
        let bytes = self.range();
        match &self.storage.block {
            _ if bytes.is_empty() => Extents::new(),
            Some(block) => block.extents(bytes),
            None => smallvec::smallvec![(self.storage.identity(), bytes.start, bytes.end)],
        }
    }

    pub(crate) fn same_memory(&self, other: &Self) -> bool {
        self.storage.identity() == other.storage.identity()
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (a, b) = (self.range(), other.range());
        self.same_memory(other) && a.start.max(b.start) < a.end.min(b.end)
    }

    /// Where the view starts, if the host can reach it.
    pub(crate) fn host_data(&self) -> Option<*mut u8> {
        let host = self.storage.host.as_ref()?;
        Some(host.data.wrapping_add(self.offset_bytes as usize))
    }

    /// Where the view starts, if a device can reach it.
    pub(crate) fn span(&self) -> Option<Span<'_>> {
        let block = self.storage.block.as_ref()?;
        Some(Span::start(block).advanced(self.offset_bytes))
    }

    pub(crate) fn can_bind(&self) -> bool {
        self.offset_bytes.is_multiple_of(BIND_ALIGNMENT)
            && (self.span()).is_some_and(|span| span.block.can_bind(span.offset_bytes, self.bytes))
    }

    /// Whether copy queues can reach the view, and it starts on a word.
    pub(crate) fn is_concurrent(&self) -> bool {
        self.offset_bytes.is_multiple_of(WORD_BYTES)
            && (self.storage.block.as_ref()).is_some_and(|block| block.is_concurrent())
    }

    /// Whether it shares a word with a neighbour.
    pub(crate) fn is_ragged(&self) -> bool {
        !(self.offset_bytes | self.bytes).is_multiple_of(WORD_BYTES)
    }

    /// Claims the view for a transfer or a kernel.
    pub(crate) fn claim(&self, writes: bool) -> Result<Option<Claim>> {
        self.claim_for_call(writes, None)
    }

    /// Claims the view for a call, which has claimed its `key` if it has one.
    pub(crate) fn claim_for_call(
        &self,
        writes: bool,
        key: Option<&Claim>,
    ) -> Result<Option<Claim>> {
        if let Some(block) = &self.storage.block {
            block.check()?;
        }
        Claim::bytes(self, writes, key)
    }

    /// Fails, once, if a started call has failed to write to the view and no one knows.
    pub(crate) fn check_reported(&self) -> Result<()> {
        let member = &self.storage.member;
        (member.unreported.check_view(self)).map_err(|error| member.blame(error))
    }

    /// Fills a view that was just allocated, which no work on the queue can be using.
    pub(crate) fn initialise(&mut self, data: &[u8]) -> Result<()> {
        assert!(Arc::get_mut(&mut self.storage).is_some() && data.len() as u64 == self.bytes);
        let Some(to) = self.host_data() else {
            return self.write(data);
        };
        // SAFETY: the lengths are equal, and nothing else refers to the storage.
        unsafe { host::copy(data.as_ptr(), to, data.len()) };
        Ok(())
    }

    pub(crate) fn write(&self, data: &[u8]) -> Result<()> {
        assert_eq!(data.len() as u64, self.bytes);
        self.transfer(true, |member| match (self.host_data(), self.span()) {
            (None, Some(to)) => transfer::write(member.gpu(), to, data, member.timeout),
            (to, _) => {
                let to = to.expect("it has no block");
                // SAFETY: the lengths are equal, we hold the claim, and the queue has caught up.
                unsafe { host::copy(data.as_ptr(), to, data.len()) };
                self.secure_edges(to, data)
            }
        })
    }

    /// A device writes a neighbouring range by whole words, and may put back bytes of ours that it
    /// read before the host wrote `data` at `to`. They are safe once they have outlasted the queue.
    fn secure_edges(&self, to: *mut u8, data: &[u8]) -> Result<()> {
        let member = &self.storage.member;
        let Some(block) = self.storage.block.as_ref().filter(|_| self.is_ragged()) else {
            return Ok(());
        };
        let (device, mut intact) = (member.gpu(), false);
        while !std::mem::replace(&mut intact, true) {
            device.wait(device.submit(&[Command::Publish(block)])?, member.timeout)?;
            for index in (0..data.len().min(3)).flat_map(|n| [n, data.len() - 1 - n]) {
                // SAFETY: the byte is within the range that the caller has claimed.
                unsafe {
                    if to.add(index).read_volatile() != data[index] {
                        to.add(index).write_volatile(data[index]);
                        intact = false;
                    }
                }
            }
        }
        Ok(())
    }

    pub(crate) fn read(&self, data: &mut [u8]) -> Result<()> {
        assert_eq!(data.len() as u64, self.bytes);
        self.transfer(false, |member| match (self.host_data(), self.span()) {
            (None, Some(from)) => transfer::read(member.gpu(), from, data, member.timeout),
            (from, _) => {
                // SAFETY: the lengths are equal, we hold the claim, and the queue has caught up.
                unsafe {
                    host::copy(
                        from.expect("it has no block"),
                        data.as_mut_ptr(),
                        data.len(),
                    )
                };
                Ok(())
            }
        })
    }

    /// Runs `copy` under a claim, and after the user's work if the host is to touch the memory.
    fn transfer(&self, writes: bool, copy: impl FnOnce(&Member) -> Result<()>) -> Result<()> {
        let member = &*self.storage.member;
        let run = || {
            let Some(_claim) = self.claim(writes)? else {
                return Ok(());
            };
            if !writes {
                member.unreported.check_view(self)?;
            }
            if let Some(device) = &member.device {
                device.flush()?;
                if let (Some(block), Some(_)) = (&self.storage.block, &self.storage.host) {
                    device.wait(device.submit(&[Command::Publish(block)])?, member.timeout)?;
                }
            }
            copy(member)
        };
        run().map_err(|error| member.blame(error))
    }
}

impl Storage {
    /// Equal for two storages of one rank exactly when they are the same memory.
    pub(crate) fn identity(&self) -> u64 {
        match &self.block {
            Some(block) => block.identity(),
            None => std::ptr::from_ref(self).addr() as u64,
        }
    }
}
