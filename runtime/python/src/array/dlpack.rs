//! DLPack, for arrays on the host and on CUDA devices, in its versioned and its older form.
#![expect(unsafe_code, reason = "reads DLPack's C structures")]

use std::ffi::{CStr, c_void};

use allfold::Rank;
use allfold::cuda::RankExt;
use allfold_plan::DType;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};
use smallvec::SmallVec;

use super::{Array, Layout, Place};
use crate::dtype::unsupported;
use crate::error::InvalidError;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const ROCM_HOST: i32 = 11;

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// What stands for CUDA's null stream, since 0 is not allowed.
const LEGACY_STREAM: usize = 1;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements, or null for a contiguous tensor.
    strides: *const i64,
    byte_offset: u64,
}

type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Deleter,
}

/// Every major version keeps the fields up to the deleter.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Deleter,
    flags: u64,
    tensor: Tensor,
}

/// A tensor that is deleted when Python frees this.
#[pyclass(frozen)]
struct Export {
    managed: *mut c_void,
    deleter: Deleter,
}

// SAFETY: the pointer is only given to its deleter, which any thread may call.
unsafe impl Send for Export {}
// SAFETY: a shared reference does nothing with it.
unsafe impl Sync for Export {}

impl Drop for Export {
    fn drop(&mut self) {
        if let Some(deleter) = self.deleter {
            // SAFETY: we have consumed the capsule, so no one else deletes its tensor.
            unsafe { deleter(self.managed) };
        }
    }
}

pub(super) fn borrow(object: &Bound<'_, PyAny>, rank: Option<&Rank>) -> PyResult<Array> {
    let device = object.call_method0(intern!(object.py(), "__dlpack_device__"))?;
    let (place, stream) = match device.extract()? {
        (CPU | CUDA_HOST | ROCM_HOST, _) => (Place::Host, None),
        (CUDA, ordinal) => (Place::Cuda, Some(stream_for(ordinal, rank)?)),
        _ => {
            return Err(InvalidError::new_err(format!(
                "the array is on DLPack's device {device}, which is neither the host nor CUDA"
            )));
        }
    };
    let capsule = match torch_of(object)? {
        // It would export the memory as it is, with the wrong sign.
        Some(_) if object.call_method0("is_neg")?.is_truthy()? => {
            return Err(InvalidError::new_err(
                "the tensor is a negated view of its memory; call `resolve_neg` first",
            ));
        }
        // It exports only from its current device.
        Some(torch) if place == Place::Cuda => {
            let device = (torch.getattr("cuda")?).call_method1("device_of", (object,))?;
            device.call_method0("__enter__")?;
            let capsule = export(object, stream);
            device.call_method1("__exit__", (None::<bool>, None::<bool>, None::<bool>))?;
            capsule?
        }
        _ => export(object, stream)?,
    };
    if let Some(managed) = consume(&capsule, c"dltensor_versioned", c"used_dltensor_versioned") {
        let versioned = managed.cast::<Versioned>();
        // SAFETY: a capsule of that name holds at least these fields.
        let ([major, _], deleter) = unsafe { ((*versioned).version, (*versioned).deleter) };
        let export = Py::new(object.py(), Export { managed, deleter })?;
        if major != 1 {
            let why = format!("the array has DLPack version {major}, but allfold asked for 1");
            return Err(InvalidError::new_err(why));
        }
        // SAFETY: this is version 1's structure, and `export` keeps it.
        let Versioned { flags, tensor, .. } = unsafe { &*versioned };
        // What is written to a copy would be lost.
        describe(tensor, place, flags & (READ_ONLY | IS_COPIED) == 0, export)
    } else if let Some(managed) = consume(&capsule, c"dltensor", c"used_dltensor") {
        // SAFETY: a capsule of that name holds this structure, which lives until it is deleted.
        let &Unversioned {
            ref tensor,
            deleter,
            ..
        } = unsafe { &*managed.cast() };
        describe(
            tensor,
            place,
            true,
            Py::new(object.py(), Export { managed, deleter })?,
        )
    } else {
        Err(InvalidError::new_err("`__dlpack__` gave no unused capsule"))
    }
}

/// PyTorch's module, if `object` is one of its tensors.
fn torch_of<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyModule>>> {
    let is_tensor = object.hasattr(intern!(object.py(), "resolve_neg"))?;
    is_tensor.then(|| object.py().import("torch")).transpose()
}

/// The stream that is to wait for an array on CUDA device `ordinal`.
fn stream_for(ordinal: usize, rank: Option<&Rank>) -> PyResult<usize> {
    let why = match rank.map(|rank| (rank.ordinal(), rank.stream(), rank.info())) {
        Some((Ok(own), Ok(stream), _)) if own == ordinal => {
            return Ok(stream.addr().max(LEGACY_STREAM));
        }
        Some((.., info)) => format!(
            "the rank is on {} ({}); give the group the device \"cuda:{ordinal}\"",
            info.name(),
            info.backend()
        ),
        None => "this takes an array on the host".to_owned(),
    };
    Err(InvalidError::new_err(format!(
        "the array is on CUDA device {ordinal}, but {why}"
    )))
}

fn export<'py>(object: &Bound<'py, PyAny>, stream: Option<usize>) -> PyResult<Bound<'py, PyAny>> {
    let py = object.py();
    let (method, options) = (object.getattr(intern!(py, "__dlpack__"))?, PyDict::new(py));
    if let Some(stream) = stream {
        options.set_item(intern!(py, "stream"), stream)?;
    }
    options.set_item(intern!(py, "max_version"), (1, 0))?;
    match method.call((), Some(&options)) {
        // That is how an exporter says that it has only the older form.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item(intern!(py, "max_version"))?;
            method.call((), Some(&options))
        }
        capsule => capsule,
    }
}

/// Takes over what a capsule holds, if it has this name.
fn consume(capsule: &Bound<'_, PyAny>, name: &CStr, used: &'static CStr) -> Option<*mut c_void> {
    let capsule = capsule.as_ptr();
    // SAFETY: the GIL is held. The check takes any object, and after it the others can't fail.
    unsafe {
        (ffi::PyCapsule_IsValid(capsule, name.as_ptr()) != 0).then(|| {
            let managed = ffi::PyCapsule_GetPointer(capsule, name.as_ptr());
            ffi::PyCapsule_SetName(capsule, used.as_ptr());
            managed
        })
    }
}

/// `export` must keep `tensor`.
fn describe(
    tensor: &Tensor,
    place: Place,
    is_writable: bool,
    export: Py<Export>,
) -> PyResult<Array> {
    let Tensor {
        code, bits, lanes, ..
    } = *tensor;
    let family: &[DType] = match (code, lanes) {
        (0, 1) => &[DType::I8, DType::I16, DType::I32, DType::I64],
        (1, 1) => &[DType::U8, DType::U16, DType::U32, DType::U64],
        (2, 1) => &[DType::F16, DType::F32, DType::F64],
        (4, 1) => &[DType::Bf16],
        (10, 1) => &[DType::F8E4M3],
        (12, 1) => &[DType::F8E5M2],
        _ => &[],
    };
    let Some(&dtype) = family.iter().find(|it| it.bytes() * 8 == u64::from(bits)) else {
        return Err(match code {
            5 => unsupported(format_args!("complex{bits}")),
            6 => unsupported("bool"),
            _ => unsupported(format_args!("DLPack's {code}, of {lanes} x {bits} bits")),
        });
    };
    let axes = |field: *const i64| {
        // SAFETY: a field that is there has an entry for each axis.
        (!field.is_null())
            .then(|| unsafe { std::slice::from_raw_parts(field, tensor.ndim as usize) })
    };
    let element_bytes = dtype.bytes() as usize;
    let shape = axes(tensor.shape)
        .unwrap_or_default()
        .iter()
        .map(|&len| len as usize);
    let in_bytes = |&stride: &i64| (stride as isize).wrapping_mul(element_bytes as isize);
    let strides =
        axes(tensor.strides).map(|all| SmallVec::<[_; 4]>::from_iter(all.iter().map(in_bytes)));
    Ok(Array {
        layout: Layout::new(shape.collect(), strides.as_deref(), element_bytes)?,
        address: tensor.data.expose_provenance() + tensor.byte_offset as usize,
        _export: export.into_any(),
        dtype,
        place,
        is_writable,
    })
}
