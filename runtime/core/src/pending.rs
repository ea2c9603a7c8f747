//! The handle of a started call.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Once};
use std::task::{Context, Poll};

use crate::runtime::{Completion, Runtime};
use crate::{Report, Result};

/// A call that has started. [`wait`](Self::wait) for it, [poll](Self::is_done) it, or `.await` it
/// under any executor. It makes progress by itself, and its deadline runs from the first of these.
///
/// Until it is done its buffers belong to it. Once it is, whatever is submitted to the rank's
/// queue sees the result. Dropping the handle detaches the call, which goes on.
#[must_use = "the buffers are not ready, and errors go unseen, until the call is waited for"]
pub struct Pending {
    runtime: Arc<Runtime>,
    pub(crate) completion: Arc<Completion>,
    watched: Once,
}

impl Pending {
    pub(crate) fn new(runtime: Arc<Runtime>, completion: Arc<Completion>) -> Self {
        Self {
            runtime,
            completion,
            watched: Once::new(),
        }
    }

    /// Blocks until the call is done.
    pub fn wait(self) -> Result<Report> {
        self.runtime.wait(&self.completion)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        if !self.completion.is_done() {
            self.watched
                .call_once(|| self.runtime.watch(&self.completion));
        }
        self.completion.is_done()
    }
}

impl Future for Pending {
    type Output = Result<Report>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if !self.is_done() {
            self.completion.register(context.waker());
        }
        self.completion.outcome().map_or(Poll::Pending, Poll::Ready)
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending")
            .field(&self.completion.outcome())
            .finish()
    }
}
