//! The memory that a process can lend to the others on its machine.
//!
//! It is one sparse file without a name, so `/dev/shm` plays no part and a killed job leaves nothing
//! behind.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::failed;
use super::system::{self, Handle};
use crate::device::backend::Pages;
use crate::{Error, ErrorKind, Result};

/// Each region takes two of the 65,530 mappings that Linux allows a process by default.
const MAX_BUFFERS: usize = 4096;

/// A file of this length never runs out of fresh offsets.
const ENDLESS_BYTES: u64 = 1 << 60;

pub(crate) struct Heap {
    memory: Handle,
    bytes: u64,
    /// A child of `fork` shares the file, and must neither take nor free its parent's pages.
    owner: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last_id: u64,
    regions: usize,
    next_offset: u64,
    /// The free offsets for each length, where `ulimit -f` keeps the file short. It has only slots
    /// then, whose lengths are few.
    free: HashMap<u64, Vec<u64>>,
    /// The regions that have ended since their borrowers were last told, with each of those.
    ended: Vec<(u32, u64)>,
}

/// A range of the heap, whose pages are freed when this is dropped.
pub(crate) struct Region {
    heap: Arc<Heap>,
    /// No other region of this process has had it.
    pub(in crate::transport) id: u64,
    pub(crate) offset: u64,
    pub(crate) bytes: u64,
    borrowers: Mutex<SmallVec<[u32; 4]>>,
    /// Whether some of its pages have been made private.
    is_torn: AtomicBool,
}

impl Heap {
    /// The first `reserved_bytes` are the inbox.
    pub(super) fn new(reserved_bytes: u64) -> Result<Arc<Self>> {
        let memory = system::memory().map_err(failed("make shared memory"))?;
        Ok(Arc::new(Self {
            bytes: system::lasting_len(&memory).map_err(failed("use shared memory"))?,
            owner: system::forks(),
            state: Mutex::new(State {
                next_offset: span(reserved_bytes),
                ..State::default()
            }),
            memory,
        }))
    }

    pub(super) fn memory(&self) -> &Handle {
        &self.memory
    }

    /// Whether a buffer of the user's may lie here, and leave room for the slots.
    pub(crate) fn takes_buffer(&self) -> bool {
        self.bytes >= ENDLESS_BYTES
            && !self.is_inherited()
            && self.state.lock().regions < MAX_BUFFERS
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.owner != system::forks()
    }

    /// Zeroed pages that can be lent. They keep their region, also while only a device has them.
    pub(crate) fn allocate(self: &Arc<Self>, bytes: u64) -> Result<(Pages, Arc<Region>)> {
        // A request that no machine could meet must not use the offsets up.
        let mut pages = Pages::new(bytes)?;
        let region = self.region(bytes);
        pages.keeper = Some(region.clone());
        Ok((map_over(pages, &self.memory, region.offset)?, region))
    }

    /// A range that is not mapped. An empty one serves as a name for exported device memory.
    pub(crate) fn region(self: &Arc<Self>, bytes: u64) -> Arc<Region> {
        let mut state = self.state.lock();
        (state.last_id, state.regions) = (state.last_id + 1, state.regions + 1);
        let reused = state.free.get_mut(&span(bytes)).and_then(Vec::pop);
        let offset = reused.unwrap_or(state.next_offset);
        state.next_offset = state.next_offset.max(offset + span(bytes));
        Arc::new(Region {
            heap: self.clone(),
            id: state.last_id,
            borrowers: Mutex::default(),
            is_torn: AtomicBool::new(false),
            offset,
            bytes,
        })
    }

    pub(in crate::transport) fn take_ended(&self) -> Vec<(u32, u64)> {
        std::mem::take(&mut self.state.lock().ended)
    }
}

pub(super) fn span(bytes: u64) -> u64 {
    bytes.next_multiple_of(Pages::ALIGNMENT)
}

impl Region {
    /// The same pages at another address, as another process would have them.
    pub(crate) fn map_again(&self) -> Result<Pages> {
        map(&self.heap.memory, self.offset, self.bytes)
    }

    /// Whether another process sees the same bytes in it as this one.
    pub(crate) fn is_shared(&self) -> bool {
        !self.is_torn.load(Ordering::Relaxed)
    }

    /// The pages that hold `bytes`, if those have them to themselves.
    pub(crate) fn pages_of(&self, bytes: Range<u64>) -> Option<Range<u64>> {
        let page_bytes = system::page_bytes();
        let ends_well = bytes.end == self.bytes || bytes.end.is_multiple_of(page_bytes);
        (bytes.start.is_multiple_of(page_bytes) && ends_well)
            .then(|| bytes.start..bytes.end.next_multiple_of(page_bytes))
    }

    /// Makes such a `range` of its `pages` private, with its bytes. A process that was to write there
    /// may be stopped halfway, and go on at any time.
    ///
    /// # Safety
    /// Nothing in this process uses the range meanwhile.
    #[expect(unsafe_code, reason = "replaces pages")]
    pub(crate) unsafe fn take_back(&self, pages: &Pages, range: Range<u64>) {
        assert!(range.end <= pages.bytes());
        self.is_torn.store(true, Ordering::Relaxed);
        // Each piece gives its shared pages back, so this needs next to no memory.
        const PIECE_BYTES: u64 = 4 << 20;
        for start in range.clone().step_by(PIECE_BYTES as usize) {
            let bytes = PIECE_BYTES.min(range.end - start);
            // SAFETY: the piece is whole pages of that mapping, and the caller keeps others off it.
            if !unsafe { system::make_private(pages.data().add(start as usize), bytes as usize) } {
                return tracing::warn!("no memory is left to keep a stopped process off a buffer");
            }
            system::free(&self.heap.memory, self.offset + start, bytes);
        }
    }

    pub(in crate::transport) fn note_borrower(&self, process: u32) {
        let mut borrowers = self.borrowers.lock();
        if !borrowers.contains(&process) {
            borrowers.push(process);
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.heap.is_inherited() {
            return;
        }
        system::free(&self.heap.memory, self.offset, span(self.bytes));
        let mut state = self.heap.state.lock();
        state.regions -= 1;
        (state.ended).extend(self.borrowers.get_mut().iter().map(|&it| (it, self.id)));
        if self.heap.bytes < ENDLESS_BYTES {
            (state.free.entry(span(self.bytes)).or_default()).push(self.offset);
        }
    }
}

/// A range of any process's `memory`, which may come from a damaged message.
pub(super) fn map(memory: &Handle, offset: u64, bytes: u64) -> Result<Pages> {
    map_over(Pages::new(bytes)?, memory, offset)
}

fn map_over(mut pages: Pages, memory: &Handle, offset: u64) -> Result<Pages> {
    let (len, bytes) = (
        system::lasting_len(memory).map_err(failed("use shared memory"))?,
        pages.bytes(),
    );
    if offset.checked_add(bytes).is_none_or(|end| end > len) {
        return Err(Error::new(
            ErrorKind::OutOfMemory,
            format_args!(
                "{bytes} bytes at {offset} lie beyond the {len} of shared memory; see `ulimit -f`"
            ),
        ));
    }
    system::map_over(&mut pages, memory, offset).map_err(failed("map shared memory"))?;
    Ok(pages)
}
