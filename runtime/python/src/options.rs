//! The builder's options, from keyword arguments.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use allfold::Builder;
use allfold::cuda::BuilderExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::error::{ConfigError, OrRaise};

/// `builder` with `options`, which the docstring of `Group` lists. `None` leaves a default.
pub(crate) fn configure(
    mut builder: Builder,
    options: Option<&Bound<'_, PyDict>>,
) -> PyResult<Builder> {
    for (name, value) in options.into_iter().flatten() {
        builder = set(builder, name.extract()?, &value).inspect_err(|error| {
            let _ = error.add_note(name.py(), format!("while reading the option {name:?}"));
        })?;
    }
    Ok(builder)
}

fn set(builder: Builder, name: &str, value: &Bound<'_, PyAny>) -> PyResult<Builder> {
    type Setter = fn(Builder, &Bound<'_, PyAny>) -> PyResult<Builder>;
    let setter: Setter = match name {
        "devices" => |builder, value| Ok(builder.devices(device_list(value)?)),
        "ranks" => |builder, value| Ok(builder.ranks(value.extract()?)),
        "link" => |builder, value| Ok(builder.link(choice(value)?)),
        "engine" => |builder, value| Ok(builder.engine(choice(value)?)),
        "algorithm" => |builder, value| Ok(builder.algorithm(choice(value)?)),
        "memory" => |builder, value| Ok(builder.memory(choice(value)?)),
        "timeout" => |builder, value| Ok(builder.timeout(duration(value)?)),
        "chunk_bytes" => |builder, value| Ok(builder.chunk_bytes(value.extract()?)),
        "trace" => |builder, value| Ok(builder.trace(value.extract::<PathBuf>()?)),
        "job" => |builder, value| {
            let (name, process, processes): (String, _, _) = value.extract()?;
            Ok(builder.job(name, process, processes))
        },
        "one_process" => |builder, value| match value.extract()? {
            true => Ok(builder.one_process()),
            false => Ok(builder),
        },
        "streams" => |builder, value| {
            (value.try_iter()?).try_fold(builder, |builder, pair| adopt_stream(builder, &pair?))
        },
        _ => {
            return Err(PyTypeError::new_err(format!(
                "a group has no option '{name}'"
            )));
        }
    };
    match value.is_none() {
        true => Ok(builder),
        false => setter(builder, value),
    }
}

fn choice<T: FromStr<Err = allfold::Error>>(value: &Bound<'_, PyAny>) -> PyResult<T> {
    value.extract::<&str>()?.parse().or_raise(value.py())
}

/// A comma-separated list, from such a string or from a list of its entries.
fn device_list(value: &Bound<'_, PyAny>) -> PyResult<String> {
    if !(value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>()) {
        return value.extract();
    }
    let entries = value.try_iter()?.map(|entry| entry?.str()?.extract());
    Ok(entries.collect::<PyResult<Vec<String>>>()?.join(","))
}

/// Adds a rank for a CUDA device's number and a stream of it.
#[expect(unsafe_code, reason = "takes a raw handle")]
fn adopt_stream(builder: Builder, pair: &Bound<'_, PyAny>) -> PyResult<Builder> {
    let (ordinal, stream): (usize, Bound<'_, PyAny>) = pair.extract()?;
    let handle = match stream.getattr_opt("__cuda_stream__")? {
        Some(method) => method.call0()?.get_item(1)?,
        None => stream.getattr_opt("cuda_stream")?.unwrap_or(stream.clone()),
    };
    let handle = std::ptr::with_exposed_provenance_mut(handle.extract()?);
    // SAFETY: an object keeps its stream. A program that passes a number keeps the stream itself.
    Ok(unsafe { builder.adopt_stream(ordinal, handle, stream.unbind()) })
}

/// A `timedelta`, or a number of seconds that may be infinite.
pub(crate) fn duration(value: &Bound<'_, PyAny>) -> PyResult<Duration> {
    match value.extract::<f64>() {
        Ok(seconds) if seconds >= 0.0 => {
            Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        }
        Ok(seconds) => Err(ConfigError::new_err(format!(
            "the timeout is {seconds}, which is not a number of seconds"
        ))),
        Err(_) => value.extract(),
    }
}
