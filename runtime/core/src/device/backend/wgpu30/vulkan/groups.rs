//! Device groups, as which Vulkan shows cards that SLI or NVLink joins.

use ash::vk;

use super::Api;

/// The groups that `adapters` are in, as positions among them.
pub(in crate::device::backend::wgpu30) fn device_groups(
    instance: &wgpu::Instance,
    adapters: &[wgpu::Adapter],
) -> Vec<Vec<usize>> {
    // SAFETY: we destroy nothing of wgpu's.
    let hal = unsafe { instance.as_hal::<Api>() };
    let shared = hal.map(|hal| hal.shared_instance());
    let Some(shared) = shared.filter(|it| it.instance_api_version() >= vk::API_VERSION_1_1) else {
        return Vec::new();
    };
    let raw = shared.raw_instance();
    // SAFETY: the query is core in Vulkan 1.1.
    let count = unsafe { raw.enumerate_physical_device_groups_len() };
    let mut groups = vec![vk::PhysicalDeviceGroupProperties::default(); count.unwrap_or(0)];
    // SAFETY: as above, and the call is told how many entries there are.
    if groups.is_empty() || unsafe { raw.enumerate_physical_device_groups(&mut groups) }.is_err() {
        return Vec::new();
    }
    let members = |group: &vk::PhysicalDeviceGroupProperties<'_>| {
        let is_member = |&position: &usize| {
            // SAFETY: the handle is only compared.
            let hal = unsafe { adapters[position].as_hal::<Api>() };
            hal.is_some_and(|hal| {
                (group.physical_devices_as_slice()).contains(&hal.raw_physical_device())
            })
        };
        Vec::from_iter((0..adapters.len()).filter(is_member))
    };
    let mut groups = Vec::from_iter(groups.iter().map(members).filter(|group| !group.is_empty()));
    groups.sort();
    groups
}
