//! How long a group lives: until it is closed, nothing refers to it, or the interpreter exits.

use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::fork::Owned;
use crate::wait::released;

/// How long the calls that are pending at exit may wait for other processes.
const EXIT_TIME: Duration = Duration::from_secs(2);

static ROOTS: Mutex<Vec<Weak<Root>>> = Mutex::new(Vec::new());
static EXIT_DEADLINE: OnceLock<Instant> = OnceLock::new();

/// A whole group. Each Python object that can make calls on it holds this, and drops it last.
pub(crate) struct Root(Owned<allfold::Group>);

impl Root {
    /// It takes the GIL, so that no fork copies the list while it is locked.
    pub(crate) fn new(_: Python<'_>, group: allfold::Group) -> Arc<Self> {
        let root = Arc::new(Self(Owned::new(group)));
        let mut roots = ROOTS.lock();
        roots.retain(|root| root.strong_count() > 0);
        roots.push(Arc::downgrade(&root));
        root
    }

    pub(crate) fn group(&self) -> PyResult<&allfold::Group> {
        self.0.get()
    }
}

impl Drop for Root {
    /// Closing waits for pending calls, whose peers may be other threads of Python's.
    fn drop(&mut self) {
        let Some(group) = self.0.take() else { return };
        Python::try_attach(|py| {
            // An exception may be on its way up, and the signal handlers must not see it.
            let unwinding = PyErr::take(py);
            let close = move || {
                group.close();
                Ok(())
            };
            released(py, close).unwrap_or_else(|error| error.write_unraisable(py, None));
            unwinding.into_iter().for_each(|error| error.restore(py));
        });
    }
}

/// Has every group closed before the interpreter frees the arrays that its calls use.
pub(crate) fn close_at_exit(module: &Bound<'_, PyModule>) -> PyResult<()> {
    #[pyfunction]
    fn close_all(py: Python<'_>) {
        let roots = Vec::from_iter(ROOTS.lock().iter().filter_map(Weak::upgrade));
        let is_late = || Instant::now() > *EXIT_DEADLINE.get_or_init(|| Instant::now() + EXIT_TIME);
        for group in roots.iter().filter_map(|root| root.group().ok()) {
            py.detach(|| allfold::interruptible(is_late, || group.close()));
        }
    }
    let atexit = module.py().import("atexit")?;
    (atexit.call_method1("register", (wrap_pyfunction!(close_all, module)?,))).map(drop)
}
