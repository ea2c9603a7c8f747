//! The logical devices that allfold creates, and lends to wgpu.
//!
//! wgpu takes a device's functions from its creator. Those that it gets here lock the device's
//! queues, so whatever a program does through wgpu is kept apart from allfold's submits:
//!
//! - `vkDeviceWaitIdle`, which wgpu calls to resize or drop a surface, needs every queue to itself.
//! - `vkQueueSubmit` may run beside one on another queue, unless the driver can't bear that.
//! - `vkQueueWaitIdle`, which wgpu calls to drop a queue, may run beside any call on another queue.
//!
//! wgpu loads `vkQueuePresentKHR` by itself, so that takes no lock.
//!
//! allfold can also [append] a command buffer of its own to a submit of wgpu's.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ash::vk::{self, Handle};
use parking_lot::{ReentrantMutex, RwLock};
use smallvec::SmallVec;

use super::{Quirks, failed};
use crate::{Error, Result};

/// Held while a device is created and its functions are loaded, and while one is destroyed. The
/// Vulkan loader reads its list of devices for the one, and frees from it with no lock for the
/// other (Vulkan-Loader issue 2018). It lets only one thread into `vkCreateDevice` anyway, so
/// creations gain nothing from sharing this lock. The rest of a device's setup needs none, unless an
/// instance with the `DEBUG` flag names its objects.
pub(super) static LOADER: ReentrantMutex<()> = ReentrantMutex::new(());

/// Each live device, under its own handle and those of its queues.
static LIVE: RwLock<BTreeMap<u64, Arc<Shared>>> = RwLock::new(BTreeMap::new());

thread_local! {
    /// What goes at the end of this thread's next submit to a device.
    static APPENDED: Cell<Option<(vk::Device, vk::CommandBuffer)>> = const { Cell::new(None) };
}

struct Shared {
    /// With the driver's own functions.
    raw: ash::Device,
    vendor: u32,
    serial_submits: bool,
    queues: RwLock<()>,
    /// Those that had commands, to any queue.
    submits: AtomicU64,
}

/// Destroys its device when it is dropped, which must be after all of the device's objects.
pub(super) struct Logical(Arc<Shared>);

impl Logical {
    /// Creates a device, and gives it to `adopt` with the functions that everyone is to call.
    ///
    /// # Safety
    /// `info` is valid for `physical`, which belongs to `instance`. That outlives the device.
    pub(super) unsafe fn create<T>(
        instance: &ash::Instance,
        physical: vk::PhysicalDevice,
        info: &vk::DeviceCreateInfo<'_>,
        queues: &[vk::DeviceQueueCreateInfo<'_>],
        adopt: impl FnOnce(Self, ash::Device) -> Result<T>,
    ) -> Result<T> {
        let _loader = LOADER.lock();
        // SAFETY: as the caller promises.
        let (vendor, created) = unsafe {
            (
                instance.get_physical_device_properties(physical).vendor_id,
                instance.create_device(physical, &info.queue_create_infos(queues), None),
            )
        };
        let raw = created.map_err(|result| refusal(result, vendor))?;
        let mut handles = vec![raw.handle().as_raw()];
        for family in queues {
            // SAFETY: the device was just created with these queues.
            let queue = |index| unsafe { raw.get_device_queue(family.queue_family_index, index) };
            handles.extend((0..family.queue_count).map(|index| queue(index).as_raw()));
        }
        let locking = ash::Device::from_parts_1_3(
            raw.handle(),
            ash::DeviceFnV1_0 {
                queue_submit,
                queue_wait_idle,
                device_wait_idle,
                ..raw.fp_v1_0().clone()
            },
            raw.fp_v1_1().clone(),
            raw.fp_v1_2().clone(),
            raw.fp_v1_3().clone(),
        );
        let shared = Arc::new(Shared {
            raw,
            vendor,
            serial_submits: Quirks::of(vendor).serial_submits,
            queues: RwLock::default(),
            submits: AtomicU64::new(0),
        });
        (LIVE.write()).extend(handles.into_iter().map(|handle| (handle, shared.clone())));
        adopt(Self(shared), locking)
    }
}

impl Drop for Logical {
    fn drop(&mut self) {
        let _loader = LOADER.lock();
        (LIVE.write()).retain(|_, shared| !Arc::ptr_eq(shared, &self.0));
        // SAFETY: wgpu drops this after the device's last object, and the instance is still there.
        unsafe { self.0.raw.destroy_device(None) };
    }
}

/// Why a device could not be created. The limit of devices has no error code of its own.
fn refusal(result: vk::Result, vendor: u32) -> Error {
    let is_device = |&(&handle, shared): &(&u64, &Arc<Shared>)| {
        shared.vendor == vendor && shared.raw.handle().as_raw() == handle
    };
    let count = LIVE.read().iter().filter(is_device).count();
    let may_be_limit = matches!(
        result,
        vk::Result::ERROR_INITIALIZATION_FAILED | vk::Result::ERROR_TOO_MANY_OBJECTS
    );
    match Quirks::of(vendor).max_devices {
        // The limit is lower where devices have more queues, or the program has opened its own.
        Some(limit) if may_be_limit && count >= limit / 4 => Error::config(format_args!(
            "its driver allows a process about {limit} logical devices at most, and allfold has \
             {count} open. Each rank takes one, so use fewer ranks, or drop the groups and \
             buffers that are no longer needed (vkCreateDevice returned {result:?})"
        )),
        _ => failed("vkCreateDevice")(result),
    }
}

fn shared(handle: impl Handle) -> Option<Arc<Shared>> {
    LIVE.read().get(&handle.as_raw()).cloned()
}

/// Whether allfold created `device`, and so sees its submits.
pub(super) fn is_ours(device: vk::Device) -> bool {
    shared(device).is_some()
}

/// How many submits to `device` have had commands, if it [is ours](is_ours).
pub(super) fn submits(device: vk::Device) -> Option<u64> {
    Some(shared(device)?.submits.load(Ordering::Relaxed))
}

/// Puts `commands` at the end of the first batch that this thread submits to `device` within
/// `submit`. wgpu makes that one before it runs any callback.
///
/// # Safety
/// The device [is ours](is_ours), and `submit` goes to wgpu's queue. `commands` are recorded for that
/// queue's family, and they and what they use stay valid until the submit has run.
pub(super) unsafe fn append<T>(
    device: vk::Device,
    commands: vk::CommandBuffer,
    submit: impl FnOnce() -> Result<T>,
) -> Result<T> {
    APPENDED.set(Some((device, commands)));
    let submitted = submit();
    match APPENDED.take() {
        Some(_) if submitted.is_ok() => Err(Error::device("wgpu left a submit out")),
        _ => submitted,
    }
}

unsafe extern "system" fn queue_submit(
    queue: vk::Queue,
    count: u32,
    batches: *const vk::SubmitInfo<'_>,
    fence: vk::Fence,
) -> vk::Result {
    let Some(shared) = shared(queue) else {
        return vk::Result::ERROR_UNKNOWN;
    };
    let _alone = shared.serial_submits.then(|| shared.queues.write());
    let _beside_others = (!shared.serial_submits).then(|| shared.queues.read());
    let submit = shared.raw.fp_v1_0().queue_submit;
    let is_for_it = |&(device, _): &(vk::Device, _)| device == shared.raw.handle() && count == 1;
    let appended = APPENDED.get().filter(is_for_it);
    // SAFETY: the caller passes `count` batches.
    let has_commands = |n: usize| unsafe { (*batches.add(n)).command_buffer_count > 0 };
    if appended.is_some() || (0..count as usize).any(has_commands) {
        shared.submits.fetch_add(1, Ordering::Relaxed);
    }
    let Some((_, appended)) = appended else {
        // SAFETY: the caller keeps the contract of this very command.
        return unsafe { submit(queue, count, batches, fence) };
    };
    APPENDED.set(None);
    // SAFETY: likewise, so there is one batch, with as many command buffers as it says. The caller
    // of `append` vouches for the last.
    unsafe {
        let batch = *batches;
        let own = (0..batch.command_buffer_count as usize).map(|n| *batch.p_command_buffers.add(n));
        let all = SmallVec::<[_; 8]>::from_iter(own.chain([appended]));
        submit(queue, 1, &batch.command_buffers(&all), fence)
    }
}

unsafe extern "system" fn queue_wait_idle(queue: vk::Queue) -> vk::Result {
    let Some(shared) = shared(queue) else {
        return vk::Result::ERROR_UNKNOWN;
    };
    let _beside_others = shared.queues.read();
    // SAFETY: the caller keeps the contract of this very command.
    unsafe { (shared.raw.fp_v1_0().queue_wait_idle)(queue) }
}

/// No queue waits for work that has yet to be submitted, so holding submits up can't keep this
/// from ending.
unsafe extern "system" fn device_wait_idle(device: vk::Device) -> vk::Result {
    let Some(shared) = shared(device) else {
        return vk::Result::ERROR_UNKNOWN;
    };
    let _alone = shared.queues.write();
    // SAFETY: the device is live, and the lock keeps every submit off its queues.
    unsafe { (shared.raw.fp_v1_0().device_wait_idle)(device) }
}
