//! A sharded array's reductions to one value, in both forms.

use std::sync::Arc;

use allfold::{Element, Scalar};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::{Erased, Sharded};
use crate::buffer::Buffer;
use crate::dtype::{scalar, with_type};
use crate::wait::released;

/// The reductions of a sharded array. They wait for all work on the ranks' queues.
///
/// Each gives a NumPy scalar of the array's type, or an `int` for an index. Those of
/// `Sharded.on_devices` give a buffer of one element on each rank instead, which a kernel takes.
#[pyclass(frozen, subclass, module = "allfold")]
pub(crate) struct Reductions {
    array: Arc<Erased>,
    stays_on_devices: bool,
}

impl Reductions {
    pub(super) fn on_host(array: &Arc<Erased>) -> Self {
        Self {
            array: array.clone(),
            stays_on_devices: false,
        }
    }

    pub(super) fn on_devices(array: &Arc<Erased>) -> Self {
        Self {
            array: array.clone(),
            stays_on_devices: true,
        }
    }
}

fn buffers<T: Element>(py: Python<'_>, scalar: Scalar<T>) -> PyResult<Bound<'_, PyAny>> {
    PyTuple::new(py, scalar.buffers().iter().map(Buffer::of)).map(Bound::into_any)
}

fn index(py: Python<'_>, index: u64) -> PyResult<Bound<'_, PyAny>> {
    index.into_bound_py_any(py)
}

macro_rules! reductions {
    ($($(#[doc = $doc:tt])* fn $name:ident($($other:ident)?) -> $convert:ident;)*) => {
        #[pymethods]
        impl Reductions {$(
            $(#[doc = $doc])*
            fn $name<'py>(&self, py: Python<'py> $(, $other: &Sharded)?) -> PyResult<Bound<'py, PyAny>> {
                with_type!(self.array.dtype, T => {
                    let array = self.array.typed::<T>()?;
                    $(let $other = $other.0.typed::<T>()?;)?
                    match self.stays_on_devices {
                        true => buffers(py, released(py, || array.on_devices().$name($($other)?))?),
                        false => $convert(py, released(py, || array.$name($($other)?))?),
                    }
                })
            }
        )*}
    };
}

reductions! {
    /// The sum, or 0 if there are no elements. Integers wrap.
    fn sum() -> scalar;
    /// The product, or 1 if there are no elements. Integers wrap.
    fn prod() -> scalar;
    /// The least element. NaN propagates.
    fn min() -> scalar;
    /// The greatest element. NaN propagates.
    fn max() -> scalar;
    /// The sum divided by the length. For integers it is truncated toward zero.
    fn mean() -> scalar;
    /// The first global index that holds the minimum.
    fn argmin() -> index;
    /// The first global index that holds the maximum.
    fn argmax() -> index;
    /// The sum of the products with an array of the same type that is sharded alike.
    fn dot(other) -> scalar;
    /// The square root of the `dot` with itself, for floats.
    fn norm() -> scalar;
}
