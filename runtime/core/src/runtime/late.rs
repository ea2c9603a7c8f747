//! Lets a caller stop holding work back for peers that are late.

use std::time::{Duration, Instant};

use super::callbacks::{self, Duty};
use super::{Completion, Runtime};

impl Runtime {
    /// Waits for `completion`, driving batches meanwhile, and runs `release` if it has not ended
    /// after `patience`. A batch may be waiting for that, so its callbacks must not wait for one.
    pub(crate) fn release_if_late<T>(
        &self,
        completion: &Completion,
        patience: Duration,
        release: impl FnOnce() -> T,
    ) -> Option<T> {
        let (until, mut state) = (Instant::now() + patience, self.state.lock());
        while !completion.is_done() && callbacks::duty().is_none() {
            if Instant::now() >= until {
                self.hand_over(&state);
                drop(state);
                return Some(callbacks::during(Duty::RunsBatch, release));
            }
            if !self.drive(&mut state, true) {
                self.progress.wait_until(&mut state, until);
            }
        }
        None
    }
}
