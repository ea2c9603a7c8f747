//! The `allfold` command, which shares the module's copy of the library.
#![expect(unsafe_code, reason = "the command changes the environment and forks")]

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the command with these arguments, the first of which is its name, and returns its exit status.
#[pyfunction]
pub(crate) fn _command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    // SAFETY: only `allfold.__main__` calls this, in an interpreter that has started no thread.
    py.detach(|| unsafe { allfold_cli::main(arguments) })
}
