//! Keeps a child of `fork` away from its parent's groups.
//!
//! The child has copies of their locks, sockets and driver handles, but none of their threads. Using
//! one could hang, and dropping one could free what the parent still uses.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::error::InvalidError;

static FORKS: AtomicU32 = AtomicU32::new(0);
/// How many [`GpuUse`]s there are, and whether there were any when this process was forked.
static GPU_USES: AtomicU32 = AtomicU32::new(0);
static HAS_PARENTS_DRIVERS: AtomicBool = AtomicBool::new(false);

/// A number that differs between a process and its forked children.
pub(crate) fn forks() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

pub(crate) fn count_forks(module: &Bound<'_, PyModule>) -> PyResult<()> {
    #[pyfunction]
    fn count() {
        FORKS.fetch_add(1, Ordering::Relaxed);
        if GPU_USES.load(Ordering::Relaxed) > 0 {
            HAS_PARENTS_DRIVERS.store(true, Ordering::Relaxed);
            #[cfg(all(target_os = "linux", target_env = "gnu"))]
            skip_exit_handlers();
        }
    }
    let py = module.py();
    if let Some(register) = py.import("os")?.getattr_opt("register_at_fork")? {
        let hooks = [("after_in_child", wrap_pyfunction!(count, module)?)];
        register.call((), Some(&hooks.into_py_dict(py)?))?;
    }
    Ok(())
}

/// Mesa's exit handler joins threads that a child lacks, and crashes. So the child leaves before the
/// handlers that it has inherited, as those of `multiprocessing` do. Python's own have run by then.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "registers a function with the C library")]
fn skip_exit_handlers() {
    use std::ffi::{c_int, c_void};

    // SAFETY: this is glibc's signature, and it only hands the pointer on to the function.
    unsafe extern "C" {
        safe fn on_exit(hook: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn leave(status: c_int, _: *mut c_void) {
        // SAFETY: null stands for every stream, and the process is ending anyway.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(status);
        }
    }
    on_exit(leave, std::ptr::null_mut());
}

/// Says that a GPU's driver is at work, for as long as it lives.
pub(crate) struct GpuUse(());

impl GpuUse {
    pub(crate) fn new() -> Self {
        GPU_USES.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for GpuUse {
    fn drop(&mut self) {
        GPU_USES.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Why this process must keep away from GPU drivers, if it must. It may crash in one that was at work
/// in its parent.
pub(crate) fn why_no_gpus() -> Option<&'static str> {
    let why = "this process was forked from one that uses a GPU, so it can have only CPU ranks; \
               start it with \"spawn\"";
    HAS_PARENTS_DRIVERS.load(Ordering::Relaxed).then_some(why)
}

/// A value that only the process which made it can use or drop.
pub(crate) struct Owned<T> {
    /// It is there until the drop.
    value: Option<T>,
    forks: u32,
}

impl<T> Owned<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            value: Some(value),
            forks: forks(),
        }
    }

    pub(crate) fn get(&self) -> PyResult<&T> {
        let why = "this process was forked from the one that built the group, and can't use it";
        (self.value.as_ref().filter(|_| self.forks == forks()))
            .ok_or_else(|| InvalidError::new_err(why))
    }

    /// Takes the value out for its owner's destructor, unless it is the parent's.
    pub(crate) fn take(&mut self) -> Option<T> {
        self.value.take_if(|_| self.forks == forks())
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        drop(self.take());
        std::mem::forget(self.value.take());
    }
}
