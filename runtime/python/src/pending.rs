//! The handle of a started call.

use std::sync::Arc;

use allfold::Buffer;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::fork::Owned;
use crate::info::{Counting, Report};
use crate::lifetime::Root;
use crate::wait::released;

/// A call that has started. It makes progress by itself, and its arrays belong to it until it is done.
///
/// As a context manager, it waits at the end of its block. If it is dropped, the call goes on and
/// keeps its arrays alive; should that fail, the rank's next `synchronize` raises the error.
#[pyclass(frozen, module = "allfold")]
pub(crate) struct Pending {
    pending: Owned<allfold::Pending>,
    /// A read of memory that the call has failed to fill returns its error, until `wait` has. So
    /// until then, no other call's copy of an array may get that memory.
    buffers: Owned<Mutex<Vec<Buffer<u8>>>>,
    counting: Option<Counting>,
    _root: Arc<Root>,
}

impl Pending {
    pub(crate) fn new(
        pending: allfold::Pending,
        buffers: Vec<Buffer<u8>>,
        counting: Option<Counting>,
        root: &Arc<Root>,
    ) -> Self {
        Self {
            pending: Owned::new(pending),
            buffers: Owned::new(buffers.into()),
            counting,
            _root: root.clone(),
        }
    }
}

#[pymethods]
impl Pending {
    /// Blocks until the call is done, and raises its error if it has failed. It can be called again.
    fn wait(&self, py: Python<'_>) -> PyResult<Report> {
        let (pending, buffers) = (self.pending.get()?, self.buffers.get()?);
        released(py, || {
            let outcome = Report::of(pending, self.counting);
            let _unused = std::mem::take(&mut *buffers.lock());
            outcome
        })
    }

    /// Whether `wait` would return at once. The call's deadline runs from the first of the two.
    fn done(&self) -> PyResult<bool> {
        Ok(self.pending.get()?.is_done())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// An exception in the block goes on its way, and leaves the call running.
    #[pyo3(signature = (kind, _error, _traceback, /))]
    fn __exit__(
        &self,
        kind: &Bound<'_, PyAny>,
        _error: Py<PyAny>,
        _traceback: Py<PyAny>,
    ) -> PyResult<()> {
        match kind.is_none() {
            true => self.wait(kind.py()).map(drop),
            false => Ok(()),
        }
    }
}
