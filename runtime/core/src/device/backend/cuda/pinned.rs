//! Page-locked host memory, the only kind that a copy can use without blocking its caller.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use allfold_plan::Kernel;
use cudarc::driver::sys::{CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE};
use parking_lot::Mutex;

use super::api::{self, Raw};
use super::context::{Context, Current};
use crate::Result;
use crate::device::backend::Pages;

/// A staging buffer. Dropping it may wait for the device.
pub(super) struct Staging {
    pub(super) data: Raw<*mut c_void>,
    pub(super) bytes: u64,
    context: Arc<Context>,
}

impl Staging {
    pub(super) fn new(current: &Current<'_>, bytes: u64) -> Result<Self> {
        let (mut data, bytes) = (
            null_mut(),
            bytes.max(1).next_multiple_of(Kernel::UNIT_BYTES),
        );
        // SAFETY: the context is current. With no flag the host's reads are cached.
        unsafe { api::cuMemHostAlloc(&mut data, bytes as usize, 0) }.ok()?;
        Ok(Self {
            data: Raw(data),
            bytes,
            context: current.context.clone(),
        })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: it is ours, and each submit that used it kept it.
        (self.context).destroy(|| unsafe { api::cuMemFreeHost(self.data.0) });
    }
}

/// Pages that every card can reach. Dropping it may wait for the device.
pub(super) struct Registration {
    pages: Arc<Pages>,
    context: Arc<Context>,
}

/// By address. The driver takes a range only once, for all contexts.
static REGISTERED: Mutex<BTreeMap<usize, Weak<Registration>>> = Mutex::new(BTreeMap::new());

impl Registration {
    pub(super) fn of(current: &Current<'_>, pages: &Arc<Pages>) -> Result<Arc<Self>> {
        let data = pages.data();
        if let Some(known) = REGISTERED.lock().get(&data.addr()).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the pages are this long, and are kept until they are unregistered. One thread
        // imports a slot into all its devices, so no other is registering them.
        unsafe { api::cuMemHostRegister_v2(data.cast(), pages.bytes() as usize, flags) }.ok()?;
        let registration = Arc::new(Self {
            pages: pages.clone(),
            context: current.context.clone(),
        });
        (REGISTERED.lock()).insert(data.addr(), Arc::downgrade(&registration));
        Ok(registration)
    }

    /// Where the current context sees the pages, which need not be where the host does.
    pub(super) fn address(&self, _: &Current<'_>) -> Result<u64> {
        let (mut address, data) = (0, self.pages.data().cast());
        // SAFETY: the pages are registered as mapped.
        unsafe { api::cuMemHostGetDevicePointer_v2(&mut address, data, 0) }.ok()?;
        Ok(address)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let data = self.pages.data();
        // SAFETY: we registered them, and each submit that used them kept this.
        if !(self.context).destroy(|| unsafe { api::cuMemHostUnregister(data.cast()) }) {
            // Other cards would take whatever is mapped here next for these pages.
            std::mem::forget(self.pages.clone());
        }
        REGISTERED.lock().remove(&data.addr());
    }
}
