//! `allfold._native`, the module behind allfold's Python package.
//!
//! Three rules hold throughout. Whatever can block runs in [`wait::released`]. No thread of the
//! library takes the GIL, so what it may drop holds Python objects only as `Py`, whose release
//! is deferred. Every value of the library's is in a [`fork::Owned`].

mod array;
mod backend;
mod buffer;
mod calls;
mod command;
mod dtype;
mod error;
mod fork;
mod group;
mod info;
mod lifetime;
mod logs;
mod options;
mod pending;
mod rank;
mod run;
mod scope;
mod sharded;
mod wait;

use pyo3::prelude::*;

// Only the GIL keeps a fork from copying one of our locks while it is held.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<buffer::Buffer>()?;
    module.add_class::<calls::Calls>()?;
    module.add_class::<calls::RankCalls>()?;
    module.add_class::<group::Group>()?;
    module.add_class::<group::Survivors>()?;
    module.add_class::<info::DeviceInfo>()?;
    module.add_class::<info::LinkInfo>()?;
    module.add_class::<info::Report>()?;
    module.add_class::<pending::Pending>()?;
    module.add_class::<rank::Rank>()?;
    module.add_class::<scope::Scope>()?;
    module.add_class::<sharded::Kernel>()?;
    module.add_class::<sharded::OnDevices>()?;
    module.add_class::<sharded::Values>()?;
    module.add_class::<sharded::Sharded>()?;
    module.add_function(wrap_pyfunction!(info::devices, module)?)?;
    module.add_function(wrap_pyfunction!(command::_command, module)?)?;
    backend::register(module)?;
    fork::count_forks(module)?;
    lifetime::close_at_exit(module)?;
    // PyO3 lists the private names too.
    module.delattr("__all__")
}
