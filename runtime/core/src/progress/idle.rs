//! Gives back the slots that slow a device's submits, when no call comes to do that.

use std::time::Instant;

use super::{Locked, Runtime, State};
use crate::base::callbacks::{self, Duty};
use crate::base::sync::MutexGuard;

impl Runtime {
    /// Sets the background threads an alarm, if they need one and have none. So calls that follow
    /// each other do not wake them, and an idle group wakes until its slots are gone.
    pub(super) fn schedule_trim(&self, state: &mut State) {
        if state.trim_at.is_none() {
            state.trim_at = self.executor.arenas.next_trim();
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
        // A batch that is running trims its ranks' arenas itself, and sets the next alarm.
        let idle = self.executor.arenas.trim();
        state.trim_at = self.executor.arenas.next_trim();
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
