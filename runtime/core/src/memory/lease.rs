//! Who is using a borrowed slice, so that its lender can take it back.
//!
//! Buffers and started calls can outlive a borrow, so the borrow checker can't keep them off the
//! memory. Every access holds a [`Use`] instead, and none is given out once the lease is revoked.

use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex};
use smallvec::SmallVec;

use crate::base::completion::Completion;
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct Lease {
    state: Mutex<State>,
    is_unused: Condvar,
}

#[derive(Default)]
struct State {
    is_revoked: bool,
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
        let mut state = self.state.lock();
        if state.is_revoked {
            return Err(Error::invalid(
                "the buffer wraps a slice whose loan has ended; use it only within its `lend`",
            ));
        }
        state.calls.push(call.clone());
        let lease = self.clone();
        Ok(Use { lease, call })
    }

    /// Refuses all later uses, and gives the calls that still have one.
    pub(crate) fn revoke(&self) -> Vec<Arc<Completion>> {
        let mut state = self.state.lock();
        state.is_revoked = true;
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
