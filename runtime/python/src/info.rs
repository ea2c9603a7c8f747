//! Plain descriptions: of devices, of links, and of what a call used.

use pyo3::IntoPyObjectExt;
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
pub(crate) struct Report(allfold::Report, Option<(Counting, Vec<Vec<usize>>)>);

/// How to give the counts that an all-to-all has learned.
#[derive(Clone, Copy)]
pub(crate) struct Counting {
    pub(crate) row_len: usize,
    pub(crate) is_group: bool,
}

impl Report {
    /// Waits for the call.
    pub(crate) fn of(call: &allfold::Pending, counting: Option<Counting>) -> allfold::Result<Self> {
        let report = call.outcome()?;
        let counts = counting.map(|_| call.received()).transpose()?;
        Ok(Self(report, counting.zip(counts)))
    }
}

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

    /// After an `all_to_all` with `send` alone, the rows that came from each rank, and else `None`.
    ///
    /// A group's call has such a list for each of `Group.ranks`.
    #[getter]
    fn received(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let Some((Counting { row_len, is_group }, counts)) = &self.1 else {
            return Ok(py.None());
        };
        let rows = |counts: &Vec<usize>| Vec::from_iter(counts.iter().map(|it| it / row_len));
        match is_group {
            true => Vec::from_iter(counts.iter().map(rows)).into_py_any(py),
            false => rows(&counts[0]).into_py_any(py),
        }
    }

    fn __repr__(&self) -> String {
        let (links, engines) = (self.links().join(", "), self.engines().join(", "));
        let algorithm = self.algorithm().unwrap_or_else(|| "None".to_owned());
        format!("<allfold.Report links=[{links}] engines=[{engines}] algorithm={algorithm}>")
    }
}
