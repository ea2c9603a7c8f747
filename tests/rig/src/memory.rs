//! Memory and buffers. Every allocation is host pages, which lavapipe imports for its kernels.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ash::vk::{self, AllocationCallbacks, ExternalMemoryHandleTypeFlags as HandleType};
use memmap2::{MmapMut, MmapRaw};
use parking_lot::Mutex;

use crate::abi::{array, find, hooks, status};
use crate::backing::Backing;
use crate::device::Device;
use crate::export::{self, Export};
use crate::machine::{Card, unique};
use crate::physical::{ALL_TYPES, CACHED_TYPE, DEVICE_LOCAL_TYPE};
use crate::settings::Import;

pub(crate) const PAGE_BYTES: u64 = 4096;

#[derive(Clone)]
pub(crate) struct Memory {
    address: u64,
    bytes: u64,
    pub(crate) on_host: bool,
    is_imported: bool,
    pages: Pages,
}

#[derive(Clone)]
enum Pages {
    /// The program's own, at this address.
    Programs(u64, Backing),
    Private(Arc<MmapRaw>),
    Exportable(Arc<Export>),
}

impl Pages {
    fn address(&self) -> u64 {
        match self {
            Self::Programs(address, _) => *address,
            Self::Private(pages) => pages.as_mut_ptr() as u64,
            Self::Exportable(export) => export.data() as u64,
        }
    }
}

pub(crate) struct Buffer {
    pub(crate) id: u64,
    pub(crate) name: Mutex<String>,
    pub(crate) concurrent: bool,
    bytes: u64,
    /// The memory, and where in it the buffer starts.
    bound: OnceLock<(Memory, u64)>,
}

/// Part of a buffer. Host addresses identify bytes, however many devices have imported them.
#[derive(Clone)]
pub(crate) struct Region {
    pub(crate) buffer: Arc<Buffer>,
    pub(crate) addresses: Range<u64>,
    pub(crate) on_host: bool,
}

impl Memory {
    /// Counts it as allocated, or with a `sign` of -1 as freed.
    fn count(&self, card: &Card, sign: i64) {
        let bytes = sign * self.bytes as i64;
        card.add("live memory", sign);
        card.add("live bytes", bytes);
        card.add("live host bytes", bytes * i64::from(self.on_host));
        card.add("live imported bytes", bytes * i64::from(self.is_imported));
    }
}

impl Buffer {
    /// `bytes` may be `WHOLE_SIZE`.
    pub(crate) fn region(self: &Arc<Self>, offset_bytes: u64, bytes: u64) -> Region {
        let (memory, start) = self.bound.get().expect("a buffer is bound before its use");
        let offset_bytes = offset_bytes.min(self.bytes);
        let start = memory.address + start + offset_bytes;
        Region {
            buffer: self.clone(),
            addresses: start..start + bytes.min(self.bytes - offset_bytes),
            on_host: memory.on_host,
        }
    }
}

impl Region {
    /// Whether another process may write it, which this one would not see.
    pub(crate) fn spans_processes(&self) -> bool {
        match self.buffer.bound.get().map(|(memory, _)| &memory.pages) {
            Some(Pages::Programs(_, backing)) => *backing == Backing::Shared,
            Some(Pages::Exportable(export)) => export.spans_processes(),
            _ => false,
        }
    }

    pub(crate) fn data(&self) -> *mut u8 {
        self.addresses.start as *mut u8
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }
}

impl std::fmt::Display for Region {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let start = self.addresses.start - self.buffer.region(0, 0).addresses.start;
        let (end, name) = (start + self.bytes(), self.buffer.name.lock());
        write!(f, "bytes {start}..{end} of buffer {name:?}")
    }
}

hooks! {
    PFN_vkAllocateMemory => allocate,
    PFN_vkFreeMemory => free,
    PFN_vkMapMemory => map,
    PFN_vkUnmapMemory => unmap,
    PFN_vkGetMemoryFdKHR => get_fd,
    PFN_vkGetMemoryHostPointerPropertiesEXT => host_pointer_properties,
    PFN_vkCreateBuffer => create_buffer,
    PFN_vkDestroyBuffer => destroy_buffer,
    PFN_vkBindBufferMemory => bind,
    PFN_vkBindBufferMemory2 => bind2,
    PFN_vkGetBufferMemoryRequirements => requirements,
    PFN_vkGetBufferMemoryRequirements2 => requirements2,
}

unsafe extern "system" fn allocate(
    device: vk::Device,
    info: *const vk::MemoryAllocateInfo<'_>,
    allocator: *const AllocationCallbacks<'_>,
    out: *mut vk::DeviceMemory,
) -> vk::Result {
    let (device, info) = (Device::of(device), &*info);
    let (card, bytes) = (
        &device.card,
        info.allocation_size.next_multiple_of(PAGE_BYTES),
    );
    let settings = *card.settings.lock();
    let host = find::<vk::ImportMemoryHostPointerInfoEXT<'_>>(info.p_next);
    let fd = find::<vk::ImportMemoryFdInfoKHR<'_>>(info.p_next).map(|import| import.fd);
    let export = find::<vk::ExportMemoryAllocateInfo<'_>>(info.p_next);
    let is_exportable = export.is_some_and(|export| !export.handle_types.is_empty());
    status(|| {
        card.allocate()?;
        let on_host = info.memory_type_index != DEVICE_LOCAL_TYPE;
        card.check_heap(bytes, on_host)?;
        let exported = fd.map(|fd| Export::import(card, fd, bytes)).transpose()?;
        let given = host.map(|host| host.p_host_pointer as u64);
        let given = given.map(|address| (address, Backing::of(address..address + bytes)));
        if let Some((_, backing)) = given
            && (settings.host_import == Import::Refused
                || (settings.refuses_shared_pages && backing != Backing::Anonymous))
        {
            return Err(vk::Result::ERROR_INVALID_EXTERNAL_HANDLE);
        }
        let pages = match (given, exported) {
            (Some((address, backing)), _) if settings.host_import == Import::Works => {
                Pages::Programs(address, backing)
            }
            (_, Some(export)) if settings.opaque_fd == Import::Works => Pages::Exportable(export),
            _ if is_exportable => Pages::Exportable(Export::create(card, bytes)?),
            _ => {
                let pages = MmapMut::map_anon(bytes as usize).map(MmapRaw::from);
                let pages = pages.map_err(|_| vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)?;
                Pages::Private(Arc::new(pages))
            }
        };
        let pointer = pages.address() as *mut c_void;
        let mut import = vk::ImportMemoryHostPointerInfoEXT::default()
            .handle_type(HandleType::HOST_ALLOCATION_EXT)
            .host_pointer(pointer);
        let plain = vk::MemoryAllocateInfo::default().allocation_size(bytes);
        *out = device
            .below
            .allocate_memory(&plain.push_next(&mut import), allocator.as_ref())?;
        let memory = Memory {
            address: pointer as u64,
            on_host,
            is_imported: host.is_some(),
            bytes,
            pages,
        };
        memory.count(card, 1);
        device.objects.lock().memory.insert(*out, memory);
        if let Some(fd) = fd {
            export::consume(fd);
            card.add("imported memory", 1);
        }
        card.add("imported pages", host.is_some().into());
        Ok(())
    })
}

unsafe extern "system" fn free(
    device: vk::Device,
    memory: vk::DeviceMemory,
    allocator: *const AllocationCallbacks<'_>,
) {
    let device = Device::of(device);
    let known = device.objects.lock().memory.remove(&memory);
    device.below.free_memory(memory, allocator.as_ref());
    if let Some(known) = known {
        known.count(&device.card, -1);
    }
}

unsafe extern "system" fn map(
    device: vk::Device,
    memory: vk::DeviceMemory,
    offset_bytes: u64,
    _: u64,
    _: vk::MemoryMapFlags,
    out: *mut *mut c_void,
) -> vk::Result {
    let memory = Device::of(device).objects.lock().memory[&memory].clone();
    if !memory.on_host {
        return vk::Result::ERROR_MEMORY_MAP_FAILED;
    }
    *out = (memory.address + offset_bytes) as *mut c_void;
    vk::Result::SUCCESS
}

unsafe extern "system" fn unmap(_: vk::Device, _: vk::DeviceMemory) {}

unsafe extern "system" fn get_fd(
    device: vk::Device,
    info: *const vk::MemoryGetFdInfoKHR<'_>,
    out: *mut i32,
) -> vk::Result {
    let device = Device::of(device);
    let pages = device.objects.lock().memory[&(*info).memory].pages.clone();
    status(|| {
        let Pages::Exportable(export) = pages else {
            return Err(vk::Result::ERROR_UNKNOWN);
        };
        *out = export.share()?;
        device.card.add("exported memory", 1);
        Ok(())
    })
}

unsafe extern "system" fn host_pointer_properties(
    _: vk::Device,
    _: HandleType,
    _: *const c_void,
    out: *mut vk::MemoryHostPointerPropertiesEXT<'_>,
) -> vk::Result {
    (*out).memory_type_bits = 1 << CACHED_TYPE;
    vk::Result::SUCCESS
}

unsafe extern "system" fn create_buffer(
    device: vk::Device,
    info: *const vk::BufferCreateInfo<'_>,
    allocator: *const AllocationCallbacks<'_>,
    out: *mut vk::Buffer,
) -> vk::Result {
    let (device, info) = (Device::of(device), &*info);
    status(|| {
        device.card.allocate()?;
        let plain = info
            .sharing_mode(vk::SharingMode::EXCLUSIVE)
            .queue_family_indices(&[]);
        *out = device.below.create_buffer(&plain, allocator.as_ref())?;
        let buffer = Buffer {
            id: unique(),
            name: Mutex::default(),
            concurrent: info.sharing_mode == vk::SharingMode::CONCURRENT,
            bytes: info.size,
            bound: OnceLock::new(),
        };
        device.objects.lock().buffers.insert(*out, Arc::new(buffer));
        device.card.add("live objects", 1);
        Ok(())
    })
}

unsafe extern "system" fn destroy_buffer(
    device: vk::Device,
    buffer: vk::Buffer,
    allocator: *const AllocationCallbacks<'_>,
) {
    let device = Device::of(device);
    let known = device.objects.lock().buffers.remove(&buffer);
    if let Some(known) = known.as_ref().filter(|known| known.bound.get().is_some()) {
        device
            .machine
            .ownership
            .lock()
            .forget(&known.region(0, vk::WHOLE_SIZE));
    }
    device.destroyed(known);
    device.below.destroy_buffer(buffer, allocator.as_ref());
}

unsafe extern "system" fn bind(
    device: vk::Device,
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    offset_bytes: u64,
) -> vk::Result {
    let device = Device::of(device);
    let objects = device.objects.lock();
    (objects.buffers[&buffer].bound)
        .get_or_init(|| (objects.memory[&memory].clone(), offset_bytes));
    status(|| {
        device
            .below
            .bind_buffer_memory(buffer, memory, offset_bytes)
    })
}

unsafe extern "system" fn bind2(
    device: vk::Device,
    count: u32,
    infos: *const vk::BindBufferMemoryInfo<'_>,
) -> vk::Result {
    let mut infos = array(infos, count).iter();
    status(|| {
        infos.try_for_each(|info| {
            bind(device, info.buffer, info.memory, info.memory_offset).result()
        })
    })
}

unsafe extern "system" fn requirements(
    device: vk::Device,
    buffer: vk::Buffer,
    out: *mut vk::MemoryRequirements,
) {
    *out = Device::of(device)
        .below
        .get_buffer_memory_requirements(buffer)
        .memory_type_bits(ALL_TYPES);
}

unsafe extern "system" fn requirements2(
    device: vk::Device,
    info: *const vk::BufferMemoryRequirementsInfo2<'_>,
    out: *mut vk::MemoryRequirements2<'_>,
) {
    Device::of(device)
        .below
        .get_buffer_memory_requirements2(&*info, &mut *out);
    (*out).memory_requirements.memory_type_bits = ALL_TYPES;
}
