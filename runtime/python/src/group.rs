//! The ranks that make collectives together.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::lifetime::Root;
use crate::options::configure;
use crate::wait::released;

/// The ranks that make collectives together.
#[pyclass(frozen, module = "allfold")]
pub(crate) struct Group {
    root: Arc<Root>,
}

#[pymethods]
impl Group {
    #[new]
    #[pyo3(signature = (**options))]
    fn new(py: Python<'_>, options: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let builder = configure(allfold::Group::builder(), options)?;
        let root = Root::new(py, released(py, || builder.build())?);
        Ok(Self { root })
    }

    /// The number of ranks, in all processes.
    #[getter]
    fn size(&self) -> PyResult<usize> {
        Ok(self.root.group()?.size())
    }
}
