//! How long a group lives: until it is closed, nothing refers to it, or the interpreter exits.

use std::cell::Cell;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use allfold::DeviceKind;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::array::Claims;
use crate::fork::{GpuUse, Owned};

/// How long pending calls may wait for other processes, unless the program has asked to close the group.
const LAST_CALLS_TIME: Duration = Duration::from_secs(2);

static ROOTS: Mutex<Vec<Weak<Root>>> = Mutex::new(Vec::new());

/// A whole group. Each Python object that can make calls on it holds this.
pub(crate) struct Root {
    group: Owned<allfold::Group>,
    pub(crate) claims: Claims,
    _gpu: Option<Owned<GpuUse>>,
}

impl Root {
    /// It takes the GIL, so that no fork copies the list while it is locked.
    pub(crate) fn new(_: Python<'_>, group: allfold::Group) -> Arc<Self> {
        let has_gpu = (group.ranks().iter()).any(|rank| rank.info().kind() != DeviceKind::Cpu);
        let root = Arc::new(Self {
            _gpu: has_gpu.then(|| Owned::new(GpuUse::new())),
            group: Owned::new(group),
            claims: Claims::default(),
        });
        let mut roots = ROOTS.lock();
        roots.retain(|root| root.strong_count() > 0);
        roots.push(Arc::downgrade(&root));
        root
    }

    pub(crate) fn group(&self) -> PyResult<&allfold::Group> {
        self.group.get()
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        if let Some(group) = self.group.take() {
            Python::try_attach(|py| close_soon(py, [&group]));
        }
    }
}

/// Closes `groups`, and aborts those whose pending calls keep that waiting for long.
pub(crate) fn close_soon<'a>(py: Python<'_>, groups: impl IntoIterator<Item = &'a allfold::Group>) {
    thread_local! {
        static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
    }
    DEADLINE.set(Some(Instant::now() + LAST_CALLS_TIME));
    let is_late = || DEADLINE.get() < Some(Instant::now());
    for group in groups {
        // The peers of those calls may be other threads of Python's.
        py.detach(|| allfold::interruptible(is_late, || group.close()));
    }
}

/// Has every group closed before the interpreter frees the arrays that its calls use.
pub(crate) fn close_at_exit(module: &Bound<'_, PyModule>) -> PyResult<()> {
    #[pyfunction]
    fn close_all(py: Python<'_>) {
        let roots = Vec::from_iter(ROOTS.lock().iter().filter_map(Weak::upgrade));
        close_soon(py, roots.iter().filter_map(|root| root.group().ok()));
    }
    let atexit = module.py().import("atexit")?;
    (atexit.call_method1("register", (wrap_pyfunction!(close_all, module)?,))).map(drop)
}
