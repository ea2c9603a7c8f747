//! Memory of a Vulkan rank on the same card, imported by its file descriptor.

use std::os::fd::{AsRawFd, IntoRawFd};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUexternalMemory, CUexternalMemoryHandleType};

use super::api::{self, Raw};
use super::context::{Context, Current};
use super::memory::Allocation;
use crate::Result;
use crate::device::backend::{Block, Export};

/// Dropping it may wait for the device. The fields go in the order that the driver asks for.
pub(super) struct Imported {
    mapping: Allocation,
    _memory: External,
    original: Option<Block>,
    bytes: u64,
}

struct External(Raw<CUexternalMemory>, Arc<Context>);

impl Imported {
    /// `export` must come from the current context's card. `original` is its block.
    pub(super) fn new(
        current: &Current<'_>,
        export: Export,
        original: Option<Block>,
    ) -> Result<Self> {
        let mut handle = sys::CUDA_EXTERNAL_MEMORY_HANDLE_DESC {
            type_: CUexternalMemoryHandleType::CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD,
            // SAFETY: every member of the union may be zero.
            handle: unsafe { std::mem::zeroed() },
            size: export.allocation_bytes,
            // Each exported slot is a dedicated allocation.
            flags: sys::CUDA_EXTERNAL_MEMORY_DEDICATED,
            reserved: [0; 16],
        };
        handle.handle.fd = export.fd.as_raw_fd();
        let (mut raw, mut address) = (null_mut(), 0);
        // SAFETY: the descriptor is open, and stands for an allocation of this size on this card.
        unsafe { api::cuImportExternalMemory(&mut raw, &handle) }.ok()?;
        // A successful import takes the descriptor over.
        let _ = export.fd.into_raw_fd();
        let memory = External(Raw(raw), current.context.clone());
        let range = sys::CUDA_EXTERNAL_MEMORY_BUFFER_DESC {
            offset: 0,
            size: export.allocation_bytes,
            flags: 0,
            reserved: [0; 16],
        };
        // SAFETY: the range is the whole allocation.
        unsafe { api::cuExternalMemoryGetMappedBuffer(&mut address, raw, &range) }.ok()?;
        let context = current.context.clone();
        Ok(Self {
            mapping: Allocation { address, context },
            _memory: memory,
            original,
            bytes: export.bytes,
        })
    }

    /// Its address and its length.
    pub(super) fn extent(&self) -> (u64, u64) {
        (self.mapping.address, self.bytes)
    }

    pub(super) fn original(&self) -> Option<&Block> {
        self.original.as_ref()
    }
}

impl Drop for External {
    fn drop(&mut self) {
        // SAFETY: its mapping has been freed.
        (self.1).destroy(|| unsafe { api::cuDestroyExternalMemory(self.0.0) });
    }
}
