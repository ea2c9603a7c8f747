//! Keeps a child of `fork` away from its parent's groups.
//!
//! The child has copies of their locks, sockets and driver handles, but none of their threads. Using
//! one could hang, and dropping one could free what the parent still uses.

use std::sync::atomic::{AtomicU32, Ordering};

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::error::InvalidError;

static FORKS: AtomicU32 = AtomicU32::new(0);

/// A number that differs between a process and its forked children.
pub(crate) fn forks() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

pub(crate) fn count_forks(module: &Bound<'_, PyModule>) -> PyResult<()> {
    #[pyfunction]
    fn count() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    let py = module.py();
    if let Some(register) = py.import("os")?.getattr_opt("register_at_fork")? {
        let hooks = [("after_in_child", wrap_pyfunction!(count, module)?)];
        register.call((), Some(&hooks.into_py_dict(py)?))?;
    }
    Ok(())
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
