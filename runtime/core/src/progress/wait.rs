//! What a thread does while it waits for a call: it runs batches, polls for a moment, and sleeps.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Completion, Locked, Runtime};
use crate::Result;
use crate::base::callbacks;
use crate::device::backend::SPIN_TIME;

/// A peer's thread on another core ends a small call sooner than a yield would return.
const BUSY_TIME: Duration = Duration::from_micros(5);

impl Runtime {
    /// Blocks until `completion` ends. It fails where the thread may not block.
    pub(crate) fn wait(&self, completion: &Arc<Completion>) -> Result<()> {
        let (mut next_alarm, mut polls_since) = (None, None);
        let mut state = self.state.lock();
        while !completion.is_done() {
            if let Err(error) = callbacks::may_block("the call goes on, detached") {
                self.hand_over(&mut state);
                return Err(error.context("wait"));
            }
            let from_now = |(alarm, patience)| (alarm, Instant::now() + patience);
            let (alarm, at) = *next_alarm.get_or_insert_with(|| from_now(self.first_alarm()));
            if !self.drive(&mut state, Some(&completion.ranks)) {
                self.pause(&mut state, completion, &mut polls_since, at);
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
        let (until, mut polls_since) = (Instant::now() + patience, None);
        let mut state = self.state.lock();
        while !completion.is_done() && callbacks::duty().is_none() {
            if Instant::now() >= until {
                self.hand_over(&mut state);
                drop(state);
                return Some(callbacks::during(callbacks::Duty::RunsBatch, release));
            }
            if !self.drive(&mut state, Some(&completion.ranks)) {
                self.pause(&mut state, completion, &mut polls_since, until);
            }
        }
        None
    }

    /// Returns when something may have changed, or at `until`. Being woken costs as much as a small
    /// call, so a thread first polls. `since` is when it began to.
    fn pause(
        &self,
        state: &mut Locked<'_>,
        completion: &Completion,
        since: &mut Option<Instant>,
        until: Instant,
    ) {
        self.hand_over(state);
        let since = *since.get_or_insert_with(Instant::now);
        if since.elapsed() > SPIN_TIME {
            self.progress.wait_until(state, until);
            return;
        }
        // The leader's answer comes by way of the lock, and this thread is then to run the batch.
        let is_remote = usize::from(state.remote.has_posted());
        state.remote.pollers += is_remote;
        Locked::unlocked(state, || {
            while !completion.is_done() && since.elapsed() <= SPIN_TIME {
                if is_remote == 0 && since.elapsed() < BUSY_TIME {
                    std::hint::spin_loop();
                    continue;
                }
                std::thread::yield_now();
                if is_remote == 1 {
                    return;
                }
            }
        });
        state.remote.pollers -= is_remote;
    }
}
