//! Finishes the traces of groups that are never dropped: one in a `static`, or any at `exit`.
#![expect(unsafe_code, reason = "registers a function with the C library")]

use std::convert::Infallible;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Recorder;
use crate::base::backoff::{self, Pace};

/// How long an exit waits for devices. What the host timed is in the file long before.
const PATIENCE: Duration = Duration::from_secs(3);

static RECORDERS: Mutex<Vec<Weak<Recorder>>> = Mutex::new(Vec::new());
/// The process that registered the hook. A child of `fork` has it too, but none of the threads.
static PROCESS: AtomicU32 = AtomicU32::new(0);

// SAFETY: this is the C standard's signature, and any function may be registered.
unsafe extern "C" {
    safe fn atexit(hook: extern "C" fn()) -> c_int;
}

/// The group's devices must be open, so that the hook runs before those that their drivers set.
/// It is registered for each group, since a later one may have loaded another driver.
pub(super) fn finish_at_exit(recorder: &Arc<Recorder>) {
    let mut recorders = RECORDERS.lock();
    recorders.retain(|it| it.strong_count() > 0);
    recorders.push(Arc::downgrade(recorder));
    PROCESS.store(std::process::id(), Ordering::Relaxed);
    atexit(finish_all);
}

/// The work is left to new threads: this one has lost its thread-locals, and may hold any lock.
extern "C" fn finish_all() {
    if PROCESS.load(Ordering::Relaxed) != std::process::id() {
        return;
    }
    let recorders = std::mem::take(&mut *RECORDERS.lock());
    let finish = |recorder: Arc<Recorder>| {
        let thread = std::thread::Builder::new().name("allfold exit".to_owned());
        thread.spawn(move || recorder.finish()).ok()
    };
    let open = (recorders.iter().filter_map(Weak::upgrade)).filter(|it| it.is_open());
    let threads = Vec::from_iter(open.filter_map(finish));
    let are_finished = || Ok::<_, Infallible>(threads.iter().all(|it| it.is_finished()));
    let _ = backoff::watch(Pace::Long, Instant::now() + PATIENCE, are_finished);
}
