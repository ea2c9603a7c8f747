//! Host memory that devices can import.

use std::any::Any;
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

use crate::{Error, ErrorKind, Result};

/// Zeroed, private, anonymous pages: the only kind that amdgpu imports, and no `/dev/shm` needed.
pub(crate) struct Pages {
    map: MmapRaw,
    start: usize,
    bytes: u64,
    /// What keeps the memory that another mapping has put in their place.
    pub(crate) keeper: Option<Arc<dyn Any + Send + Sync>>,
}

impl Pages {
    /// The start and the length are multiples of this, which covers every driver's
    /// `minImportedHostPointerAlignment` that we know of.
    pub(crate) const ALIGNMENT: u64 = 64 << 10;
    const HUGE_PAGE_BYTES: u64 = 2 << 20;

    pub(crate) fn new(bytes: u64) -> Result<Self> {
        let failed = |why: &dyn std::fmt::Display| {
            let message = format_args!("could not allocate {bytes} bytes of host memory: {why}");
            Error::new(ErrorKind::OutOfMemory, message)
        };
        let huge = bytes >= Self::HUGE_PAGE_BYTES;
        let alignment = if huge {
            Self::HUGE_PAGE_BYTES
        } else {
            Self::ALIGNMENT
        };
        let mapped = (bytes.max(1).checked_next_multiple_of(Self::ALIGNMENT))
            .and_then(|rounded| usize::try_from(rounded.checked_add(alignment)?).ok())
            .ok_or_else(|| failed(&"that is more than an address can hold"))?;
        let map = MmapRaw::from(MmapMut::map_anon(mapped).map_err(|error| failed(&error))?);
        let address = map.as_ptr().addr();
        let start = address.next_multiple_of(alignment as usize) - address;
        let bytes = mapped as u64 - alignment;
        #[cfg(target_os = "linux")]
        if huge {
            // Only a hint: without huge pages, streaming costs more TLB misses.
            let _ = map.advise_range(memmap2::Advice::HugePage, start, bytes as usize);
        }
        Ok(Self {
            map,
            start,
            bytes,
            keeper: None,
        })
    }

    pub(crate) fn data(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.start)
    }

    /// The usable length, which is at least what was asked for.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }
}
