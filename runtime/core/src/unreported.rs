//! The errors of started calls that the program has not been given.
//!
//! A program may drop a call's handle and go on to read the output. If the call failed, that would
//! be stale data. So each rank keeps such errors until a read or a `synchronize` returns them.

use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::runtime::Completion;
use crate::storage::{Storage, View};
use crate::{Error, Result};

/// The most calls that a rank keeps apart. The last one then stands for all later ones too.
const MAX_CALLS: usize = 256;

#[derive(Default)]
pub(crate) struct Unreported(Mutex<State>);

#[derive(Default)]
struct State {
    calls: Vec<FailedCall>,
    /// Whether the program knows that the group has ended. Reads then work, so that it can save
    /// its data.
    is_closed: bool,
}

struct FailedCall {
    error: Error,
    /// The call and what it should have written, or `None` for any number of calls and buffers.
    origin: Option<(Arc<Completion>, Vec<Output>)>,
}

/// It is weak, so that a failed call keeps no memory alive.
type Output = (Weak<Storage>, Range<u64>);

impl FailedCall {
    fn is_unreported(&self) -> bool {
        (self.origin.as_ref()).is_none_or(|(call, _)| call.is_unreported())
    }

    /// Whether no handle is left that could return the error.
    fn is_detached(&self) -> bool {
        (self.origin.as_ref()).is_none_or(|(call, _)| call.is_detached())
    }

    /// `others` gets the handles that it makes, of which any may turn out to be the last.
    fn concerns(&self, view: &View, others: &mut Vec<Arc<Storage>>) -> bool {
        let Some((_, outputs)) = &self.origin else {
            return true;
        };
        let wanted = view.range();
        outputs.iter().any(|(storage, bytes)| {
            let storage = (bytes.start.max(wanted.start) < bytes.end.min(wanted.end))
                .then(|| storage.upgrade())
                .flatten();
            let is_same =
                (storage.as_ref()).is_some_and(|it| it.identity() == view.storage.identity());
            others.extend(storage);
            is_same
        })
    }

    fn into_error(self) -> Error {
        self.error
            .context("a started call failed, and nothing has waited for it")
    }
}

impl Unreported {
    /// Notes that `call` has failed to write `outputs`.
    pub(crate) fn add(&self, call: &Arc<Completion>, outputs: &[View], error: &Error) {
        let mut state = self.0.lock();
        if state.is_closed || !call.is_unreported() {
            return;
        }
        state.calls.retain(FailedCall::is_unreported);
        if state.calls.len() == MAX_CALLS {
            state.calls[MAX_CALLS - 1].origin = None;
            return;
        }
        let output = |view: &View| (Arc::downgrade(&view.storage), view.range());
        state.calls.push(FailedCall {
            error: error.clone(),
            origin: Some((call.clone(), outputs.iter().map(output).collect())),
        });
    }

    /// Gives the first error of the calls that should have written to `view`, once.
    pub(crate) fn check_view(&self, view: &View) -> Result<()> {
        let mut others = Vec::new();
        self.take(|call| call.concerns(view, &mut others))
    }

    /// Gives the first error of the calls whose handles are gone, once.
    pub(crate) fn check_detached(&self) -> Result<()> {
        self.take(FailedCall::is_detached)
    }

    fn take(&self, mut is_due: impl FnMut(&FailedCall) -> bool) -> Result<()> {
        let mut state = self.0.lock();
        state.calls.retain(FailedCall::is_unreported);
        let due = Vec::from_iter(state.calls.extract_if(.., |call| is_due(call)));
        due.into_iter()
            .next()
            .map_or(Ok(()), |call| Err(call.into_error()))
    }

    /// Forgets all errors, now and later.
    pub(crate) fn close(&self) {
        let mut state = self.0.lock();
        state.is_closed = true;
        state.calls.clear();
    }
}

impl Drop for Unreported {
    fn drop(&mut self) {
        if let Err(error) = self.check_detached() {
            tracing::warn!("{error}");
        }
    }
}
