//! A thread for each rank.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use allfold::Error;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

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
        let call = |py: Python<'_>| {
            call_or_hang(
                work.bind(py),
                (Rank::new(py, rank.clone(), &root)?,).into_pyobject(py)?,
            )
        };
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

/// Before 3.14, an interpreter that exits ends its other threads by unwinding them, which Rust's frames
/// answer with an abort. So such a thread stops here for good, as it does in later versions.
#[expect(unsafe_code, reason = "calls CPython through a type that may unwind")]
fn call_or_hang(work: &Bound<'_, PyAny>, arguments: Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
    type Object = *mut ffi::PyObject;
    struct Hang;
    impl Drop for Hang {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }
    let call: unsafe extern "C" fn(Object, Object) -> Object = ffi::PyObject_CallObject;
    // SAFETY: the two ABIs differ only in whether they unwind. The GIL is held, both objects are
    // live, and the result is a new reference or null.
    unsafe {
        let call: unsafe extern "C-unwind" fn(Object, Object) -> Object =
            std::mem::transmute(std::hint::black_box(call));
        let hang = Hang;
        let result = call(work.as_ptr(), arguments.as_ptr());
        std::mem::forget(hang);
        Bound::from_owned_ptr_or_err(work.py(), result).map(Bound::unbind)
    }
}
