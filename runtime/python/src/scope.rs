//! Spans in the trace for the program's own work.

use std::sync::Arc;

use pyo3::prelude::*;

use crate::fork::Owned;
use crate::lifetime::Root;

/// A span in the trace, which lasts for a `with` block. `Rank.scope` makes it.
#[pyclass(module = "allfold")]
pub(crate) struct Scope {
    /// The blocks that have been entered and not left.
    open: Vec<Owned<allfold::Scope>>,
    name: String,
    rank: Owned<allfold::Rank>,
    _root: Arc<Root>,
}

impl Scope {
    pub(crate) fn new(rank: allfold::Rank, name: String, root: &Arc<Root>) -> Self {
        Self {
            open: Vec::new(),
            name,
            rank: Owned::new(rank),
            _root: root.clone(),
        }
    }
}

#[pymethods]
impl Scope {
    fn __enter__(&mut self) -> PyResult<()> {
        self.open
            .push(Owned::new(self.rank.get()?.scope(&self.name)));
        Ok(())
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __exit__(&mut self, _kind: Py<PyAny>, _error: Py<PyAny>, _traceback: Py<PyAny>) {
        self.open.pop();
    }
}
