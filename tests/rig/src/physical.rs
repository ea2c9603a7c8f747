//! What a card says about itself.

use std::ffi::{CStr, CString, c_char};

use ash::vk::{self, MemoryPropertyFlags as Memory, PhysicalDevice, QueueFlags};
use ash::{ext, khr};

use crate::abi::{enumerate, find_mut, hooks};
use crate::loader::Instance;
use crate::machine::{Card, Family};

/// The extensions that the rig implements itself.
pub(crate) const OWN_EXTENSIONS: [&CStr; 5] = [
    ext::memory_budget::NAME,
    ext::pci_bus_info::NAME,
    ext::queue_family_foreign::NAME,
    khr::external_memory_fd::NAME,
    khr::external_semaphore_fd::NAME,
];

/// These would hand lavapipe the rig's objects, or describe lavapipe's.
const HIDDEN_EXTENSIONS: [&CStr; 7] = [
    c"VK_EXT_external_memory_dma_buf",
    c"VK_EXT_image_drm_format_modifier",
    c"VK_EXT_map_memory_placed",
    c"VK_KHR_external_fence_fd",
    c"VK_KHR_map_memory2",
    c"VK_KHR_maintenance9",
    c"VK_KHR_push_descriptor",
];

pub(crate) const DEVICE_LOCAL_TYPE: u32 = 0;
pub(crate) const CACHED_TYPE: u32 = 2;
pub(crate) const ALL_TYPES: u32 = 0b111;

hooks! {
    PFN_vkGetPhysicalDeviceProperties => properties,
    PFN_vkGetPhysicalDeviceProperties2 => properties2,
    PFN_vkGetPhysicalDeviceMemoryProperties => memory_properties,
    PFN_vkGetPhysicalDeviceMemoryProperties2 => memory_properties2,
    PFN_vkGetPhysicalDeviceQueueFamilyProperties => family_properties,
    PFN_vkGetPhysicalDeviceQueueFamilyProperties2 => family_properties2,
    PFN_vkGetPhysicalDeviceExternalSemaphoreProperties => semaphore_properties,
    PFN_vkEnumerateDeviceExtensionProperties => extension_properties,
    PFN_vkCreateDevice => crate::device::create,
}

fn disguise(card: &Card, properties: &mut vk::PhysicalDeviceProperties) {
    let name = CString::new(format!("Rig card {} ({})", card.index, card.profile.name));
    *properties = (properties.device_name(&name.expect("no zero"))).expect("a short name");
    properties.api_version = properties.api_version.min(vk::API_VERSION_1_3);
    properties.vendor_id = card.profile.vendor;
    properties.device_type = match card.settings.lock().is_integrated {
        true => vk::PhysicalDeviceType::INTEGRATED_GPU,
        false => vk::PhysicalDeviceType::DISCRETE_GPU,
    };
    properties.limits.max_memory_allocation_count = 4096;
    properties.limits.timestamp_period = 1.0;
}

fn uuid(text: String) -> [u8; 16] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

unsafe extern "system" fn properties(
    physical: PhysicalDevice,
    out: *mut vk::PhysicalDeviceProperties,
) {
    let instance = Instance::of(physical);
    *out = instance.below.get_physical_device_properties(physical);
    disguise(instance.card(physical), &mut *out);
}

unsafe extern "system" fn properties2(
    physical: PhysicalDevice,
    out: *mut vk::PhysicalDeviceProperties2<'_>,
) {
    let (instance, out) = (Instance::of(physical), &mut *out);
    let card = instance.card(physical);
    instance
        .below
        .get_physical_device_properties2(physical, out);
    disguise(card, &mut out.properties);
    let uuids = (
        uuid(format!("rig card {}", card.index)),
        uuid(format!("rig {}", card.profile.name)),
    );
    if let Some(ids) = find_mut::<vk::PhysicalDeviceIDProperties<'_>>(out.p_next) {
        (ids.device_uuid, ids.driver_uuid) = uuids;
    }
    if let Some(ids) = find_mut::<vk::PhysicalDeviceVulkan11Properties<'_>>(out.p_next) {
        (ids.device_uuid, ids.driver_uuid) = uuids;
    }
    if let Some(pci) = find_mut::<vk::PhysicalDevicePCIBusInfoPropertiesEXT<'_>>(out.p_next) {
        *pci = (pci.pci_domain(0).pci_bus(card.index as u32 + 1))
            .pci_device(0)
            .pci_function(0);
    }
}

unsafe extern "system" fn memory_properties(
    physical: PhysicalDevice,
    out: *mut vk::PhysicalDeviceMemoryProperties,
) {
    let size = Instance::of(physical)
        .card(physical)
        .settings
        .lock()
        .heap_bytes();
    let kind = |heap_index, property_flags| vk::MemoryType {
        property_flags,
        heap_index,
    };
    let heap = |flags| vk::MemoryHeap { size, flags };
    let write_combined = Memory::HOST_VISIBLE | Memory::HOST_COHERENT;
    *out = vk::PhysicalDeviceMemoryProperties::default()
        .memory_types(&[
            kind(0, Memory::DEVICE_LOCAL),
            kind(1, write_combined),
            kind(1, write_combined | Memory::HOST_CACHED),
        ])
        .memory_heaps(&[
            heap(vk::MemoryHeapFlags::DEVICE_LOCAL),
            heap(vk::MemoryHeapFlags::empty()),
        ]);
}

unsafe extern "system" fn memory_properties2(
    physical: PhysicalDevice,
    out: *mut vk::PhysicalDeviceMemoryProperties2<'_>,
) {
    memory_properties(physical, &raw mut (*out).memory_properties);
    if let Some(budget) = find_mut::<vk::PhysicalDeviceMemoryBudgetPropertiesEXT<'_>>((*out).p_next)
    {
        let instance = Instance::of(physical);
        let card = instance.card(physical);
        let (size, [local, host]) = (card.settings.lock().heap_bytes(), card.heap_usage());
        // What device memory has no room for lies in the host's heap, and is missing there.
        budget.heap_budget[..2]
            .copy_from_slice(&[size, size.saturating_sub(local.saturating_sub(size))]);
        budget.heap_usage[..2].copy_from_slice(&[local, host]);
    }
}

unsafe fn families(physical: PhysicalDevice) -> Vec<vk::QueueFamilyProperties> {
    let instance = Instance::of(physical);
    let card = instance.card(physical);
    let describe = |&(family, queue_count): &(Family, u32)| vk::QueueFamilyProperties {
        queue_flags: match family {
            Family::General => QueueFlags::GRAPHICS | QueueFlags::COMPUTE | QueueFlags::TRANSFER,
            Family::Compute => QueueFlags::COMPUTE | QueueFlags::TRANSFER,
            Family::Transfer => QueueFlags::TRANSFER,
        },
        queue_count,
        timestamp_valid_bits: card.settings.lock().timestamp_bits(),
        min_image_transfer_granularity: vk::Extent3D {
            width: 1,
            height: 1,
            depth: 1,
        },
    };
    card.profile.families.iter().map(describe).collect()
}

unsafe extern "system" fn family_properties(
    physical: PhysicalDevice,
    count: *mut u32,
    out: *mut vk::QueueFamilyProperties,
) {
    let _ = enumerate(&families(physical), count, out, |out, family| *out = family);
}

unsafe extern "system" fn family_properties2(
    physical: PhysicalDevice,
    count: *mut u32,
    out: *mut vk::QueueFamilyProperties2<'_>,
) {
    let _ = enumerate(&families(physical), count, out, |out, family| {
        out.queue_family_properties = family;
    });
}

unsafe extern "system" fn semaphore_properties(
    _: PhysicalDevice,
    info: *const vk::PhysicalDeviceExternalSemaphoreInfo<'_>,
    out: *mut vk::ExternalSemaphoreProperties<'_>,
) {
    use vk::ExternalSemaphoreFeatureFlags as Feature;
    let (handles, features) = match (*info).handle_type {
        handle @ vk::ExternalSemaphoreHandleTypeFlags::OPAQUE_FD => {
            (handle, Feature::EXPORTABLE | Feature::IMPORTABLE)
        }
        _ => Default::default(),
    };
    (*out).compatible_handle_types = handles;
    (*out).export_from_imported_handle_types = handles;
    (*out).external_semaphore_features = features;
}

unsafe extern "system" fn extension_properties(
    physical: PhysicalDevice,
    layer: *const c_char,
    count: *mut u32,
    out: *mut vk::ExtensionProperties,
) -> vk::Result {
    let below = &Instance::of(physical).below;
    if !layer.is_null() {
        return (below.fp_v1_0().enumerate_device_extension_properties)(
            physical, layer, count, out,
        );
    }
    let mut all = below
        .enumerate_device_extension_properties(physical)
        .unwrap_or_default();
    all.retain(|offer| {
        let name = offer.extension_name_as_c_str().unwrap_or_default();
        !HIDDEN_EXTENSIONS.contains(&name) && !OWN_EXTENSIONS.contains(&name)
    });
    let own = vk::ExtensionProperties::default().spec_version(1);
    all.extend(OWN_EXTENSIONS.map(|name| own.extension_name(name).expect("a short name")));
    enumerate(&all, count, out, |out, offer| *out = offer)
}
