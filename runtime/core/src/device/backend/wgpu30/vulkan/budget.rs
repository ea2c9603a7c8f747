//! Asks how much memory is left, on a driver whose allocations never say that it has run out.

use ash::vk;

use super::Vulkan;
use crate::device::backend::Role;
use crate::{Error, ErrorKind, Result};

/// What must stay free after an allocation. Allocators take up to 64 MiB for a smaller buffer, and
/// the user's buffers also leave room for the slots that calls and reads of them need.
const SLOT_HEADROOM_BYTES: u64 = 64 << 20;
const USER_HEADROOM_BYTES: u64 = 192 << 20;

impl Vulkan {
    /// Fails if `bytes` more for `role` would lose the device at its next submit.
    pub(crate) fn check_budget(&self, bytes: u64, role: Role) -> Result<()> {
        use allfold_plan::SlotKind::{Exported, Scratch, Transit};
        if !self.asks_budget {
            return Ok(());
        }
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut answer = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: the query is core in Vulkan 1.1. The driver offers the structure's extension,
        // which a query of the physical device does not need enabled.
        unsafe {
            (self.instance).get_physical_device_memory_properties2(self.physical, &mut answer);
        }
        let memory = answer.memory_properties;
        // The driver moves device memory to the host when it must, and an APU's heaps are one.
        let may_be_anywhere = self.is_integrated
            || matches!(role, Role::User | Role::Slot(Scratch | Transit | Exported));
        let free_bytes: u64 = (memory.memory_heaps_as_slice().iter().enumerate())
            .filter(|(_, heap)| {
                may_be_anywhere || !heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL)
            })
            .map(|(heap, _)| budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]))
            .sum();
        let room_bytes = free_bytes.saturating_sub(match role {
            Role::User => USER_HEADROOM_BYTES,
            Role::Slot(_) => SLOT_HEADROOM_BYTES,
        });
        if bytes <= room_bytes {
            return Ok(());
        }
        let message =
            format_args!("the device is out of memory; its budget leaves {room_bytes} bytes");
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }
}
