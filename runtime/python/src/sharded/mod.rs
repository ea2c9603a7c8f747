//! Arrays that are spread over the ranks, with their [reductions] and [kernel]s.

mod kernel;
mod reductions;

use std::any::Any;
use std::sync::Arc;

use allfold::{Element, Group};
use allfold_plan::DType;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

pub(crate) use self::kernel::Kernel;
pub(crate) use self::reductions::Reductions;
use crate::array::Array;
use crate::buffer::{Buffer, as_requested};
use crate::calls::about;
use crate::dtype::{self, elements, with_type};
use crate::error::InvalidError;
use crate::fork::Owned;
use crate::lifetime::Root;
use crate::wait::released;

/// An `allfold::Sharded` of any type.
struct Erased {
    array: Owned<Box<dyn Any + Send + Sync>>,
    dtype: DType,
    root: Arc<Root>,
}

impl Erased {
    fn typed<T: Element>(&self) -> PyResult<&allfold::Sharded<T>> {
        self.array.get()?.downcast_ref().ok_or_else(|| {
            let [wanted, own] = [T::DTYPE, self.dtype].map(dtype::name);
            InvalidError::new_err(format!("one array is {wanted}, and the other is {own}"))
        })
    }
}

/// One flat array, with a contiguous shard on each rank of a group. `Group.shard` makes it.
///
/// It reduces to one value with the same bits on every device, however it is sharded. One thread
/// drives all ranks. In a job, every process makes the same reductions.
#[pyclass(frozen, extends = Reductions, module = "allfold")]
pub(crate) struct Sharded(Arc<Erased>);

impl Sharded {
    fn new<T: Element>(
        py: Python<'_>,
        array: allfold::Sharded<T>,
        root: &Arc<Root>,
    ) -> PyResult<Py<Self>> {
        let array = Arc::new(Erased {
            array: Owned::new(Box::new(array)),
            dtype: T::DTYPE,
            root: root.clone(),
        });
        let reductions = PyClassInitializer::from(Reductions::on_host(&array));
        Py::new(py, reductions.add_subclass(Self(array)))
    }

    pub(crate) fn upload(
        group: &Group,
        data: &Bound<'_, PyAny>,
        weights: Option<&[f64]>,
        root: &Arc<Root>,
    ) -> PyResult<Py<Self>> {
        let (py, array) = (data.py(), Array::borrow_data(data)?);
        with_type!(array.dtype, T => {
            let upload = || {
                let bytes = array.host_bytes()?;
                match weights {
                    Some(weights) => group.shard_weighted(&elements::<T>(&bytes), weights),
                    None => group.shard(&elements::<T>(&bytes)),
                }
            };
            Self::new(py, released(py, upload)?, root)
        })
    }

    pub(crate) fn join(
        group: &Group,
        shards: &Bound<'_, PyAny>,
        root: &Arc<Root>,
    ) -> PyResult<Py<Self>> {
        let py = shards.py();
        let (dtype, shards) = about("shards", shards, || each_rank(shards)).inspect_err(|_| {
            // With no buffers it is refused, and the other processes hear of that.
            py.detach(|| drop(group.join(&Vec::<allfold::Buffer<u8>>::new())));
        })?;
        with_type!(dtype, T => Self::new(py, released(py, || group.join(&cast_all::<T>(&shards)))?, root))
    }
}

#[pymethods]
impl Sharded {
    /// The type of its elements.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        dtype::to_numpy(py, self.0.dtype)
    }

    /// The shard of each of `Group.ranks`.
    #[getter]
    pub(crate) fn shards<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        with_type!(self.0.dtype, T => PyTuple::new(py, self.0.typed::<T>()?.shards().iter().map(Buffer::of)))
    }

    /// Where each rank's shard starts, and then the length.
    #[getter]
    fn offsets(&self) -> PyResult<Vec<u64>> {
        with_type!(self.0.dtype, T => Ok(self.0.typed::<T>()?.offsets().to_vec()))
    }

    /// The same reductions, each of which leaves its result on every rank, for the next kernel.
    #[getter]
    fn on_devices(&self) -> Reductions {
        Reductions::on_devices(&self.0)
    }

    /// An array of zeros that is sharded alike, of the same type or of `dtype`.
    #[pyo3(signature = (dtype=None))]
    fn zeros_like(&self, py: Python<'_>, dtype: Option<&Bound<'_, PyAny>>) -> PyResult<Py<Self>> {
        fn like<T: Element>(py: Python<'_>, own: &Erased, dtype: DType) -> PyResult<Py<Sharded>> {
            let array = own.typed::<T>()?;
            with_type!(dtype, U => Sharded::new(py, released(py, || array.zeros_like::<U>())?, &own.root))
        }
        let dtype = dtype.map_or(Ok(self.0.dtype), dtype::from_numpy)?;
        with_type!(self.0.dtype, T => like::<T>(py, &self.0, dtype))
    }

    /// A copy of the elements of this process's shards.
    fn to_numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (dtype, shards) = each_rank(self.shards(py)?.as_any())?;
        let bytes: usize = shards.iter().map(allfold::Buffer::len).sum();
        let (copy, array) = Array::empty(py, dtype, bytes / dtype.bytes() as usize)?;
        let read = |mut rest: &mut [u8]| {
            (shards.iter())
                .try_for_each(|it| it.read(rest.split_off_mut(..it.len()).expect("it has room")))
        };
        released(py, || array.fill_host(read)).map(|()| copy)
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<&Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        as_requested(self.to_numpy(py)?, dtype, copy)
    }

    /// The number of elements, on all ranks together.
    fn __len__(&self) -> PyResult<usize> {
        with_type!(self.0.dtype, T => Ok(self.0.typed::<T>()?.len() as usize))
    }

    fn __repr__(&self) -> PyResult<String> {
        Ok(format!(
            "<allfold.Sharded {} at {:?}>",
            dtype::name(self.0.dtype),
            self.offsets()?
        ))
    }
}

/// A list of buffers of one type.
fn each_rank(list: &Bound<'_, PyAny>) -> PyResult<(DType, Vec<allfold::Buffer<u8>>)> {
    let buffers: Vec<PyRef<'_, Buffer>> = list.extract()?;
    match buffers.first().map(|first| first.dtype) {
        Some(dtype) if buffers.iter().all(|buffer| buffer.dtype == dtype) => {
            let bytes = buffers.iter().map(|buffer| buffer.bytes().cloned());
            Ok((dtype, bytes.collect::<PyResult<_>>()?))
        }
        _ => Err(InvalidError::new_err(
            "each rank needs a buffer, and all must have one type",
        )),
    }
}

fn cast_all<T: Element>(buffers: &[allfold::Buffer<u8>]) -> Vec<allfold::Buffer<T>> {
    Vec::from_iter(
        buffers
            .iter()
            .map(|it| it.cast().expect("that is its type")),
    )
}
