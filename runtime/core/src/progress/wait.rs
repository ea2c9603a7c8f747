//! What a thread does while it waits for a call: it runs batches, polls for a moment, and sleeps.

use std::sync::Arc;
use std::sync::atomic::Ordering;
#[cfg(feature = "wgpu-30")]
use std::time::Duration;
use std::time::Instant;

use super::{Completion, Locked, Runtime};
use crate::Result;
use crate::base::backoff::{Backoff, Pace};
use crate::base::{callbacks, interrupt};
use crate::host;
use crate::transport::Processes;

impl Runtime {
    /// Blocks until `completion` ends. It fails where the thread may not block.
    pub(crate) fn wait(&self, completion: &Arc<Completion>) -> Result<()> {
        self.wait_until(completion, None)
    }

    /// The same, but no longer than `until`, unless the thread is running a batch then.
    pub(crate) fn wait_until(
        &self,
        completion: &Arc<Completion>,
        until: Option<Instant>,
    ) -> Result<()> {
        self.check_owner()?;
        let (mut next_alarm, mut backoff) = (None, None);
        let mut state = self.state.lock();
        while !completion.is_done() && until.is_none_or(|until| Instant::now() < until) {
            if let Err(error) = callbacks::may_block("the call goes on, detached") {
                self.hand_over(&mut state);
                return Err(error.context("wait"));
            }
            let from_now = |(alarm, patience)| (alarm, Instant::now() + patience);
            let (alarm, at) = *next_alarm.get_or_insert_with(|| from_now(self.first_alarm()));
            if !self.drive(&mut state, Some(completion)) {
                let end = interrupt::limit(until.map_or(at, |until| until.min(at)));
                self.pause(&mut state, completion, &mut backoff, end);
            }
            if !completion.is_done() && interrupt::is_due() {
                self.hand_over(&mut state);
                if let Err(error) = Locked::unlocked(&mut state, interrupt::check) {
                    self.interrupt(&mut state, error);
                }
            }
            if !completion.is_done() && Instant::now() >= at {
                // A call that is matched has the executor's deadlines from here on.
                next_alarm = self.ring(&mut state, alarm, completion).map(from_now);
            }
        }
        self.hand_over(&mut state);
        Ok(())
    }

    /// Waits for `completion`, and runs `release` if it has not ended after `patience`. A batch may
    /// be waiting for that, so its callbacks must not wait for one.
    #[cfg(feature = "wgpu-30")]
    pub(crate) fn release_if_late<T>(
        &self,
        completion: &Completion,
        patience: Duration,
        release: impl FnOnce() -> T,
    ) -> Option<T> {
        let (until, mut backoff) = (Instant::now() + patience, None);
        let mut state = self.state.lock();
        while !completion.is_done() && callbacks::duty().is_none() {
            if Instant::now() >= until {
                self.hand_over(&mut state);
                drop(state);
                return Some(callbacks::during(callbacks::Duty::RunsBatch, release));
            }
            if !self.drive(&mut state, Some(completion)) {
                self.pause(&mut state, completion, &mut backoff, until);
            }
        }
        None
    }

    /// Returns when something may have changed, or at `until`. While it polls, the thread helps the
    /// host engine, which would otherwise need another core for a worker.
    fn pause(
        &self,
        state: &mut Locked<'_>,
        completion: &Completion,
        backoff: &mut Option<Backoff>,
        until: Instant,
    ) {
        let peers = (self.processes.as_deref())
            .filter(|_| state.remote.as_ref().is_some_and(|it| !it.is_idle()));
        let backoff =
            backoff.get_or_insert_with(|| Backoff::new(peers.map_or(Pace::Call, Processes::pace)));
        if backoff.is_over() {
            self.hand_over(state);
            self.progress.wait_until(state, until);
        } else if let Some(processes) = peers {
            self.poll_mail(state, processes, completion, backoff);
        } else {
            self.hand_over(state);
            let is_over = || completion.is_done() || Instant::now() >= until;
            Locked::unlocked(state, || host::help_until(backoff, is_over));
        }
    }

    /// Waits for the other processes' word for as long as `backoff` lets it, and reads that.
    fn poll_mail(
        &self,
        state: &mut Locked<'_>,
        processes: &Processes,
        completion: &Completion,
        backoff: &Backoff,
    ) {
        // What it has not waited for before may end a burst.
        self.vote(state, true);
        let remote = state.remote.as_mut().expect("there are processes");
        if !remote.is_idle() {
            remote.pollers += 1;
            let (alarm, readings) = (remote.alarm(), self.readings.load(Ordering::Relaxed));
            self.hand_over(state);
            let has_news = || {
                processes.has_mail()
                    || self.readings.load(Ordering::Relaxed) != readings
                    || completion.is_done()
                    || alarm.is_some_and(|end| end <= Instant::now())
            };
            Locked::unlocked(state, || while backoff.poll() && !has_news() {});
            state.remote.as_mut().expect("it stays").pollers -= 1;
            self.read_mail(state, true);
        }
        // Another thread's call may have its place now.
        self.progress.notify_all();
    }
}
