//! A thread for each rank.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use allfold::Error;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::lifetime::Root;
use crate::rank::Rank;

/// How long a signal may go unnoticed.
const SLICE: Duration = Duration::from_millis(100);

/// `Group::run` joins its threads, and nothing can make Python code return. So it gets a thread of its
/// own, which Ctrl-C leaves behind.
pub(crate) fn run(
    group: &allfold::Group,
    work: &Bound<'_, PyAny>,
    root: &Arc<Root>,
) -> PyResult<Vec<Py<PyAny>>> {
    let (py, work, root) = (work.py(), work.clone().unbind(), root.clone());
    let run_one = move |rank: &allfold::Rank| {
        let call = |py: Python<'_>| work.call1(py, (Rank::new(py, rank.clone(), &root)?,));
        let outcome = Python::try_attach(|py| call(py).map_err(Error::other));
        outcome.unwrap_or_else(|| Err(Error::other("the interpreter is exiting")))
    };
    let ((is_running, mut ended), own) = (channel::<()>(), group.clone());
    let thread = std::thread::Builder::new().name("allfold run".to_owned());
    let thread = thread.spawn(move || {
        let _is_running = is_running;
        own.run(run_one)
    })?;
    let mut has_ended = || {
        let ended = &mut ended;
        py.detach(move || ended.recv_timeout(SLICE) != Err(RecvTimeoutError::Timeout))
    };
    while !has_ended() {
        if let Err(error) = py.check_signals() {
            py.detach(|| group.abort());
            // The threads that were in a call are about to end.
            has_ended();
            return Err(error);
        }
    }
    let outcome = py.detach(|| thread.join());
    (outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).or_raise(py)
}
