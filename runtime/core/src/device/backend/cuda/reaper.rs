//! A thread for the driver calls that may wait for the whole device, the user's other streams
//! included: loading and unloading code, and most ways to free memory. They have no deadline, so
//! no thread that has one makes them.
//!
//! The driver may hold up other threads' calls meanwhile. So memory is *parked* before it is
//! freed, and most programs get to their end without such a free.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use parking_lot::Mutex;

use super::context::Context;
use crate::Result;
use crate::base::error::no_thread;

/// After this long, the end of a rank leaves the thread to finish alone.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

const MAX_PARKED_BYTES: u64 = 32 << 20;

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Reaper {
    jobs: Option<Sender<Job>>,
    /// Their bytes, and the values.
    parked: Mutex<(u64, Vec<Box<dyn Send>>)>,
    /// Nothing is sent on it; it closes as the thread ends.
    ended: Receiver<()>,
    thread: Option<JoinHandle<()>>,
}

impl Reaper {
    /// The thread keeps `context` until the end, since the last release of one waits too.
    pub(super) fn start(context: Arc<Context>) -> Result<Self> {
        let ((jobs, awaited), (ending, ended)) = (unbounded::<Job>(), bounded(0));
        let serve = move || {
            awaited.into_iter().for_each(|job| job());
            drop(context);
            drop(ending);
        };
        let thread = std::thread::Builder::new().name("allfold cuda".to_owned());
        Ok(Self {
            thread: Some(thread.spawn(serve).map_err(no_thread)?),
            jobs: Some(jobs),
            parked: Mutex::default(),
            ended,
        })
    }

    pub(super) fn later(&self, job: impl FnOnce() + Send + 'static) {
        if let Some(jobs) = &self.jobs {
            // This fails only after a panic on the thread.
            let _ = jobs.send(Box::new(job));
        }
    }

    pub(super) fn discard(&self, value: impl Send + 'static) {
        self.later(move || drop(value));
    }

    /// Discards `memory` once enough is parked, or the rank ends.
    pub(super) fn park(&self, bytes: u64, memory: impl Send + 'static) {
        let mut parked = self.parked.lock();
        parked.0 += bytes;
        parked.1.push(Box::new(memory));
        if parked.0 > MAX_PARKED_BYTES {
            self.discard(std::mem::take(&mut *parked));
        }
    }

    /// Frees all that is parked or discarded, unless that takes longer than [`PATIENCE`].
    pub(super) fn free_all(&self) {
        let parked = std::mem::take(&mut *self.parked.lock());
        self.run(PATIENCE, move || drop(parked));
    }

    /// The result of `job`, which runs after all earlier ones, unless that takes over `timeout`.
    pub(super) fn run<T: Send + 'static>(
        &self,
        timeout: Duration,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let (report, result) = bounded(0);
        self.later(move || drop(report.send(job())));
        result.recv_timeout(timeout).ok()
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        let parked = std::mem::take(self.parked.get_mut());
        self.discard(parked);
        self.jobs = None;
        match (self.ended.recv_timeout(PATIENCE), self.thread.take()) {
            (Err(RecvTimeoutError::Disconnected), Some(thread)) => drop(thread.join()),
            _ => tracing::warn!("a busy CUDA device will get its memory back when it is idle"),
        }
    }
}
