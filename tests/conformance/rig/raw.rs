//! A card opened through ash alone, with every queue family.
#![expect(unsafe_code, reason = "drives the rig with no wgpu in between")]

use std::cell::RefCell;

use allfold::wgpu30::wgpu;
use ash::prelude::VkResult;
use ash::vk::{
    self, AccessFlags as Access, ExternalMemoryHandleTypeFlags as Handle,
    PipelineStageFlags as Stage,
};
use ash::{ext, khr};

use crate::harness::rig::Rig;

/// The families of the `nvidia` profile.
pub(super) const GENERAL: u32 = 0;
pub(super) const TRANSFER: u32 = 1;
pub(super) const COMPUTE: u32 = 2;

pub(super) const BYTES: u64 = 1 << 16;
const TIMEOUT_NS: u64 = 60_000_000_000;

#[repr(C, align(4096))]
pub(super) struct Pages(pub(super) [u32; BYTES as usize / 4]);

/// Where a buffer's memory comes from.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Local,
    /// Local, and `CONCURRENT` between the three families.
    Concurrent,
    Cached,
    Exportable,
    Fd(i32),
    Pages(*mut Pages),
}

#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub(super) raw: vk::Buffer,
    pub(super) memory: vk::DeviceMemory,
}

/// A value of a timeline.
pub(super) type Point = (vk::Semaphore, u64);
type Cleanup = Box<dyn FnOnce(&ash::Device)>;

pub(super) struct Card {
    pub(super) instance: ash::Instance,
    pub(super) device: ash::Device,
    cleanups: RefCell<Vec<Cleanup>>,
}

pub(super) fn physical(rig: &Rig, card: usize) -> (ash::Instance, vk::PhysicalDevice) {
    // SAFETY: the rig's instance outlives the test that uses these.
    unsafe {
        let hal = rig.instance.as_hal::<wgpu::hal::api::Vulkan>().unwrap();
        let instance = hal.shared_instance().raw_instance().clone();
        let physical = instance.enumerate_physical_devices().unwrap()[card];
        (instance, physical)
    }
}

impl Card {
    pub(super) fn open(rig: &Rig, card: usize) -> Self {
        let (instance, physical) = physical(rig, card);
        let extensions = [
            ext::calibrated_timestamps::NAME,
            ext::external_memory_host::NAME,
            ext::queue_family_foreign::NAME,
            khr::external_memory_fd::NAME,
            khr::external_semaphore_fd::NAME,
        ]
        .map(|name| name.as_ptr());
        let mut features12 = vk::PhysicalDeviceVulkan12Features::default()
            .timeline_semaphore(true)
            .host_query_reset(true);
        let mut features13 = vk::PhysicalDeviceVulkan13Features::default().synchronization2(true);
        // SAFETY: here and below, handles are this device's and live until it is dropped, and the
        // validation layer checks the rest.
        let device = unsafe {
            let families = instance.get_physical_device_queue_family_properties(physical);
            let queue = vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0]);
            let queues: Vec<_> = (0..families.len() as u32)
                .map(|family| queue.queue_family_index(family))
                .collect();
            let info = vk::DeviceCreateInfo::default()
                .queue_create_infos(&queues)
                .enabled_extension_names(&extensions);
            instance.create_device(
                physical,
                &info.push_next(&mut features12).push_next(&mut features13),
                None,
            )
        };
        Self {
            instance,
            device: device.unwrap(),
            cleanups: RefCell::default(),
        }
    }

    pub(super) fn at_drop(&self, cleanup: impl FnOnce(&ash::Device) + 'static) {
        self.cleanups.borrow_mut().push(Box::new(cleanup));
    }

    pub(super) fn buffer(&self, source: Source) -> Buffer {
        self.try_buffer(source).unwrap()
    }

    pub(super) fn try_buffer(&self, source: Source) -> VkResult<Buffer> {
        use vk::BufferUsageFlags as Usage;
        let mut external =
            vk::ExternalMemoryBufferCreateInfo::default().handle_types(match source {
                Source::Exportable | Source::Fd(_) => Handle::OPAQUE_FD,
                Source::Pages(_) => Handle::HOST_ALLOCATION_EXT,
                _ => Handle::empty(),
            });
        let mut info = vk::BufferCreateInfo::default()
            .size(BYTES)
            .usage(Usage::TRANSFER_SRC | Usage::TRANSFER_DST);
        if let Source::Concurrent = source {
            info = info
                .sharing_mode(vk::SharingMode::CONCURRENT)
                .queue_family_indices(&[GENERAL, TRANSFER, COMPUTE]);
        }
        let mut export = vk::ExportMemoryAllocateInfo::default().handle_types(Handle::OPAQUE_FD);
        let mut fd = vk::ImportMemoryFdInfoKHR::default().handle_type(Handle::OPAQUE_FD);
        let mut host =
            vk::ImportMemoryHostPointerInfoEXT::default().handle_type(Handle::HOST_ALLOCATION_EXT);
        let local = vk::MemoryAllocateInfo::default().allocation_size(BYTES);
        let allocation = match source {
            Source::Local | Source::Concurrent => local,
            Source::Cached => local.memory_type_index(2),
            Source::Exportable => local.push_next(&mut export),
            Source::Fd(number) => {
                fd.fd = number;
                local.push_next(&mut fd)
            }
            Source::Pages(pages) => {
                host.p_host_pointer = pages.cast();
                local.memory_type_index(2).push_next(&mut host)
            }
        };
        // SAFETY: see `open`. Tests keep their pages for longer than their cards.
        unsafe {
            let memory = self.device.allocate_memory(&allocation, None)?;
            self.at_drop(move |device| device.free_memory(memory, None));
            let raw = self
                .device
                .create_buffer(&info.push_next(&mut external), None)?;
            self.at_drop(move |device| device.destroy_buffer(raw, None));
            self.device.bind_buffer_memory(raw, memory, 0)?;
            Ok(Buffer { raw, memory })
        }
    }

    pub(super) fn export(&self, buffer: Buffer) -> i32 {
        let info = vk::MemoryGetFdInfoKHR::default()
            .memory(buffer.memory)
            .handle_type(Handle::OPAQUE_FD);
        let functions = khr::external_memory_fd::Device::new(&self.instance, &self.device);
        // SAFETY: see `open`.
        unsafe { functions.get_memory_fd(&info) }.unwrap()
    }

    /// The last word of a buffer that no queue is writing.
    pub(super) fn read(&self, buffer: Buffer) -> VkResult<u32> {
        // SAFETY: see `open`. The mapping is one word long.
        unsafe {
            let mapping =
                self.device
                    .map_memory(buffer.memory, BYTES - 4, 4, Default::default())?;
            let word = *mapping.cast();
            self.device.unmap_memory(buffer.memory);
            Ok(word)
        }
    }

    /// The first value of a new timeline, which can be exported.
    pub(super) fn point(&self) -> Point {
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let mut export = vk::ExportSemaphoreCreateInfo::default()
            .handle_types(vk::ExternalSemaphoreHandleTypeFlags::OPAQUE_FD);
        let info = vk::SemaphoreCreateInfo::default()
            .push_next(&mut kind)
            .push_next(&mut export);
        // SAFETY: see `open`.
        unsafe {
            let semaphore = self.device.create_semaphore(&info, None).unwrap();
            self.at_drop(move |device| device.destroy_semaphore(semaphore, None));
            (semaphore, 1)
        }
    }

    pub(super) fn export_point(&self, (semaphore, _): Point) -> i32 {
        let info = vk::SemaphoreGetFdInfoKHR::default()
            .semaphore(semaphore)
            .handle_type(vk::ExternalSemaphoreHandleTypeFlags::OPAQUE_FD);
        let functions = khr::external_semaphore_fd::Device::new(&self.instance, &self.device);
        // SAFETY: see `open`.
        unsafe { functions.get_semaphore_fd(&info) }.unwrap()
    }

    /// The first value of the timeline `fd`, which stays the caller's if this fails.
    pub(super) fn import_point(&self, fd: i32) -> VkResult<Point> {
        let point = self.point();
        let info = vk::ImportSemaphoreFdInfoKHR::default()
            .semaphore(point.0)
            .handle_type(vk::ExternalSemaphoreHandleTypeFlags::OPAQUE_FD)
            .fd(fd);
        let functions = khr::external_semaphore_fd::Device::new(&self.instance, &self.device);
        // SAFETY: see `open`. The semaphore is unused.
        unsafe { functions.import_semaphore_fd(&info) }.map(|()| point)
    }

    pub(super) fn signal(&self, (semaphore, value): Point) {
        let info = vk::SemaphoreSignalInfo::default()
            .semaphore(semaphore)
            .value(value);
        // SAFETY: see `open`.
        unsafe { self.device.signal_semaphore(&info) }.unwrap();
    }

    pub(super) fn wait(&self, point: Point) -> VkResult<()> {
        self.wait_for(point, TIMEOUT_NS)
    }

    pub(super) fn wait_for(&self, (semaphore, value): Point, timeout_ns: u64) -> VkResult<()> {
        let (semaphores, values) = ([semaphore], [value]);
        let info = vk::SemaphoreWaitInfo::default()
            .semaphores(&semaphores)
            .values(&values);
        // SAFETY: see `open`.
        unsafe { self.device.wait_semaphores(&info, timeout_ns) }
    }

    /// Submits `steps` to run after `waits`, and gives the point that they signal.
    pub(super) fn submit(&self, family: u32, waits: &[Point], steps: &[Step]) -> Point {
        let (device, done) = (&self.device, self.point());
        let at = |&(semaphore, value): &Point| {
            vk::SemaphoreSubmitInfo::default()
                .semaphore(semaphore)
                .value(value)
                .stage_mask(vk::PipelineStageFlags2::ALL_COMMANDS)
        };
        let (waits, signals): (Vec<_>, _) = (waits.iter().map(at).collect(), [at(&done)]);
        let pool = vk::CommandPoolCreateInfo::default().queue_family_index(family);
        // SAFETY: see `open`.
        unsafe {
            let pool = device.create_command_pool(&pool, None).unwrap();
            self.at_drop(move |device| device.destroy_command_pool(pool, None));
            let info = vk::CommandBufferAllocateInfo::default()
                .command_pool(pool)
                .command_buffer_count(1);
            let commands = device.allocate_command_buffers(&info).unwrap()[0];
            device
                .begin_command_buffer(commands, &Default::default())
                .unwrap();
            steps.iter().for_each(|step| step.record(device, commands));
            device.end_command_buffer(commands).unwrap();
            let commands = [vk::CommandBufferSubmitInfo::default().command_buffer(commands)];
            let batch = vk::SubmitInfo2::default()
                .wait_semaphore_infos(&waits)
                .command_buffer_infos(&commands)
                .signal_semaphore_infos(&signals);
            device
                .queue_submit2(
                    device.get_device_queue(family, 0),
                    &[batch],
                    vk::Fence::null(),
                )
                .unwrap();
        }
        done
    }

    pub(super) fn run(&self, family: u32, waits: &[Point], steps: &[Step]) {
        self.wait(self.submit(family, waits, steps)).unwrap();
    }

    /// The last word of `buffer`, which `family` copies to the host after `waits` and `first`.
    pub(super) fn fetch(
        &self,
        family: u32,
        waits: &[Point],
        first: &[Step],
        buffer: Buffer,
    ) -> u32 {
        let host = self.buffer(Source::Cached);
        self.run(
            family,
            waits,
            &[first, &[Step::Copy(buffer, host), TO_HOST]].concat(),
        );
        self.read(host).unwrap()
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        // A failed test may have left a queue waiting for ever.
        if std::thread::panicking() {
            return;
        }
        // SAFETY: the device is idle or lost, and its objects go first.
        unsafe {
            let _ = self.device.device_wait_idle();
            self.cleanups
                .take()
                .into_iter()
                .rev()
                .for_each(|cleanup| cleanup(&self.device));
            self.device.destroy_device(None);
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Step {
    Fill(Buffer, u32),
    Copy(Buffer, Buffer),
    /// For all memory, from one stage and access to another.
    Barrier(Stage, Access, Stage, Access),
    /// A barrier from transfers to the host, for only the first bytes.
    PartToHost(Buffer, u64),
    /// A release or an acquire, from one family to another.
    Pass(Buffer, u32, u32),
    Stamp(vk::QueryPool, u32),
}

pub(super) const TO_HOST: Step = Step::Barrier(
    Stage::TRANSFER,
    Access::TRANSFER_WRITE,
    Stage::HOST,
    Access::HOST_READ,
);

impl Step {
    fn record(self, device: &ash::Device, commands: vk::CommandBuffer) {
        use vk::{AccessFlags2, PipelineStageFlags2};
        let after_transfers = |buffer: Buffer| {
            vk::BufferMemoryBarrier2::default()
                .buffer(buffer.raw)
                .src_stage_mask(PipelineStageFlags2::TRANSFER)
                .src_access_mask(AccessFlags2::TRANSFER_WRITE)
        };
        // SAFETY: see `Card::open`. The command buffer is recording.
        unsafe {
            let barrier = |barrier| {
                device.cmd_pipeline_barrier2(
                    commands,
                    &vk::DependencyInfo::default().buffer_memory_barriers(&[barrier]),
                );
            };
            match self {
                Self::Fill(buffer, word) => {
                    device.cmd_fill_buffer(commands, buffer.raw, 0, BYTES, word)
                }
                Self::Copy(from, to) => device.cmd_copy_buffer(
                    commands,
                    from.raw,
                    to.raw,
                    &[vk::BufferCopy::default().size(BYTES)],
                ),
                Self::Barrier(from, source, to, destination) => {
                    let all = [vk::MemoryBarrier::default()
                        .src_access_mask(source)
                        .dst_access_mask(destination)];
                    device.cmd_pipeline_barrier(
                        commands,
                        from,
                        to,
                        Default::default(),
                        &all,
                        &[],
                        &[],
                    );
                }
                Self::PartToHost(buffer, bytes) => barrier(
                    after_transfers(buffer)
                        .size(bytes)
                        .dst_stage_mask(PipelineStageFlags2::HOST)
                        .dst_access_mask(AccessFlags2::HOST_READ),
                ),
                Self::Pass(buffer, from, to) => barrier(
                    after_transfers(buffer)
                        .size(BYTES)
                        .src_queue_family_index(from)
                        .dst_queue_family_index(to)
                        .dst_stage_mask(PipelineStageFlags2::TRANSFER)
                        .dst_access_mask(AccessFlags2::TRANSFER_READ),
                ),
                Self::Stamp(pool, query) => {
                    device.cmd_write_timestamp(commands, Stage::BOTTOM_OF_PIPE, pool, query)
                }
            }
        }
    }
}
