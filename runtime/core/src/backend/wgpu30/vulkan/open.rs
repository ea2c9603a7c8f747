//! Opens a device with the extensions and the queues that allfold uses.

use ash::khr;
use ash::vk::{self, QueueFlags};
use wgpu::hal::vulkan::CreateDeviceCallbackArgs;

use super::{Api, EXTENSIONS};
use crate::backend::wgpu30::adapters::Opened;
use crate::backend::wgpu30::errors::not_opened;
use crate::{ErrorKind, Result};

/// The family and the index of the queues for downloads and for uploads. They may be one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SpareQueues(pub(super) [(u32, u32); 2]);

impl SpareQueues {
    /// Transfer queues, which are a card's copy engines, and else compute queues. wgpu has family 0.
    fn find(families: &[vk::QueueFamilyProperties]) -> Option<Self> {
        // A video family can copy too, but slowly.
        let harmless = QueueFlags::SPARSE_BINDING | QueueFlags::PROTECTED;
        let of_kind = |kind: QueueFlags| {
            ((0..).zip(families).skip(1))
                .filter(move |(_, family)| {
                    !(family.queue_flags & !harmless).is_empty()
                        && family.queue_flags & !harmless | QueueFlags::TRANSFER == kind
                })
                .flat_map(|(number, family)| (0..family.queue_count).map(move |i| (number, i)))
        };
        let mut queues = of_kind(QueueFlags::TRANSFER)
            .chain(of_kind(QueueFlags::COMPUTE | QueueFlags::TRANSFER));
        let first = queues.next()?;
        Some(Self([first, queues.next().unwrap_or(first)]))
    }

    /// Each family once, with the number of its queues.
    pub(super) fn families(self) -> impl Iterator<Item = (u32, usize)> {
        let [(first, _), (second, index)] = self.0;
        let other = (first != second).then_some((first, 1));
        other.into_iter().chain([(second, index as usize + 1)])
    }
}

/// Opens `adapter` with those of [`EXTENSIONS`] that it has, or `None` if it is not a Vulkan one.
/// The descriptor must be one that the adapter supports.
pub(in crate::backend::wgpu30) fn open(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor<'_>,
    wants_copy_queues: bool,
) -> Option<Result<Opened>> {
    // SAFETY: we destroy nothing of wgpu's.
    let hal = unsafe { adapter.as_hal::<Api>() }?;
    let (offered, instance) = (hal.physical_device_capabilities(), hal.shared_instance());
    let version = (offered.properties().api_version).min(instance.instance_api_version());
    // SAFETY: the physical device belongs to this instance.
    let families = unsafe {
        (instance.raw_instance())
            .get_physical_device_queue_family_properties(hal.raw_physical_device())
    };
    // wgpu's barriers name family 0, which for a `CONCURRENT` buffer takes synchronization2.
    let spare = SpareQueues::find(&families).filter(|_| {
        wants_copy_queues
            && version >= vk::API_VERSION_1_2
            && offered.supports_extension(khr::synchronization2::NAME)
    });
    // The extensions build on others that are core from 1.1.
    let mut names = Vec::from_iter(EXTENSIONS.iter().filter(|_| version >= vk::API_VERSION_1_1));
    if spare.is_some() {
        names.extend([
            &khr::synchronization2::NAME,
            &khr::external_semaphore_fd::NAME,
        ]);
    }
    let barriers =
        &mut vk::PhysicalDeviceSynchronization2Features::default().synchronization2(true);
    // A transfer queue can't reset its own timestamps.
    let resets = &mut vk::PhysicalDeviceHostQueryResetFeatures::default().host_query_reset(true);
    let add = callback(move |arguments| {
        for &name in names {
            if offered.supports_extension(name) && !arguments.extensions.contains(&name) {
                arguments.extensions.push(name);
            }
        }
        let Some(spare) = spare else { return };
        (arguments.queue_create_infos).extend(spare.families().map(|(family, count)| {
            vk::DeviceQueueCreateInfo::default()
                .queue_family_index(family)
                .queue_priorities(&[1.0; 2][..count])
        }));
        *arguments.create_info = arguments.create_info.push_next(barriers).push_next(resets);
    });
    let (features, limits) = (descriptor.required_features, &descriptor.required_limits);
    // SAFETY: the caller has checked the features and limits. Only offered extensions and queues
    // are added, and two features that Vulkan 1.2 and the extension require.
    let opened =
        unsafe { hal.open_with_callback(features, limits, &descriptor.memory_hints, Some(add)) };
    let opened = opened.map_err(|error| not_opened(error, ErrorKind::Device));
    Some(opened.and_then(|opened| {
        // SAFETY: it was opened from this adapter, with this descriptor.
        unsafe { adapter.create_device_from_hal(opened, descriptor) }
            .map(|(device, queue)| (device, queue, spare))
            .map_err(|error| not_opened(error, ErrorKind::Device))
    }))
}

/// Gives a closure the lifetimes that wgpu wants.
fn callback<'a>(
    add: impl FnOnce(CreateDeviceCallbackArgs<'_, '_, 'a>) + 'a,
) -> Box<wgpu::hal::vulkan::CreateDeviceCallback<'a>> {
    Box::new(add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transfer_queues_come_first_then_compute_queues_and_never_video_ones() {
        let (copy, compute) = (QueueFlags::TRANSFER, QueueFlags::COMPUTE);
        let sparse = QueueFlags::SPARSE_BINDING;
        let find = |others: &[(QueueFlags, u32)]| {
            let general = (QueueFlags::GRAPHICS | compute | copy, 16);
            let families = [general].into_iter().chain(others.iter().copied());
            let families = families.map(|(queue_flags, queue_count)| vk::QueueFamilyProperties {
                queue_flags,
                queue_count,
                ..Default::default()
            });
            SpareQueues::find(&Vec::from_iter(families)).map(|spare| spare.0)
        };
        let video = (copy | QueueFlags::VIDEO_DECODE_KHR, 1);
        let nvidia = [video, (compute | copy, 8), (copy | sparse, 2)];
        assert_eq!(find(&nvidia), Some([(3, 0), (3, 1)]));
        assert_eq!(find(&[(compute, 4), (sparse, 1)]), Some([(1, 0), (1, 1)]));
        assert_eq!(find(&[(compute, 4), (copy, 1)]), Some([(2, 0), (1, 0)]));
        assert_eq!(find(&[(copy, 1)]), Some([(1, 0), (1, 0)]));
        assert_eq!(find(&[video, (sparse, 1)]), None);
    }
}
