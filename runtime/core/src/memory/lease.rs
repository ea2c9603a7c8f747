//! Who is using a borrowed slice, so that its lender can take it back.
//!
//! Buffers and started calls can outlive a borrow, so the borrow checker can't keep them off the
//! memory. Every access holds a [`Use`] instead, and none is given out once the lease is revoked.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex};
use smallvec::SmallVec;

use crate::base::completion::Completion;
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct Lease {
    /// The lock orders this, though a child of `fork` sets and reads it without.
    is_revoked: AtomicBool,
    state: Mutex<State>,
    is_unused: Condvar,
}

#[derive(Default)]
struct State {
    /// The call of each use. That of a read or a write is dangling.
    calls: SmallVec<[Weak<Completion>; 2]>,
}

/// The right to touch leased memory, until this is dropped.
pub(crate) struct Use {
    lease: Arc<Lease>,
    call: Weak<Completion>,
}

impl Lease {
    pub(crate) fn begin_use(self: &Arc<Self>, call: Weak<Completion>) -> Result<Use> {
        let is_open = || !self.is_revoked.load(Ordering::Relaxed);
        let Some(mut state) = is_open().then(|| self.state.lock()).filter(|_| is_open()) else {
            return Err(Error::invalid(
                "the buffer wraps a slice whose loan has ended; use it only within its `lend`",
            ));
        };
        state.calls.push(call.clone());
        let lease = self.clone();
        Ok(Use { lease, call })
    }

    /// Refuses all later uses. It takes no lock.
    pub(crate) fn revoke(&self) {
        self.is_revoked.store(true, Ordering::Relaxed);
    }

    /// The calls that have a use.
    pub(crate) fn calls(&self) -> Vec<Arc<Completion>> {
        let state = self.state.lock();
        state.calls.iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn wait_until_unused(&self) {
        (self.is_unused).wait_while(&mut self.state.lock(), |state| !state.calls.is_empty());
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        let calls = &mut self.lease.state.lock().calls;
        let own = calls.iter().position(|call| call.ptr_eq(&self.call));
        calls.swap_remove(own.expect("each use has an entry"));
        if calls.is_empty() {
            self.lease.is_unused.notify_all();
        }
    }
}
