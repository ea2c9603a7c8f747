//! Plain descriptions: of devices, of links, and of what a call used.

use pyo3::prelude::*;

use crate::error::ConfigError;
use crate::fork::why_no_gpus;
use crate::wait::released;

/// Every device that can be a rank: the GPU adapters, the CPU, and then any CUDA devices.
#[pyfunction]
pub(crate) fn devices(py: Python<'_>) -> PyResult<Vec<DeviceInfo>> {
    why_no_gpus().map_or(Ok(()), |why| Err(ConfigError::new_err(why)))?;
    released(py, || {
        Ok(allfold::devices().into_iter().map(DeviceInfo).collect())
    })
}

/// A device that can be a rank.
#[pyclass(frozen, eq, module = "allfold")]
#[derive(PartialEq)]
pub(crate) struct DeviceInfo(pub(crate) allfold::DeviceInfo);

#[pymethods]
impl DeviceInfo {
    /// Its position in `devices()`, or `None` for a rank that was made from a stream.
    #[getter]
    fn index(&self) -> Option<usize> {
        self.0.index()
    }

    /// The name that its driver gives it.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// Its API: "vulkan", "metal", "dx12", "gl", "cuda" or "cpu".
    #[getter]
    fn backend(&self) -> &str {
        self.0.backend()
    }

    /// Its driver's name and version, as far as the API reports them.
    #[getter]
    fn driver(&self) -> &str {
        self.0.driver()
    }

    /// "discrete", "integrated", "software", "cpu" or "other".
    #[getter]
    fn kind(&self) -> String {
        self.0.kind().to_string()
    }

    /// Its PCI address, if the API reports one.
    #[getter]
    fn pci_address(&self) -> Option<&str> {
        self.0.pci_address()
    }

    fn __repr__(&self) -> String {
        format!("<allfold.DeviceInfo {} ({})>", self.name(), self.backend())
    }
}

/// The best link between two ranks.
#[pyclass(frozen, module = "allfold")]
pub(crate) struct LinkInfo(pub(crate) allfold::LinkInfo);

#[pymethods]
impl LinkInfo {
    /// Its name, such as "host-import".
    #[getter]
    fn link(&self) -> String {
        self.0.link().to_string()
    }

    /// Why the pair has this link and no better one.
    #[getter]
    fn reason(&self) -> &str {
        self.0.reason()
    }

    fn __repr__(&self) -> String {
        format!("<allfold.LinkInfo {}: {}>", self.link(), self.reason())
    }
}

/// The links, engines and algorithm that one call used in this process.
#[pyclass(frozen, module = "allfold")]
pub(crate) struct Report(pub(crate) allfold::Report);

#[pymethods]
impl Report {
    /// The links that data crossed, best first.
    #[getter]
    fn links(&self) -> Vec<String> {
        self.0.links().iter().map(ToString::to_string).collect()
    }

    /// The engines that did arithmetic: "device", "host" or both.
    #[getter]
    fn engines(&self) -> Vec<String> {
        self.0.engines().iter().map(ToString::to_string).collect()
    }

    /// The algorithm of the reduction, or `None` for a call that did no arithmetic.
    #[getter]
    fn algorithm(&self) -> Option<String> {
        self.0.algorithm().as_ref().map(ToString::to_string)
    }

    fn __repr__(&self) -> String {
        let (links, engines) = (self.links().join(", "), self.engines().join(", "));
        let algorithm = self.algorithm().unwrap_or_else(|| "None".to_owned());
        format!("<allfold.Report links=[{links}] engines=[{engines}] algorithm={algorithm}>")
    }
}
