//! Buffers on imported and exported memory, wrapped so that wgpu tracks and frees them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use allfold_plan::SlotKind;
use ash::vk::{self, ExternalMemoryHandleTypeFlags as Handle, MemoryPropertyFlags as Property};

use super::{Api, Vulkan, failed};
use crate::backend::wgpu30::guarded;
use crate::backend::wgpu30::memory::{Buffers, descriptor};
use crate::backend::{Block, Export, Pages, Role};
use crate::{Error, ErrorKind, Result};

pub(super) const USAGE: vk::BufferUsageFlags = vk::BufferUsageFlags::from_raw(
    vk::BufferUsageFlags::TRANSFER_SRC.as_raw()
        | vk::BufferUsageFlags::TRANSFER_DST.as_raw()
        | vk::BufferUsageFlags::STORAGE_BUFFER.as_raw(),
);

const EXPORTED: Role = Role::Slot(SlotKind::Exported);

/// Counts our allocations, since a device may allow as few as 4,096 in all.
pub(super) struct Allocations {
    live: Arc<AtomicU32>,
    limit: u32,
}

impl Allocations {
    pub(super) fn new(limit: u32) -> Self {
        // Each import is also a mapping, and Linux gives a process about 65,000 of those.
        Self {
            live: Arc::default(),
            limit: limit.min(8192),
        }
    }
}

/// Memory that can be exported. It is valid while the buffer that it backs is.
#[derive(Clone, Copy)]
#[cfg_attr(
    not(unix),
    expect(dead_code, reason = "only file descriptors are exported")
)]
pub(crate) struct Exportable {
    memory: vk::DeviceMemory,
    allocation_bytes: u64,
    memory_type: u32,
}

/// Owns a buffer and its memory, and frees them before the pages behind them.
struct Native {
    raw: ash::Device,
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    live: Arc<AtomicU32>,
    _pages: Option<Arc<Pages>>,
}

impl Drop for Native {
    fn drop(&mut self) {
        // SAFETY: either wgpu never had the buffer, or it is now destroying it, after its last
        // submission and before its device. Null handles are ignored.
        unsafe {
            self.raw.destroy_buffer(self.buffer, None);
            self.raw.free_memory(self.memory, None);
        }
        self.live.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Vulkan {
    /// A buffer on `pages` from `offset_bytes`, a multiple of [`Pages::ALIGNMENT`].
    pub(crate) fn import_pages(
        &self,
        pages: &Arc<Pages>,
        offset_bytes: u64,
        bytes: u64,
        role: Role,
    ) -> Result<wgpu::Buffer> {
        let descriptor = &descriptor(bytes, role);
        let handle = Handle::HOST_ALLOCATION_EXT;
        let (mut native, needs) = self.create_buffer(bytes, handle, role)?;
        let bytes = needs.size.next_multiple_of(Pages::ALIGNMENT);
        if !offset_bytes.is_multiple_of(Pages::ALIGNMENT) || offset_bytes + bytes > pages.bytes() {
            return Err(Error::device(
                "the driver wants more memory than the host pages have",
            ));
        }
        let pointer = pages.data().wrapping_add(offset_bytes as usize).cast();
        let mut offered = vk::MemoryHostPointerPropertiesEXT::default();
        let query = self.host_memory.fp().get_memory_host_pointer_properties_ext;
        // SAFETY: pages are imported only with the extension, and the pointer is live and aligned.
        unsafe { query(self.raw.handle(), handle, pointer, &mut offered) }
            .result()
            .map_err(failed("vkGetMemoryHostPointerPropertiesEXT"))?;
        // The host uses its own pointer and never flushes, so the memory must be coherent.
        let allowed = offered.memory_type_bits & needs.memory_type_bits;
        let memory_type = (self
            .memory_type(allowed, Property::HOST_COHERENT | Property::HOST_CACHED))
        .or_else(|_| self.memory_type(allowed, Property::HOST_COHERENT))?;
        let mut import = vk::ImportMemoryHostPointerInfoEXT::default()
            .handle_type(handle)
            .host_pointer(pointer);
        native._pages = Some(pages.clone());
        self.allocate(
            &mut native,
            allocation(bytes, memory_type).push_next(&mut import),
        )?;
        self.wrap(native, descriptor)
    }

    pub(crate) fn allocate_exportable(&self, bytes: u64) -> Result<Block> {
        let (mut native, needs) = self.create_buffer(bytes, Handle::OPAQUE_FD, EXPORTED)?;
        let memory_type = self.memory_type(needs.memory_type_bits, Property::DEVICE_LOCAL)?;
        let mut export = vk::ExportMemoryAllocateInfo::default().handle_types(Handle::OPAQUE_FD);
        // Some drivers export only dedicated allocations, and all may.
        let mut dedicated = vk::MemoryDedicatedAllocateInfo::default().buffer(native.buffer);
        let info = allocation(needs.size, memory_type)
            .push_next(&mut export)
            .push_next(&mut dedicated);
        self.allocate(&mut native, info)?;
        let exportable = Exportable {
            memory: native.memory,
            allocation_bytes: needs.size,
            memory_type,
        };
        let buffer = self.wrap(native, &descriptor(bytes, EXPORTED))?;
        let mut block = Buffers::new(smallvec::smallvec![buffer], EXPORTED);
        block.exportable = Some(exportable);
        Ok(Arc::new(block))
    }

    #[cfg(unix)]
    pub(crate) fn export(&self, block: &Buffers) -> Result<Export> {
        use std::os::fd::{FromRawFd, OwnedFd};
        // SAFETY: the guard is not used; it keeps a lost device from freeing the memory meanwhile.
        let alive = unsafe { block.parts[0].as_hal::<Api>() };
        let (Some(exportable), Some(_alive)) = (block.exportable, alive) else {
            return Err(Error::device("the device was lost"));
        };
        let info = vk::MemoryGetFdInfoKHR::default()
            .memory(exportable.memory)
            .handle_type(Handle::OPAQUE_FD);
        let functions = ash::khr::external_memory_fd::Device::new(&self.instance, &self.raw);
        // SAFETY: the memory is live, and was allocated for export as this handle type.
        let fd = unsafe { functions.get_memory_fd(&info) }.map_err(failed("vkGetMemoryFdKHR"))?;
        if fd < 0 {
            return Err(Error::new(
                ErrorKind::OutOfMemory,
                "no file descriptor is left",
            ));
        }
        Ok(Export {
            // SAFETY: each call returns a new descriptor, which the caller owns.
            fd: unsafe { OwnedFd::from_raw_fd(fd) },
            bytes: block.parts[0].size(),
            allocation_bytes: exportable.allocation_bytes,
            memory_type: exportable.memory_type,
        })
    }

    /// `export` must come from a device with the same UUIDs.
    #[cfg(unix)]
    pub(crate) fn import(&self, export: Export) -> Result<Block> {
        use std::os::fd::{AsRawFd, IntoRawFd};
        let (mut native, _) = self.create_buffer(export.bytes, Handle::OPAQUE_FD, EXPORTED)?;
        let mut import = vk::ImportMemoryFdInfoKHR::default()
            .handle_type(Handle::OPAQUE_FD)
            .fd(export.fd.as_raw_fd());
        let mut dedicated = vk::MemoryDedicatedAllocateInfo::default().buffer(native.buffer);
        let info = allocation(export.allocation_bytes, export.memory_type);
        self.allocate(
            &mut native,
            info.push_next(&mut import).push_next(&mut dedicated),
        )?;
        // A successful import takes the descriptor over.
        let _ = export.fd.into_raw_fd();
        let buffer = self.wrap(native, &descriptor(export.bytes, EXPORTED))?;
        Ok(Arc::new(Buffers::new(
            smallvec::smallvec![buffer],
            EXPORTED,
        )))
    }

    #[cfg(not(unix))]
    pub(crate) fn export(&self, _: &Buffers) -> Result<Export> {
        Err(Error::device("this system has no file descriptors"))
    }

    #[cfg(not(unix))]
    pub(crate) fn import(&self, export: Export) -> Result<Block> {
        match export {}
    }

    fn create_buffer(
        &self,
        bytes: u64,
        handle: Handle,
        role: Role,
    ) -> Result<(Native, vk::MemoryRequirements)> {
        let Allocations { live, limit } = &self.allocations;
        let count = live.fetch_add(1, Ordering::Relaxed);
        let mut native = Native {
            raw: self.raw.clone(),
            buffer: vk::Buffer::null(),
            memory: vk::DeviceMemory::null(),
            live: live.clone(),
            _pages: None,
        };
        // The user's buffers can do without, so a quarter is left to the arena and one to wgpu.
        if count >= limit / 4 * if role == Role::User { 2 } else { 3 } {
            let message = format_args!("the device already has {count} allocations of allfold's");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(handle);
        let info = vk::BufferCreateInfo::default()
            .size(bytes)
            .usage(USAGE)
            .push_next(&mut external);
        // SAFETY: the size is within the device's limit, and it supports this handle type and usage.
        native.buffer =
            unsafe { self.raw.create_buffer(&info, None) }.map_err(failed("vkCreateBuffer"))?;
        // SAFETY: the buffer was just created on this device.
        let needs = unsafe { self.raw.get_buffer_memory_requirements(native.buffer) };
        Ok((native, needs))
    }

    fn memory_type(&self, allowed: u32, wanted: Property) -> Result<u32> {
        // These need device features that wgpu does not enable.
        let unusable = Property::PROTECTED | Property::DEVICE_COHERENT_AMD;
        let fits = |&(index, flags): &(u32, &Property)| {
            allowed >> index & 1 == 1 && flags.contains(wanted) && !flags.intersects(unusable)
        };
        let found = (0..).zip(&self.memory_types).find(fits);
        let none = || {
            Error::device(format_args!(
                "the driver offers no {wanted:?} memory for it"
            ))
        };
        found.map(|(index, _)| index).ok_or_else(none)
    }

    fn allocate(&self, native: &mut Native, info: vk::MemoryAllocateInfo<'_>) -> Result<()> {
        // SAFETY: the callers give a size and type that suit the buffer and the handle, and
        // `native` keeps imported pages alive until the memory is freed.
        let memory = unsafe { self.raw.allocate_memory(&info, None) };
        native.memory = memory.map_err(failed("vkAllocateMemory"))?;
        Ok(())
    }

    fn wrap(
        &self,
        native: Native,
        descriptor: &wgpu::BufferDescriptor<'_>,
    ) -> Result<wgpu::Buffer> {
        // SAFETY: the memory was allocated for this buffer, which is not yet bound.
        unsafe { self.raw.bind_buffer_memory(native.buffer, native.memory, 0) }
            .map_err(failed("vkBindBufferMemory"))?;
        let buffer = native.buffer;
        guarded(&self.device, || {
            // SAFETY: the buffer is this device's, matches the descriptor, has no map usage, and
            // lives until wgpu runs the callback. Its contents are only ever read as plain bytes.
            unsafe {
                let hal = wgpu::hal::vulkan::Buffer::from_raw_externally_owned(
                    buffer,
                    Box::new(move || drop(native)),
                );
                self.device.create_buffer_from_hal::<Api>(hal, descriptor)
            }
        })
    }
}

fn allocation<'a>(bytes: u64, memory_type: u32) -> vk::MemoryAllocateInfo<'a> {
    vk::MemoryAllocateInfo::default()
        .allocation_size(bytes)
        .memory_type_index(memory_type)
}
