//! Turns the signals that end a command into an error, so that unfinished outputs are removed.

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, io, thread};

use allfold::Group;
use signal_hook::consts::*;
use signal_hook::flag;

use crate::base::error::{Error, Result, failed};

const POLL_TIME: Duration = Duration::from_millis(10);
/// A closing terminal, `timeout` and launchers each send their signal more than once.
const REPEAT_TIME: Duration = Duration::from_secs(1);

/// Those of a terminal, and those with which schedulers end a job or announce its end.
#[cfg(unix)]
const SIGNALS: [c_int; 8] = [
    SIGINT, SIGQUIT, SIGHUP, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM,
];
#[cfg(not(unix))]
const SIGNALS: [c_int; 3] = [SIGINT, SIGTERM, SIGBREAK];

/// The signal that has arrived, or zero.
#[derive(Clone, Default)]
pub(super) struct Interrupt(Arc<AtomicUsize>);

impl Interrupt {
    /// A later signal ends the process at once, in case the work is stuck.
    pub(super) fn watch() -> Result<Self> {
        Self::start().map_err(|error| failed!("could not watch for signals: {error}"))
    }

    fn start() -> io::Result<Self> {
        let (interrupt, is_overdue) = (Self::default(), Arc::<AtomicBool>::default());
        for signal in SIGNALS.into_iter().filter(|&signal| !is_ignored(signal)) {
            flag::register_conditional_default(signal, is_overdue.clone())?;
            flag::register_usize(signal, interrupt.0.clone(), signal as usize)?;
        }
        // Once it is caught, a write past `ulimit -f` fails like one to a full disk.
        #[cfg(unix)]
        flag::register(SIGXFSZ, Arc::default())?;
        let watched = interrupt.clone();
        thread::Builder::new().spawn(move || {
            while watched.check().is_ok() {
                thread::sleep(REPEAT_TIME / 10);
            }
            thread::sleep(REPEAT_TIME);
            is_overdue.store(true, Ordering::Relaxed);
        })?;
        Ok(interrupt)
    }

    /// Runs `work`. If a signal arrives meanwhile, it ends `group` and removes the `unfinished`
    /// folders at once. A launcher kills its processes a second later, and `work` may be waiting for
    /// one of them or for the disk.
    pub(super) fn guard<T>(
        &self,
        group: &Group,
        unfinished: &[PathBuf],
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (working, ended) = mpsc::channel::<()>();
        let watch = move || {
            while ended.recv_timeout(POLL_TIME) == Err(RecvTimeoutError::Timeout) {
                if self.check().is_err() {
                    group.abort();
                    // What this misses goes when `work` unwinds.
                    return unfinished
                        .iter()
                        .for_each(|it| drop(fs::remove_dir_all(it)));
                }
            }
        };
        let outcome = thread::scope(|scope| {
            let _working = working;
            let watcher = thread::Builder::new().spawn_scoped(scope, watch);
            watcher.map_err(|error| failed!("could not start a thread: {error}"))?;
            work()
        });
        self.check().and(outcome)
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.0.load(Ordering::Relaxed) {
            0 => Ok(()),
            signal => Err(Error::Interrupted(signal as i32)),
        }
    }
}

/// `nohup` has a command ignore SIGHUP, and a script has its background jobs ignore Ctrl-C.
#[cfg(unix)]
#[expect(unsafe_code, reason = "asks for a signal's action")]
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`. With no new action, the call only fills in this one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

#[cfg(not(unix))]
fn is_ignored(_: c_int) -> bool {
    false
}
