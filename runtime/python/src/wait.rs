//! Blocks without the GIL, and still answers signals.

use std::cell::Cell;

use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::fork::forks;
use crate::logs;

thread_local! {
    /// Whether this is the thread that runs signal handlers, and after how many forks that was so.
    static IS_MAIN: Cell<Option<(bool, u32)>> = const { Cell::new(None) };
    /// What a signal handler has raised during the current wait.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs `work` with the GIL released. On the main thread, its waits let Python's signal handlers run.
/// If one raises, as that of Ctrl-C does, the wait ends and this raises the same.
pub(crate) fn released<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> allfold::Result<T> + Send,
) -> PyResult<T> {
    logs::collect();
    let result = match is_main(py)? {
        true => py.detach(|| allfold::interruptible(run_handlers, work)),
        false => py.detach(work),
    };
    RAISED.take().map_or_else(|| logs::forward(py), Err)?;
    result.or_raise(py)
}

/// Says whether a handler has raised.
fn run_handlers() -> bool {
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    raised.map(|error| RAISED.set(Some(error))).is_some()
}

fn is_main(py: Python<'_>) -> PyResult<bool> {
    if let Some((is_main, _)) = IS_MAIN.get().filter(|&(_, then)| then == forks()) {
        return Ok(is_main);
    }
    let threading = py.import("threading")?;
    let main = threading.call_method0("main_thread")?.getattr("ident")?;
    let is_main = main.eq(threading.call_method0("get_ident")?)?;
    IS_MAIN.set(Some((is_main, forks())));
    Ok(is_main)
}
