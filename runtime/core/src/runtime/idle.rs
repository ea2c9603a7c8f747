//! Gives back the slots that slow a device's submits, when no call comes to do that.

use std::time::Instant;

use parking_lot::MutexGuard;

use super::callbacks::{self, Duty};
use super::{Locked, Runtime, State};

impl Runtime {
    /// Sets the group's thread an alarm, if it needs one and has none. So calls that follow each
    /// other do not wake it, and an idle group wakes until its slots are gone.
    pub(super) fn schedule_trim(&self, state: &mut State) {
        if state.trim_at.is_none() {
            state.trim_at = (self.executor.try_lock()).and_then(|it| it.arena.next_trim());
            if state.trim_at.is_some() {
                self.chores.notify_one();
            }
        }
    }

    /// Says whether the alarm was due. The lock may then have been released.
    pub(super) fn trim(&self, state: &mut Locked<'_>) -> bool {
        if state.trim_at.take_if(|at| *at <= Instant::now()).is_none() {
            return false;
        }
        // A batch that is running trims the arena itself, and sets the next alarm.
        let executor = (!state.driving).then(|| self.executor.try_lock());
        let Some(mut executor) = executor.flatten() else {
            return true;
        };
        let idle = executor.arena.trim();
        state.trim_at = executor.arena.next_trim();
        drop(executor);
        if !idle.is_empty() {
            MutexGuard::unlocked(state, || {
                drop(idle);
                let devices = self.members.iter().flat_map(|member| &member.device);
                let free = || devices.for_each(|device| device.free_finished());
                callbacks::during(Duty::RunsBatch, free);
            });
        }
        true
    }
}
