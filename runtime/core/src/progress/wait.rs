//! What a thread does while it waits for a call: it runs batches, polls for a moment, and sleeps.

use std::sync::Arc;
#[cfg(feature = "wgpu-30")]
use std::time::Duration;
use std::time::Instant;

use super::{Completion, Locked, Runtime};
use crate::Result;
use crate::base::backoff::{Backoff, Pace};
use crate::base::callbacks;
use crate::host;

impl Runtime {
    /// Blocks until `completion` ends. It fails where the thread may not block.
    pub(crate) fn wait(&self, completion: &Arc<Completion>) -> Result<()> {
        let (mut next_alarm, mut backoff) = (None, None);
        let mut state = self.state.lock();
        while !completion.is_done() {
            if let Err(error) = callbacks::may_block("the call goes on, detached") {
                self.hand_over(&mut state);
                return Err(error.context("wait"));
            }
            let from_now = |(alarm, patience)| (alarm, Instant::now() + patience);
            let (alarm, at) = *next_alarm.get_or_insert_with(|| from_now(self.first_alarm()));
            if !self.drive(&mut state, Some(completion)) {
                self.pause(&mut state, completion, &mut backoff, at);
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
        self.hand_over(state);
        // The leader's answer comes by way of the lock, and this thread is then to run the batch.
        let is_remote = state.remote.has_posted();
        let pace = if is_remote { Pace::Submit } else { Pace::Call };
        let backoff = backoff.get_or_insert_with(|| Backoff::new(pace));
        if backoff.is_over() {
            self.progress.wait_until(state, until);
            return;
        }
        state.remote.pollers += usize::from(is_remote);
        Locked::unlocked(state, || match is_remote {
            true => _ = backoff.poll(),
            false => host::help_until(backoff, || completion.is_done() || Instant::now() >= until),
        });
        state.remote.pollers -= usize::from(is_remote);
    }
}
