//! The memory that a process can lend to the others on its machine.
//!
//! It is one sparse file without a name, so `/dev/shm` plays no part and a killed job leaves nothing
//! behind. No offset is used twice, so an offset names a region for good, and a late reader never
//! sees another's bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::failed;
use super::system::{self, Handle};
use crate::device::backend::Pages;
use crate::{Error, ErrorKind, Result};

pub(crate) struct Heap {
    memory: Handle,
    next_offset: AtomicU64,
    /// The regions that have been lent and have ended since the others were last told.
    ended: Mutex<Vec<u64>>,
    /// A child of `fork` shares the file, and must not free its parent's pages.
    owner: u32,
}

/// A range of the heap, whose pages are freed when this is dropped.
pub(crate) struct Region {
    heap: Arc<Heap>,
    pub(crate) offset: u64,
    pub(crate) bytes: u64,
    is_lent: AtomicBool,
}

impl Heap {
    /// The first `reserved_bytes` are the inbox.
    pub(super) fn new(reserved_bytes: u64) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            memory: system::memory().map_err(failed("make shared memory"))?,
            next_offset: reserved_bytes.next_multiple_of(Pages::ALIGNMENT).into(),
            ended: Mutex::default(),
            owner: system::forks(),
        }))
    }

    pub(super) fn memory(&self) -> &Handle {
        &self.memory
    }

    /// Zeroed pages that can be lent.
    pub(crate) fn allocate(self: &Arc<Self>, bytes: u64) -> Result<(Pages, Region)> {
        // A request that no machine could meet must not use the offsets up.
        let pages = Pages::new(bytes)?;
        let region = self.region(bytes);
        Ok((map_over(pages, &self.memory, region.offset, true)?, region))
    }

    /// A range that is not mapped. It also serves as a name for exported device memory.
    pub(crate) fn region(self: &Arc<Self>, bytes: u64) -> Region {
        let span = bytes.max(1).next_multiple_of(Pages::ALIGNMENT);
        Region {
            heap: self.clone(),
            offset: self.next_offset.fetch_add(span, Ordering::Relaxed),
            is_lent: AtomicBool::new(false),
            bytes,
        }
    }

    pub(in crate::transport) fn take_ended(&self) -> Vec<u64> {
        std::mem::take(&mut self.ended.lock())
    }
}

impl Region {
    /// The same pages at another address, as another process would have them.
    pub(crate) fn map_again(&self) -> Result<Pages> {
        map(&self.heap.memory, self.offset, self.bytes, true)
    }

    pub(in crate::transport) fn note_lent(&self) {
        self.is_lent.store(true, Ordering::Relaxed);
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.heap.owner != system::forks() {
            return;
        }
        let span = self.bytes.max(1).next_multiple_of(Pages::ALIGNMENT);
        system::free(&self.heap.memory, self.offset, span);
        if *self.is_lent.get_mut() {
            self.heap.ended.lock().push(self.offset);
        }
    }
}

/// A range of any process's `memory`, which may come from a damaged message.
pub(super) fn map(memory: &Handle, offset: u64, bytes: u64, is_writable: bool) -> Result<Pages> {
    map_over(Pages::new(bytes)?, memory, offset, is_writable)
}

fn map_over(mut pages: Pages, memory: &Handle, offset: u64, is_writable: bool) -> Result<Pages> {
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
    system::map_over(&mut pages, memory, offset, is_writable)
        .map_err(failed("map shared memory"))?;
    Ok(pages)
}
