//! `allfold._native`, the module behind allfold's Python package.
//!
//! Three rules hold throughout. Whatever can block runs in [`wait::released`]. No thread of the
//! library takes the GIL, so what it may drop holds Python objects only as `Py`, whose release
//! is deferred. Every value of the library's is in a [`fork::Owned`].

mod command;
mod dtype;
mod error;
mod fork;
mod group;
mod lifetime;
mod options;
mod wait;

use pyo3::prelude::*;

// Only the GIL keeps a fork from copying one of our locks while it is held.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<group::Group>()?;
    module.add_function(wrap_pyfunction!(command::_command, module)?)?;
    fork::count_forks(module)?;
    lifetime::close_at_exit(module)
}
