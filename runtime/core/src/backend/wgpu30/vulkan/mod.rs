//! What Vulkan offers beyond wgpu: external memory and timeline semaphores.
#![expect(unsafe_code, reason = "calls the driver")]

mod clock;
mod memory;
mod timeline;

use std::ffi::CStr;

use allfold_plan::SlotKind;
use ash::{ext, khr, vk};
use smallvec::SmallVec;
use wgpu::hal::api::Vulkan as Api;

pub(super) use self::memory::Exportable;
pub(super) use self::timeline::Timeline;
use super::errors::not_opened;
use super::memory::Buffers;
use crate::backend::{Pages, Role};
use crate::{Error, ErrorKind, Result};

/// The device extensions that allfold uses and wgpu does not enable by itself.
pub(crate) const EXTENSIONS: &[&CStr] = &[
    ext::external_memory_host::NAME,
    ext::queue_family_foreign::NAME,
    ext::calibrated_timestamps::NAME,
];

/// The native side of a wgpu device.
pub(super) struct Vulkan {
    /// Keeps every raw handle below alive.
    device: wgpu::Device,
    raw: ash::Device,
    instance: ash::Instance,
    physical: vk::PhysicalDevice,
    queue_family: u32,
    api_version: u32,
    timestamp_period_ns: f32,
    has_device_time: bool,
    extensions: Vec<&'static CStr>,
    host_memory: ext::external_memory_host::Device,
    memory_types: Vec<vk::MemoryPropertyFlags>,
    allocations: memory::Allocations,
}

impl Vulkan {
    /// `None` unless `device` is a Vulkan 1.1 one.
    pub(super) fn new(device: &wgpu::Device) -> Option<Self> {
        // SAFETY: we destroy nothing of wgpu's, and keep `device` for as long as its handles.
        let hal = unsafe { device.as_hal::<Api>() }?;
        let (shared, physical) = (hal.shared_instance(), hal.raw_physical_device());
        let instance = shared.raw_instance().clone();
        // SAFETY: `physical` belongs to `instance`.
        let (properties, memory) = unsafe {
            (
                instance.get_physical_device_properties(physical),
                instance.get_physical_device_memory_properties(physical),
            )
        };
        let api_version = properties.api_version.min(shared.instance_api_version());
        (api_version >= vk::API_VERSION_1_1).then(|| Self {
            device: device.clone(),
            raw: hal.raw_device().clone(),
            host_memory: ext::external_memory_host::Device::new(&instance, hal.raw_device()),
            instance,
            physical,
            queue_family: hal.queue_family_index(),
            api_version,
            timestamp_period_ns: properties.limits.timestamp_period,
            has_device_time: clock::has_device_time(&hal),
            extensions: hal.enabled_device_extensions().to_vec(),
            memory_types: (memory
                .memory_types_as_slice()
                .iter()
                .map(|t| t.property_flags))
            .collect(),
            allocations: memory::Allocations::new(properties.limits.max_memory_allocation_count),
        })
    }

    /// Whether the device can import [`Pages`].
    pub(super) fn host_import(&self) -> Result<(), String> {
        self.require(ext::external_memory_host::NAME)?;
        let features = self.buffer_features(vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT);
        if !features.contains(vk::ExternalMemoryFeatureFlags::IMPORTABLE)
            || features.contains(vk::ExternalMemoryFeatureFlags::DEDICATED_ONLY)
        {
            return Err("its driver does not import host memory as a buffer".to_owned());
        }
        let limits: vk::PhysicalDeviceExternalMemoryHostPropertiesEXT<'_> = self.properties();
        match limits.min_imported_host_pointer_alignment {
            ..=Pages::ALIGNMENT => Ok(()),
            bytes => Err(format!(
                "its driver wants host memory aligned to {bytes} bytes"
            )),
        }
    }

    /// The UUIDs that another device needs in order to share memory with this one.
    pub(super) fn export_domain(&self) -> Result<[[u8; 16]; 2], String> {
        if cfg!(not(unix)) {
            return Err("this system has no file descriptors".to_owned());
        }
        self.require(khr::external_memory_fd::NAME)?;
        let both =
            vk::ExternalMemoryFeatureFlags::EXPORTABLE | vk::ExternalMemoryFeatureFlags::IMPORTABLE;
        if !(self.buffer_features(vk::ExternalMemoryHandleTypeFlags::OPAQUE_FD)).contains(both) {
            return Err("its driver does not export buffers".to_owned());
        }
        let ids: vk::PhysicalDeviceIDProperties<'_> = self.properties();
        Ok([ids.device_uuid, ids.driver_uuid])
    }

    /// Command buffers that acquire `blocks` from the other devices, and release them again.
    /// They also carry the barriers to and from the host, which may read the same pages.
    pub(super) fn ownership_transfers(
        &self,
        blocks: &[&Buffers],
    ) -> Result<[wgpu::CommandBuffer; 2]> {
        use vk::{AccessFlags as Access, PipelineStageFlags as Stage};
        let has_foreign = self.extensions.contains(&ext::queue_family_foreign::NAME);
        let (reads, writes) = (
            Access::TRANSFER_READ | Access::SHADER_READ,
            Access::TRANSFER_WRITE | Access::SHADER_WRITE,
        );
        let (mut acquires, mut releases) = (SmallVec::<[_; 8]>::new(), SmallVec::<[_; 8]>::new());
        for block in blocks {
            let others = match block.role {
                Role::Slot(SlotKind::SharedPages) if has_foreign => vk::QUEUE_FAMILY_FOREIGN_EXT,
                _ => vk::QUEUE_FAMILY_EXTERNAL,
            };
            // SAFETY: the steps between the two barriers use this buffer through wgpu, which keeps
            // it alive until the submission is complete.
            let raw = unsafe { block.parts[0].as_hal::<Api>().map(|hal| hal.raw_handle()) };
            let barrier = vk::BufferMemoryBarrier::default()
                .buffer(raw.ok_or_else(|| Error::device("the device was lost"))?)
                .size(vk::WHOLE_SIZE);
            let acquire = barrier
                .src_queue_family_index(others)
                .dst_access_mask(reads | writes);
            acquires.push(acquire.dst_queue_family_index(self.queue_family));
            let release = barrier
                .dst_queue_family_index(others)
                .src_access_mask(writes);
            releases.push(release.src_queue_family_index(self.queue_family));
        }
        let record = |label, [from, to]: [Access; 2], stages: [Stage; 2], owners: &[_]| {
            let work = Stage::TRANSFER | Stage::COMPUTE_SHADER;
            let host = [vk::MemoryBarrier::default()
                .src_access_mask(from)
                .dst_access_mask(to)];
            let flags = vk::DependencyFlags::empty();
            let mut encoder = super::encoder(&self.device, label);
            // SAFETY: the encoder is open, takes no wgpu command, and is left for wgpu to end.
            unsafe {
                encoder.as_hal_mut::<Api, _, _>(|hal| {
                    if let Some(commands) = hal.map(|hal| hal.raw_handle()) {
                        let [from, to] = stages;
                        self.raw
                            .cmd_pipeline_barrier(commands, from, to, flags, &host, &[], &[]);
                        self.raw.cmd_pipeline_barrier(
                            commands,
                            work,
                            work,
                            flags,
                            &[],
                            owners,
                            &[],
                        );
                    }
                });
            }
            encoder.finish()
        };
        let work = Stage::TRANSFER | Stage::COMPUTE_SHADER;
        Ok([
            record(
                "allfold acquire",
                [Access::HOST_WRITE, reads | writes],
                [Stage::HOST, work],
                &acquires,
            ),
            record(
                "allfold release",
                [writes, Access::HOST_READ],
                [work, Stage::HOST],
                &releases,
            ),
        ])
    }

    fn require(&self, extension: &CStr) -> Result<(), String> {
        if self.extensions.contains(&extension) {
            return Ok(());
        }
        // SAFETY: `physical` belongs to `instance`.
        let offered = unsafe {
            self.instance
                .enumerate_device_extension_properties(self.physical)
        };
        let is_it =
            |offer: &vk::ExtensionProperties| offer.extension_name_as_c_str() == Ok(extension);
        let name = extension.to_string_lossy();
        Err(match offered.unwrap_or_default().iter().any(is_it) {
            true => format!("its device was opened without {name}"),
            false => format!("its driver lacks {name}"),
        })
    }

    fn buffer_features(
        &self,
        handle: vk::ExternalMemoryHandleTypeFlags,
    ) -> vk::ExternalMemoryFeatureFlags {
        let buffer = vk::PhysicalDeviceExternalBufferInfo::default()
            .usage(memory::USAGE)
            .handle_type(handle);
        let mut answer = vk::ExternalBufferProperties::default();
        // SAFETY: the query is core in Vulkan 1.1, and the caller has checked the handle's extension.
        unsafe {
            (self.instance).get_physical_device_external_buffer_properties(
                self.physical,
                &buffer,
                &mut answer,
            );
        }
        answer.external_memory_properties.external_memory_features
    }

    fn properties<T: vk::ExtendsPhysicalDeviceProperties2 + Default>(&self) -> T {
        let mut answer = T::default();
        let mut chain = vk::PhysicalDeviceProperties2::default().push_next(&mut answer);
        // SAFETY: the query is core in Vulkan 1.1, and the caller has checked `T`'s extension.
        unsafe {
            self.instance
                .get_physical_device_properties2(self.physical, &mut chain)
        };
        answer
    }
}

/// Opens `adapter` with those of [`EXTENSIONS`] that it has, or `None` if it is not a Vulkan one.
/// The descriptor must be one that the adapter supports.
pub(super) fn open(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor<'_>,
) -> Option<Result<(wgpu::Device, wgpu::Queue)>> {
    // SAFETY: we destroy nothing of wgpu's.
    let hal = unsafe { adapter.as_hal::<Api>() }?;
    let offered = hal.physical_device_capabilities();
    // The extensions build on others that are core from 1.1.
    let version =
        (offered.properties().api_version).min(hal.shared_instance().instance_api_version());
    let add = Box::new(
        |arguments: wgpu::hal::vulkan::CreateDeviceCallbackArgs<'_, '_, '_>| {
            for &name in EXTENSIONS.iter().filter(|_| version >= vk::API_VERSION_1_1) {
                if offered.supports_extension(name) && !arguments.extensions.contains(&name) {
                    arguments.extensions.push(name);
                }
            }
        },
    );
    let (features, limits) = (descriptor.required_features, &descriptor.required_limits);
    // SAFETY: the caller has checked the features and limits, and only offered extensions are added.
    let opened =
        unsafe { hal.open_with_callback(features, limits, &descriptor.memory_hints, Some(add)) };
    let opened = opened.map_err(|error| not_opened(error, ErrorKind::Device));
    Some(opened.and_then(|opened| {
        // SAFETY: it was opened from this adapter, with this descriptor.
        unsafe { adapter.create_device_from_hal(opened, descriptor) }
            .map_err(|error| not_opened(error, ErrorKind::Device))
    }))
}

/// `false` if `device` is provably from another instance.
pub(super) fn may_belong_to(device: &wgpu::Device, instance: &wgpu::Instance) -> bool {
    // SAFETY: the handles are only compared.
    let (device, instance) = unsafe { (device.as_hal::<Api>(), instance.as_hal::<Api>()) };
    let wanted = instance.map(|hal| hal.shared_instance().raw_instance().handle());
    device.is_none_or(|hal| Some(hal.shared_instance().raw_instance().handle()) == wanted)
}

/// `false` if `queue` is provably another device's.
pub(super) fn may_serve(queue: &wgpu::Queue, device: &wgpu::Device) -> bool {
    // SAFETY: the handles are only compared.
    let (queue, device) = unsafe { (queue.as_hal::<Api>(), device.as_hal::<Api>()) };
    queue.map(|hal| hal.raw_device().handle()) == device.map(|hal| hal.raw_device().handle())
}

fn failed(call: &'static str) -> impl Fn(vk::Result) -> Error {
    move |result| match result {
        vk::Result::ERROR_DEVICE_LOST => Error::device("the device was lost"),
        vk::Result::ERROR_OUT_OF_HOST_MEMORY
        | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
        | vk::Result::ERROR_TOO_MANY_OBJECTS => Error::new(
            ErrorKind::OutOfMemory,
            format_args!("{call} returned {result:?}"),
        ),
        _ => Error::device(format_args!("{call} returned {result:?}")),
    }
}
