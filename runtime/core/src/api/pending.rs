//! The handle of a started call.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Once, OnceLock, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::base::callbacks;
use crate::base::completion::Completion;
use crate::progress::Runtime;
use crate::{Error, ErrorKind, Report, Result};

/// A call that has started. [`wait`](Self::wait) for it, [poll](Self::is_done) it, or `.await` it
/// under any executor. It makes progress by itself, and its deadline runs from the first of these.
///
/// Until it is done its buffers belong to it. Once it is, whatever is submitted to the rank's
/// queue sees the result. Dropping the handle detaches the call, which goes on. If that fails, the
/// rank's next [`synchronize`](crate::Rank::synchronize) or read of the output returns the error.
///
/// ```
/// # let group = allfold::Group::builder().ranks(2).build()?;
/// let x = group.shard(&[1.0f32, 2.0])?;
/// let pending = group.start().all_reduce(x.shards(), allfold::Op::Sum)?;
/// // Work on other buffers goes here, and overlaps with the call.
/// pending.wait()?;
/// assert_eq!(x.to_vec()?, [3.0, 3.0]);
/// # Ok::<(), allfold::Error>(())
/// ```
#[must_use = "the buffers are not ready until the call is done"]
pub struct Pending {
    /// Weak, since the last handle to the devices waits for them. It outlives every call.
    runtime: Weak<Runtime>,
    pub(crate) completion: Arc<Completion>,
    watched: Once,
    /// When it was first polled by a thread that must not wait.
    first_risky_poll: OnceLock<Instant>,
}

impl Pending {
    pub(crate) fn new(runtime: &Arc<Runtime>, completion: Arc<Completion>) -> Self {
        Self {
            runtime: Arc::downgrade(runtime),
            completion,
            watched: Once::new(),
            first_risky_poll: OnceLock::new(),
        }
    }

    /// Blocks until the call is done.
    ///
    /// In a wgpu callback that runs within a collective's own submit or poll, that would never be.
    /// There this and `.await` give an [`Invalid`](crate::ErrorKind::Invalid) error, and the call
    /// goes on, detached.
    pub fn wait(self) -> Result<Report> {
        self.outcome()
    }

    /// As [`wait`](Self::wait), for a handle that is shared. Any number of threads may ask, any
    /// number of times.
    pub fn outcome(&self) -> Result<Report> {
        if let Some(runtime) = self.runtime.upgrade() {
            runtime.wait(&self.completion)?;
        }
        (self.report()).expect("a group ends its calls before it goes")
    }

    /// As [`outcome`](Self::outcome), but after `patience` it returns a
    /// [`Timeout`](ErrorKind::Timeout) that names the ranks which are missing. The call and the
    /// group go on then. It may return later than that if the call's data has begun to move.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let group = allfold::Group::builder().devices("cpu,cpu").build()?;
    /// let first = group.ranks()[0].start().barrier()?;
    /// let error = first.wait_timeout(Duration::from_millis(1)).unwrap_err();
    /// assert!(error.to_string().ends_with("after 1ms: rank 1 never started it"));
    /// group.ranks()[1].barrier()?;
    /// first.wait()?;
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn wait_timeout(&self, patience: Duration) -> Result<Report> {
        if let Some(runtime) = self.runtime.upgrade() {
            runtime.wait_until(&self.completion, Instant::now().checked_add(patience))?;
            if !self.is_done() {
                return Err(runtime.lateness(&self.completion, patience));
            }
        }
        self.outcome()
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        if !self.completion.is_done()
            && let Some(runtime) = self.runtime.upgrade()
        {
            if runtime.is_inherited() {
                return true;
            }
            self.watched.call_once(|| runtime.watch(&self.completion));
            // A loop in a callback holds up the very threads that keep the deadlines.
            if let Err(error) = callbacks::may_block("poll the call elsewhere")
                && self.first_risky_poll.get_or_init(Instant::now).elapsed() > runtime.timeout
            {
                let why = format_args!("polling timed out after {:?}: {error}", runtime.timeout);
                runtime.end_with(&Error::new(ErrorKind::Timeout, why));
                return true;
            }
        }
        self.completion.is_done()
    }

    /// The outcome, if there is one, for the program to see.
    fn report(&self) -> Option<Result<Report>> {
        let outcome = self.completion.outcome()?;
        self.completion.mark_reported();
        if let Some(runtime) = outcome.as_ref().err().and_then(|_| self.runtime.upgrade()) {
            // If the group has ended, this is how the program learns of it.
            let _ = runtime.check();
        }
        Some(outcome)
    }
}

impl Future for Pending {
    type Output = Result<Report>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if !self.completion.is_done() {
            let may_block = callbacks::may_block("the call goes on, detached");
            may_block.map_err(|error| error.context("await"))?;
            (self.runtime.upgrade()).map_or(Ok(()), |runtime| runtime.check_owner())?;
        }
        if !self.is_done() {
            self.completion.register(context.waker());
        }
        self.report().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.completion.detach();
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending")
            .field(&self.completion.outcome())
            .finish()
    }
}
