//! The buffer protocol, which NumPy has. It is several times quicker than DLPack.
#![expect(unsafe_code, reason = "calls Python's C interface")]

use std::ffi::{CStr, c_int};

use allfold_plan::DType;
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use super::{Array, Layout, Place};
use crate::dtype::{from_ml_dtypes, unsupported};

/// A view that is released when Python frees this. It is boxed, since it may point into itself.
#[pyclass(frozen)]
struct Export(Box<ffi::Py_buffer>);

// SAFETY: the view is only read after it is filled, and is released with the GIL held.
unsafe impl Send for Export {}
// SAFETY: likewise.
unsafe impl Sync for Export {}

impl Export {
    fn new(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the GIL is held, and both pointers are valid.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut *view, flags) } {
            0 => Ok(Self(view)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    /// A field that has an entry for each axis, unless the exporter has left it out.
    fn axes(&self, field: *const isize) -> Option<&[isize]> {
        // SAFETY: such a field has `ndim` entries until the view is released.
        (!field.is_null())
            .then(|| unsafe { std::slice::from_raw_parts(field, self.0.ndim as usize) })
    }

    /// The type in the syntax of the `struct` module.
    fn format(&self) -> &CStr {
        match self.0.format.is_null() {
            true => c"B",
            // SAFETY: it is a string until the view is released.
            false => unsafe { CStr::from_ptr(self.0.format) },
        }
    }

    fn dtype(&self) -> Option<DType> {
        let native = if cfg!(target_endian = "little") {
            b'<'
        } else {
            b'>'
        };
        let code = match *self.format().to_bytes() {
            [code] | [b'@' | b'=', code] => code,
            [order, code] if order == native => code,
            _ => return None,
        };
        let family: &[DType] = match code {
            b'e' | b'f' | b'd' => &[DType::F32, DType::F64, DType::F16],
            b'b' | b'h' | b'i' | b'l' | b'q' | b'n' => {
                &[DType::I8, DType::I16, DType::I32, DType::I64]
            }
            b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' => {
                &[DType::U8, DType::U16, DType::U32, DType::U64]
            }
            _ => return None,
        };
        (family.iter().copied()).find(|dtype| dtype.bytes() == self.0.itemsize as u64)
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: the view was filled. This is dropped in `borrow` or by Python, with the GIL held.
        unsafe { ffi::PyBuffer_Release(&raw mut *self.0) };
    }
}

pub(super) fn is_offered(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the GIL is held, and the pointer is valid.
    unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

/// `None` if the object's class lacks the protocol.
pub(super) fn borrow(object: &Bound<'_, PyAny>) -> Option<PyResult<Array>> {
    is_offered(object).then(|| {
        let (export, dtype) = typed_export(object)?;
        let view = &*export.0;
        let shape = export.axes(view.shape).unwrap_or_default();
        let shape = shape.iter().map(|&len| len as usize).collect();
        Ok(Array {
            layout: Layout::new(shape, export.axes(view.strides), dtype.bytes() as usize)?,
            place: Place::Host,
            address: view.buf.expose_provenance(),
            is_writable: view.readonly == 0,
            dtype,
            _export: Py::new(object.py(), export)?.into_any(),
        })
    })
}

fn typed_export(object: &Bound<'_, PyAny>) -> PyResult<(Export, DType)> {
    let py = object.py();
    let numpy_type = || object.getattr(intern!(py, "dtype"));
    let error = match Export::new(object, ffi::PyBUF_RECORDS_RO) {
        Ok(export) => match export.dtype() {
            Some(dtype) => return Ok((export, dtype)),
            None => {
                let format = export.format().to_string_lossy();
                return Err(numpy_type().map_or_else(|_| unsupported(format), unsupported));
            }
        },
        Err(error) => error,
    };
    // The protocol has no format for some of NumPy's types, but a view may come without one.
    let (Ok(export), Ok(numpy_type)) = (Export::new(object, ffi::PyBUF_STRIDES), numpy_type())
    else {
        return Err(error);
    };
    let name = (numpy_type.getattr(intern!(py, "type"))?).getattr(intern!(py, "__name__"))?;
    let is_native = numpy_type.getattr(intern!(py, "isnative"))?.is_truthy()?;
    match from_ml_dtypes(name.extract()?) {
        Some(dtype) if is_native && dtype.bytes() == export.0.itemsize as u64 => {
            Ok((export, dtype))
        }
        _ => Err(unsupported(numpy_type)),
    }
}
