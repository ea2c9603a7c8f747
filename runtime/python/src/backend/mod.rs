//! The native half of the `torch.distributed` backend. It knows addresses, lengths and streams, and
//! nothing of PyTorch, so one build serves every version and flavour of that.
//!
//! `allfold/torch/_backend.pyi` describes these classes for the Python half, which is their only
//! user. That half vouches for every address that it passes.
#![expect(unsafe_code, reason = "takes the addresses of tensors and streams")]

mod call;
mod communicator;
mod relay;
mod request;
mod tags;

use pyo3::prelude::*;

/// Equal in the processes that can share memory, and `None` where none can.
#[pyfunction]
fn machine_name() -> Option<String> {
    allfold::internal::machine_name()
}

/// Adds the module `allfold.torch._backend`, which is then imported like any other.
pub(crate) fn register(parent: &Bound<'_, PyModule>) -> PyResult<()> {
    let (py, name) = (parent.py(), "allfold.torch._backend");
    let module = PyModule::new(py, name)?;
    module.add_class::<call::Call>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<relay::Relay>()?;
    module.add_function(wrap_pyfunction!(machine_name, &module)?)?;
    py.import("sys")?.getattr("modules")?.set_item(name, module)
}
