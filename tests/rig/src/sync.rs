//! Semaphores and fences. All are timelines inside: a binary semaphore counts its signals, and a
//! fence is at 0 or 1.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use ash::vk::{self, AllocationCallbacks, Handle};

use crate::abi::{array, find, hooks, status};
use crate::device::Device;
use crate::export::{self, Export};
use crate::machine::unique;
use crate::timeline::{Point, Timeline};

/// How often a wait looks at what can't wake it: a lost card, or the other timelines of a wait
/// for any.
const LOOK_AROUND: Duration = Duration::from_millis(5);

/// Waits for all of `points`, or for any.
pub(crate) fn wait(device: &Device, points: &[Point], all: bool, timeout_ns: u64) -> vk::Result {
    let start = Instant::now();
    status(|| {
        loop {
            device.alive()?;
            let Some(point) = points.iter().find(|point| !point.is_reached()) else {
                return Ok(());
            };
            if !all && points.iter().any(Point::is_reached) {
                return Ok(());
            }
            let left = Duration::from_nanos(timeout_ns).checked_sub(start.elapsed());
            let left = left.ok_or(vk::Result::TIMEOUT)?;
            point.wait_for(left.min(LOOK_AROUND));
        }
    })
}

impl Device {
    pub(crate) fn timeline(&self, handle: impl Handle) -> Arc<Timeline> {
        self.objects.lock().timelines[&handle.as_raw()].clone()
    }

    /// Counts a queue's wait for `semaphore`, unless that is a binary one.
    pub(crate) fn count_wait(&self, semaphore: vk::Semaphore) {
        let is_imported = self.objects.lock().imported.contains(&semaphore.as_raw());
        let is_timeline = !self.timeline(semaphore).is_binary.load(SeqCst);
        self.card.add("timeline waits", is_timeline.into());
        self.card.add("imported waits", is_imported.into());
    }

    unsafe fn create_timeline<H: Handle>(
        &self,
        kind: vk::SemaphoreTypeCreateInfo<'_>,
        is_exportable: bool,
        out: *mut H,
    ) -> vk::Result {
        status(|| {
            self.card.allocate()?;
            let timeline = match is_exportable {
                true => Timeline::Exportable(Export::create(&self.card, 0)?),
                false => Timeline::default(),
            };
            let is_binary = kind.semaphore_type == vk::SemaphoreType::BINARY;
            timeline.is_binary.store(is_binary, SeqCst);
            timeline.value.store(kind.initial_value, SeqCst);
            let handle = unique();
            self.objects
                .lock()
                .timelines
                .insert(handle, Arc::new(timeline));
            self.card.add("live objects", 1);
            out.write(H::from_raw(handle));
            Ok(())
        })
    }
}

hooks! {
    PFN_vkCreateSemaphore => create_semaphore,
    PFN_vkDestroySemaphore => destroy,
    PFN_vkSignalSemaphore => signal_semaphore,
    PFN_vkWaitSemaphores => wait_semaphores,
    PFN_vkGetSemaphoreCounterValue => counter_value,
    PFN_vkGetSemaphoreFdKHR => get_fd,
    PFN_vkImportSemaphoreFdKHR => import_fd,
    PFN_vkCreateFence => create_fence,
    PFN_vkDestroyFence => destroy,
    PFN_vkResetFences => reset_fences,
    PFN_vkGetFenceStatus => fence_status,
    PFN_vkWaitForFences => wait_for_fences,
}

unsafe extern "system" fn create_semaphore(
    device: vk::Device,
    info: *const vk::SemaphoreCreateInfo<'_>,
    _: *const AllocationCallbacks<'_>,
    out: *mut vk::Semaphore,
) -> vk::Result {
    let kind = find::<vk::SemaphoreTypeCreateInfo<'_>>((*info).p_next)
        .copied()
        .unwrap_or_default();
    let export = find::<vk::ExportSemaphoreCreateInfo<'_>>((*info).p_next);
    let is_exportable = export.is_some_and(|export| !export.handle_types.is_empty());
    Device::of(device).create_timeline(kind, is_exportable, out)
}

unsafe extern "system" fn destroy<H: Handle>(
    device: vk::Device,
    handle: H,
    _: *const AllocationCallbacks<'_>,
) {
    let device = Device::of(device);
    let handle = handle.as_raw();
    device.objects.lock().imported.remove(&handle);
    device.destroyed(device.objects.lock().timelines.remove(&handle));
}

unsafe extern "system" fn signal_semaphore(
    device: vk::Device,
    info: *const vk::SemaphoreSignalInfo<'_>,
) -> vk::Result {
    Point(
        Device::of(device).timeline((*info).semaphore),
        (*info).value,
    )
    .signal();
    vk::Result::SUCCESS
}

unsafe extern "system" fn wait_semaphores(
    device: vk::Device,
    info: *const vk::SemaphoreWaitInfo<'_>,
    timeout_ns: u64,
) -> vk::Result {
    let (device, info) = (Device::of(device), &*info);
    let points: Vec<_> = (array(info.p_semaphores, info.semaphore_count).iter())
        .zip(array(info.p_values, info.semaphore_count))
        .map(|(&semaphore, &value)| Point(device.timeline(semaphore), value))
        .collect();
    let all = !info.flags.contains(vk::SemaphoreWaitFlags::ANY);
    match wait(&device, &points, all, timeout_ns) {
        vk::Result::ERROR_DEVICE_LOST if device.card.settings.lock().quiet_loss => {
            vk::Result::SUCCESS
        }
        result => result,
    }
}

unsafe extern "system" fn counter_value(
    device: vk::Device,
    semaphore: vk::Semaphore,
    out: *mut u64,
) -> vk::Result {
    let device = Device::of(device);
    *out = device.timeline(semaphore).value.load(SeqCst);
    status(|| device.alive())
}

unsafe extern "system" fn get_fd(
    device: vk::Device,
    info: *const vk::SemaphoreGetFdInfoKHR<'_>,
    out: *mut i32,
) -> vk::Result {
    let device = Device::of(device);
    status(|| {
        let Timeline::Exportable(export) = &*device.timeline((*info).semaphore) else {
            return Err(vk::Result::ERROR_UNKNOWN);
        };
        *out = export.share()?;
        device.card.add("exported timelines", 1);
        Ok(())
    })
}

unsafe extern "system" fn import_fd(
    device: vk::Device,
    info: *const vk::ImportSemaphoreFdInfoKHR<'_>,
) -> vk::Result {
    let (device, info) = (Device::of(device), &*info);
    status(|| {
        let timeline = Arc::new(Timeline::Exportable(Export::import(
            &device.card,
            info.fd,
            0,
        )?));
        let mut objects = device.objects.lock();
        objects.timelines.insert(info.semaphore.as_raw(), timeline);
        objects.imported.insert(info.semaphore.as_raw());
        export::consume(info.fd);
        device.card.add("imported timelines", 1);
        Ok(())
    })
}

unsafe extern "system" fn create_fence(
    device: vk::Device,
    info: *const vk::FenceCreateInfo<'_>,
    _: *const AllocationCallbacks<'_>,
    out: *mut vk::Fence,
) -> vk::Result {
    let is_signalled = (*info).flags.contains(vk::FenceCreateFlags::SIGNALED);
    let kind = vk::SemaphoreTypeCreateInfo::default()
        .semaphore_type(vk::SemaphoreType::TIMELINE)
        .initial_value(is_signalled.into());
    Device::of(device).create_timeline(kind, false, out)
}

unsafe extern "system" fn reset_fences(
    device: vk::Device,
    count: u32,
    fences: *const vk::Fence,
) -> vk::Result {
    for &fence in array(fences, count) {
        Device::of(device).timeline(fence).value.store(0, SeqCst);
    }
    vk::Result::SUCCESS
}

unsafe extern "system" fn fence_status(device: vk::Device, fence: vk::Fence) -> vk::Result {
    match wait_for_fences(device, 1, &fence, vk::TRUE, 0) {
        vk::Result::TIMEOUT => vk::Result::NOT_READY,
        other => other,
    }
}

unsafe extern "system" fn wait_for_fences(
    device: vk::Device,
    count: u32,
    fences: *const vk::Fence,
    all: vk::Bool32,
    timeout_ns: u64,
) -> vk::Result {
    let device = Device::of(device);
    let points: Vec<_> = (array(fences, count).iter())
        .map(|&fence| Point(device.timeline(fence), 1))
        .collect();
    wait(&device, &points, all == vk::TRUE, timeout_ns)
}
