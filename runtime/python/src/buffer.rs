//! A range of a rank's own memory.

use allfold::Element;
use allfold::cuda::BufferExt;
use allfold_plan::DType;
use pyo3::prelude::*;
use pyo3::types::PySlice;

use crate::array::Array;
use crate::dtype::{self, with_type};
use crate::error::{InvalidError, OrRaise};
use crate::fork::Owned;
use crate::wait::released;

/// A flat array in one rank's memory, from `Rank.zeros`, `Rank.upload` or `Rank.wrap`.
///
/// A slice, such as `x[4:8]`, refers to the same memory. Reads and writes come after all work on the
/// rank's queue. They still work when the group has ended, so that you can save your data.
#[pyclass(frozen, module = "allfold")]
pub(crate) struct Buffer {
    bytes: Owned<allfold::Buffer<u8>>,
    pub(crate) dtype: DType,
}

impl Buffer {
    /// The bytes must be whole and aligned elements.
    pub(crate) fn new(bytes: allfold::Buffer<u8>, dtype: DType) -> Self {
        let bytes = Owned::new(bytes);
        Self { bytes, dtype }
    }

    pub(crate) fn of<T: Element>(buffer: &allfold::Buffer<T>) -> Self {
        Self::new(buffer.cast().expect("any buffer is bytes"), T::DTYPE)
    }

    pub(crate) fn bytes(&self) -> PyResult<&allfold::Buffer<u8>> {
        self.bytes.get()
    }

    pub(crate) fn len(&self) -> PyResult<usize> {
        Ok(self.bytes()?.len() / self.dtype.bytes() as usize)
    }

    fn check_fits(&self, array: &Array) -> PyResult<()> {
        let (own, theirs) = ((self.len()?, self.dtype), (array.layout.len(), array.dtype));
        if own == theirs {
            return Ok(());
        }
        let [own, theirs] = [own, theirs].map(|(len, it)| format!("{len} {}", dtype::name(it)));
        Err(InvalidError::new_err(format!(
            "the buffer has {own}, but the array has {theirs}"
        )))
    }
}

#[pymethods]
impl Buffer {
    /// The type of its elements.
    #[getter(dtype)]
    fn numpy_type<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        dtype::to_numpy(py, self.dtype)
    }

    /// The address of the first element on a CUDA rank, for your own work on `Rank.stream`.
    #[getter]
    fn device_ptr(&self, py: Python<'_>) -> PyResult<u64> {
        self.bytes()?.device_ptr().or_raise(py)
    }

    /// Replaces the elements with those of an array on the host, of the same type and size.
    fn write(&self, data: &Bound<'_, PyAny>) -> PyResult<()> {
        let (array, bytes) = (Array::borrow_data(data)?, self.bytes()?);
        self.check_fits(&array)?;
        released(data.py(), || bytes.write(&array.host_bytes()?))
    }

    /// Copies the elements into an array on the host, of the same type and size.
    fn read(&self, out: &Bound<'_, PyAny>) -> PyResult<()> {
        let (array, bytes) = (Array::borrow(out, None)?, self.bytes()?);
        self.check_fits(&array)?;
        array.check_writable()?;
        released(out.py(), || array.fill_host(|to| bytes.read(to)))
    }

    /// A copy of the elements.
    fn to_numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (copy, _) = Array::empty(py, self.dtype, self.len()?)?;
        self.read(&copy).map(|()| copy)
    }

    /// The same bytes, as elements of another type.
    fn view(&self, dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, bytes) = (dtype.py(), self.bytes()?);
        with_type!(dtype::from_numpy(dtype)?, T => Ok(Self::of(&bytes.cast::<T>().or_raise(py)?)))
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

    fn __len__(&self) -> PyResult<usize> {
        self.len()
    }

    fn __getitem__(&self, range: &Bound<'_, PySlice>) -> PyResult<Self> {
        let indices = range.indices(self.len()? as isize)?;
        if indices.step != 1 {
            return Err(InvalidError::new_err(
                "a slice of a buffer can have no step",
            ));
        }
        let element_bytes = self.dtype.bytes() as usize;
        let start = indices.start as usize * element_bytes;
        let bytes = (self.bytes()?).slice(start..start + indices.slicelength * element_bytes);
        Ok(Self::new(bytes.or_raise(range.py())?, self.dtype))
    }

    fn __repr__(&self) -> PyResult<String> {
        Ok(format!(
            "<allfold.Buffer of {} {}>",
            self.len()?,
            dtype::name(self.dtype)
        ))
    }
}

/// The answer to NumPy's `__array__`, given a copy of the elements.
pub(crate) fn as_requested<'py>(
    elements: Bound<'py, PyAny>,
    dtype: Option<&Bound<'py, PyAny>>,
    copy: Option<bool>,
) -> PyResult<Bound<'py, PyAny>> {
    match (copy, dtype) {
        (Some(false), _) => Err(InvalidError::new_err(
            "NumPy can only have a copy of a rank's memory",
        )),
        (_, Some(dtype)) => elements.call_method1("astype", (dtype,)),
        (_, None) => Ok(elements),
    }
}
