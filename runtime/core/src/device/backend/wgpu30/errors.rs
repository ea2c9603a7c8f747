//! Keeps wgpu's errors and panics from reaching the device's owner.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::base::error::panic_text;
use crate::{Error, ErrorKind, Result};

/// Runs wgpu calls and returns what they raise. Error scopes are per thread, so this neither sees
/// the owner's errors nor needs its handler.
pub(crate) fn guarded<T>(device: &wgpu::Device, calls: impl FnOnce() -> T) -> Result<T> {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
    let scopes = [Internal, Validation, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let result = unwinding(calls);
    let errors = scopes
        .into_iter()
        .rev()
        .map(|scope| pollster::block_on(scope.pop()));
    match errors.fold(None, Option::or) {
        None => result,
        Some(wgpu::Error::OutOfMemory { .. }) => Err(Error::new(
            ErrorKind::OutOfMemory,
            "the device is out of memory",
        )),
        Some(error) => {
            let text = error.to_string();
            Err(Error::device(
                text.split_whitespace().collect::<Vec<_>>().join(" "),
            ))
        }
    }
}

/// Why a device could not be opened. wgpu's error has no kind, only a text.
pub(super) fn not_opened(error: impl std::fmt::Display, otherwise: ErrorKind) -> Error {
    let text = error.to_string();
    match text.contains("Out of memory") || text.contains("Not enough memory") {
        true => Error::new(ErrorKind::OutOfMemory, text),
        false => Error::new(otherwise, text),
    }
}

/// wgpu panics on some failures, such as polling a lost device.
pub(super) fn unwinding<T>(calls: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(calls))
        .map_err(|panic| Error::device(format_args!("wgpu failed: {}", panic_text(&*panic))))
}
