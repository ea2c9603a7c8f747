//! A rank's queue as the recorder sees it: the scopes that it has yet to run, and how long it may
//! be waited for.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::device::backend::{Device, Ticket};

/// A queue that is busy for longer than this leaves its spans unmeasured.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// For reading the timestamps of an idle device, after stuck ones have used up the deadline.
const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Queue {
    pub(super) device: Arc<dyn Device>,
    /// Each device scope holds a clone until it is recorded.
    scopes: Arc<()>,
    /// The deadline of all queues, and a ticket behind this one's recorded work.
    closing: OnceLock<(Instant, Option<Ticket>)>,
}

impl Queue {
    pub(super) fn new(device: &Arc<dyn Device>) -> Arc<Self> {
        Arc::new(Self {
            device: device.clone(),
            scopes: Arc::default(),
            closing: OnceLock::new(),
        })
    }

    /// The queue is polled for as long as this is held.
    pub(super) fn watch(&self) -> Arc<()> {
        self.scopes.clone()
    }

    fn has_scopes(&self) -> bool {
        Arc::strong_count(&self.scopes) > 1
    }

    /// Runs the callbacks that record device scopes, which the program may never poll for.
    pub(super) fn collect_scopes(&self) {
        if self.has_scopes() {
            let _ = self.device.submit(&[]);
        }
    }

    /// Ends every wait by `until`, unless the queue is idle. `has_stamps` says whether any
    /// timestamps are yet to be read.
    pub(super) fn close(&self, until: Instant, has_stamps: bool) {
        let ticket = (has_stamps || self.has_scopes()).then(|| self.device.submit(&[]).ok());
        let _ = self.closing.set((until, ticket.flatten()));
    }

    /// Waits for the scopes of a closed queue.
    pub(super) fn drain(&self) {
        if let (Some(&(_, Some(ticket))), true) = (self.closing.get(), self.has_scopes()) {
            let _ = self.device.wait(ticket, self.timeout());
        }
    }

    /// How long a wait that begins now may take.
    pub(super) fn timeout(&self) -> Duration {
        let Some(&(until, ticket)) = self.closing.get() else {
            return PATIENCE;
        };
        let is_idle = ticket.is_none_or(|ticket| self.device.reached(ticket).unwrap_or(false));
        time_left(Instant::now(), until, is_idle)
    }
}

fn time_left(now: Instant, until: Instant, is_idle: bool) -> Duration {
    let left = until.saturating_duration_since(now);
    if is_idle { left.max(GRACE) } else { left }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stuck_queues_share_one_deadline_and_an_idle_one_is_still_read() {
        let start = Instant::now();
        let (mut now, until) = (start, start + PATIENCE);
        for _ in 0..8 {
            now += time_left(now, until, false);
        }
        assert_eq!(now - start, PATIENCE);
        assert_eq!(time_left(now, until, true), GRACE);
    }
}
