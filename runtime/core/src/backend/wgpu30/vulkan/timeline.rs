//! A timeline semaphore that wgpu's queue signals and the host waits on.

use std::time::Instant;

use ash::{khr, vk};

use super::{Api, Vulkan, failed};
use crate::Result;

/// Its owner drops it only when no signal is pending.
pub(crate) struct Timeline {
    semaphore: vk::Semaphore,
    raw: ash::Device,
    /// The functions from before Vulkan 1.2, where the device uses those.
    extension: Option<khr::timeline_semaphore::Device>,
    _device: wgpu::Device,
}

impl Vulkan {
    /// A new timeline at 0, or `None` if the device has no timelines.
    pub(crate) fn timeline(&self) -> Result<Option<Timeline>> {
        let extended = self.extensions.contains(&khr::timeline_semaphore::NAME);
        if !extended && self.api_version < vk::API_VERSION_1_2 {
            return Ok(None);
        }
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: both the extension and Vulkan 1.2 require the `timelineSemaphore` feature, and
        // wgpu enables it wherever it is offered.
        let semaphore = unsafe { self.raw.create_semaphore(&info, None) };
        Ok(Some(Timeline {
            semaphore: semaphore.map_err(failed("vkCreateSemaphore"))?,
            raw: self.raw.clone(),
            extension: extended
                .then(|| khr::timeline_semaphore::Device::new(&self.instance, &self.raw)),
            _device: self.device.clone(),
        }))
    }
}

impl Timeline {
    /// Has the next submit on `queue`, by any thread, signal `value`, which must exceed all before.
    pub(crate) fn stage_signal(&self, queue: &wgpu::Queue, value: u64) {
        // SAFETY: the queue is this device's, and the lane unstages a signal that was not sent.
        if let Some(hal) = unsafe { queue.as_hal::<Api>() } {
            hal.add_signal_semaphore(self.semaphore, Some(value));
        }
    }

    /// Takes a staged signal back, and says whether there was one.
    pub(crate) fn unstage_signal(&self, queue: &wgpu::Queue) -> bool {
        // SAFETY: this removes only our own semaphore.
        let hal = unsafe { queue.as_hal::<Api>() };
        hal.is_none_or(|hal| hal.remove_signal_semaphore(self.semaphore))
    }

    pub(crate) fn value(&self) -> Result<u64> {
        // SAFETY: the semaphore is a live timeline of this device.
        let value = unsafe {
            match &self.extension {
                Some(extension) => extension.get_semaphore_counter_value(self.semaphore),
                None => self.raw.get_semaphore_counter_value(self.semaphore),
            }
        };
        value.map_err(failed("vkGetSemaphoreCounterValue"))
    }

    /// Sleeps until the timeline reaches `value`, and says whether it did before `until`.
    pub(crate) fn wait_until(&self, value: u64, until: Instant) -> Result<bool> {
        let (semaphores, values) = ([self.semaphore], [value]);
        let info = vk::SemaphoreWaitInfo::default()
            .semaphores(&semaphores)
            .values(&values);
        let timeout_ns = until.saturating_duration_since(Instant::now()).as_nanos() as u64;
        // SAFETY: the semaphore is a live timeline of this device.
        let waited = unsafe {
            match &self.extension {
                Some(extension) => extension.wait_semaphores(&info, timeout_ns),
                None => self.raw.wait_semaphores(&info, timeout_ns),
            }
        };
        match waited {
            Ok(()) => Ok(true),
            Err(vk::Result::TIMEOUT) => Ok(false),
            Err(result) => Err(failed("vkWaitSemaphores")(result)),
        }
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: the lane has seen its last signal or the device's loss, and otherwise leaks this.
        unsafe { self.raw.destroy_semaphore(self.semaphore, None) };
    }
}
