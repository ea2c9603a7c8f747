//! The counter behind timestamp queries.

use ash::{ext, vk};

use super::{Vulkan, failed};
use crate::Result;

impl Vulkan {
    /// How many submits have had commands, if allfold created the device.
    pub(crate) fn submits(&self) -> Option<u64> {
        super::logical::submits(self.raw.handle())
    }

    /// The valid bits of timestamps that wgpu reports with `period_ns`.
    pub(crate) fn timestamp_bits(&self, period_ns: f32) -> u32 {
        match self.reports_raw_ticks(period_ns) {
            true => self.valid_bits(self.queue_family),
            false => 64,
        }
    }

    /// Whether the timestamps of `family` can stand among wgpu's. Only calibrated timestamps
    /// promise one counter for all queues.
    pub(super) fn shares_clock(&self, family: u32, period_ns: f32) -> bool {
        self.has_device_time
            && self.reports_raw_ticks(period_ns)
            && self.valid_bits(family) >= self.valid_bits(self.queue_family).max(1)
    }

    fn valid_bits(&self, family: u32) -> u32 {
        // SAFETY: `physical` belongs to `instance`.
        let families = unsafe {
            self.instance
                .get_physical_device_queue_family_properties(self.physical)
        };
        families[family as usize].timestamp_valid_bits
    }

    /// The counter's value now, if the driver can tell it without a submit.
    pub(crate) fn device_time(&self, period_ns: f32) -> Option<Result<u64>> {
        if !self.has_device_time || !self.reports_raw_ticks(period_ns) {
            return None;
        }
        let functions = ext::calibrated_timestamps::Device::new(&self.instance, &self.raw);
        let domain =
            vk::CalibratedTimestampInfoEXT::default().time_domain(vk::TimeDomainEXT::DEVICE);
        // SAFETY: the extension is enabled, and the device lists this domain.
        let read = unsafe { functions.get_calibrated_timestamps(&[domain]) };
        Some(
            read.map(|(ticks, _)| ticks[0])
                .map_err(failed("vkGetCalibratedTimestampsEXT")),
        )
    }

    /// An instance flag can make wgpu scale timestamps to nanoseconds.
    fn reports_raw_ticks(&self, period_ns: f32) -> bool {
        period_ns == self.timestamp_period_ns
    }
}

/// Whether `hal` can read its own counter from the host.
pub(super) fn has_device_time(hal: &wgpu::hal::vulkan::Device) -> bool {
    if !hal
        .enabled_device_extensions()
        .contains(&ext::calibrated_timestamps::NAME)
    {
        return false;
    }
    let shared = hal.shared_instance();
    let functions =
        ext::calibrated_timestamps::Instance::new(shared.entry(), shared.raw_instance());
    // SAFETY: the physical device belongs to this instance, and has the extension.
    let domains = unsafe {
        functions.get_physical_device_calibrateable_time_domains(hal.raw_physical_device())
    };
    domains.is_ok_and(|domains| domains.contains(&vk::TimeDomainEXT::DEVICE))
}
