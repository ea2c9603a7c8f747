//! The errors of started calls that the program has not been given.
//!
//! A program may drop a call's handle and go on to read the output. If the call failed, that would
//! be stale data. So each rank keeps such errors until a read or a `synchronize` returns them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};

use iset::IntervalMap;
use parking_lot::Mutex;

use crate::base::completion::Completion;
use crate::base::stall;
use crate::memory::claims::{Position, positions};
use crate::memory::storage::View;
use crate::{Error, Result};

/// Where the calls without an output are kept. No memory lies there.
const NOWHERE: Range<Position> = (0, 0)..(0, 1);

#[derive(Default)]
pub(crate) struct Unreported(Mutex<State>);

#[derive(Default)]
struct State {
    /// By the bytes that they should have written. A buffer that later gets the same memory
    /// inherits the error, which is no less true.
    calls: IntervalMap<Position, Vec<Arc<FailedCall>>>,
    /// How many entries may be added before it pays to remove the reported ones again.
    room: usize,
    /// The threads that know that the group has ended. Their reads work, so that they can save data.
    informed: Vec<ThreadId>,
}

struct FailedCall {
    call: Arc<Completion>,
    error: Error,
    is_taken: AtomicBool,
}

impl FailedCall {
    fn is_due(&self) -> bool {
        self.call.is_unreported() && !self.is_taken.load(Ordering::Relaxed)
    }
}

impl Unreported {
    /// Notes that `call` has failed to write `outputs`.
    pub(crate) fn add(&self, call: &Arc<Completion>, outputs: &[View], error: &Error) {
        if !call.is_unreported() {
            return;
        }
        let failed = Arc::new(FailedCall {
            call: call.clone(),
            error: error.clone(),
            is_taken: AtomicBool::new(false),
        });
        let extents = Vec::from_iter(outputs.iter().flat_map(View::extents));
        let ranges = extents.iter().map(positions);
        let mut state = self.0.lock();
        for range in ranges.chain(extents.is_empty().then_some(NOWHERE)) {
            if state.room == 0 {
                state.sweep();
            }
            state.room -= 1;
            state.calls.entry(range).or_default().push(failed.clone());
        }
    }

    /// Gives an error of the calls that should have written to `view`, once.
    pub(crate) fn check_view(&self, view: &View) -> Result<()> {
        let mut state = self.0.lock();
        if state.calls.is_empty() || state.informed.contains(&thread::current().id()) {
            return Ok(());
        }
        let mut found = Vec::new();
        for extent in &view.extents() {
            for range in Vec::from_iter(state.calls.intervals(positions(extent))) {
                found.extend(state.calls.remove(range).into_iter().flatten());
            }
        }
        take(&found)
    }

    /// Gives an error of the calls whose handles are gone, once.
    pub(crate) fn check_detached(&self) -> Result<()> {
        let mut state = self.0.lock();
        if state.calls.is_empty() {
            return Ok(());
        }
        let all = state.calls.unsorted_values().flatten();
        let outcome = take(all.filter(|failed| failed.call.is_detached()));
        state.sweep();
        outcome
    }

    /// Starts afresh, for the group that follows one whose end the program knows of.
    pub(crate) fn clear(&self) {
        let _old = std::mem::take(&mut *self.0.lock());
    }

    /// Notes that this thread knows of the group's end.
    pub(crate) fn inform(&self) {
        let (mut state, id) = (self.0.lock(), thread::current().id());
        if !state.informed.contains(&id) {
            state.informed.push(id);
        }
    }
}

impl State {
    /// Keeps the errors that are due. Of those that only a read can give, one a range is enough.
    fn sweep(&mut self) {
        self.room = 16;
        for (range, mut calls) in std::mem::take(&mut self.calls).unsorted_into_iter() {
            let mut has_detached = false;
            calls.retain(|failed| {
                failed.is_due()
                    && !(failed.call.is_detached() && std::mem::replace(&mut has_detached, true))
            });
            self.room += calls.len();
            if !calls.is_empty() {
                self.calls.insert(range, calls);
            }
        }
    }
}

/// The first error that is due, which stands for all of them.
fn take<'a>(calls: impl IntoIterator<Item = &'a Arc<FailedCall>>) -> Result<()> {
    let mut first = None;
    for failed in calls.into_iter().filter(|failed| failed.is_due()) {
        failed.is_taken.store(true, Ordering::Relaxed);
        first.get_or_insert_with(|| failed.error.clone());
    }
    let explain =
        |error: Error| error.context("a started call failed, and nothing has waited for it");
    first.map(explain).map_or(Ok(()), Err)
}

impl Drop for Unreported {
    fn drop(&mut self) {
        if self.0.get_mut().informed.is_empty()
            && let Err(error) = self.check_detached()
        {
            stall::say(error);
        }
    }
}
