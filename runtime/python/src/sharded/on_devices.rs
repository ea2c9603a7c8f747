//! A sharded array's reductions to one value that stays on the ranks.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::{Erased, Sharded};
use crate::buffer::Buffer;
use crate::dtype::with_type;
use crate::wait::released;

/// The reductions of `Sharded.on_devices`. Each gives a buffer of one element on every rank, which a
/// kernel takes as it is.
#[pyclass(frozen, module = "allfold")]
pub(crate) struct OnDevices(pub(super) Arc<Erased>);

macro_rules! reductions {
    ($($name:ident($($other:ident)?)),*) => {
        #[pymethods]
        impl OnDevices {$(
            /// As the array's own method.
            fn $name<'py>(&self, py: Python<'py> $(, $other: &Sharded)?) -> PyResult<Bound<'py, PyTuple>> {
                with_type!(self.0.dtype, T => {
                    let array = self.0.typed::<T>()?;
                    $(let $other = $other.0.typed::<T>()?;)?
                    let scalar = released(py, || array.on_devices().$name($($other)?))?;
                    PyTuple::new(py, scalar.buffers().iter().map(Buffer::of))
                })
            }
        )*}
    };
}

reductions!(
    sum(),
    prod(),
    min(),
    max(),
    mean(),
    argmin(),
    argmax(),
    dot(other),
    norm(),
    var(),
    std(),
    logsumexp()
);
