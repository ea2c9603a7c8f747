//! The user's own host memory as a CPU rank's buffer, with no copy.
#![expect(unsafe_code, reason = "takes raw pointers")]

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::base::callbacks;
use crate::memory::lease::Lease;
use crate::memory::storage::{Terms, View};
use crate::progress::Runtime;
use crate::{Buffer, Element, Rank, Result};

/// Runs `work` with a [`Loan`], under which CPU ranks can wrap borrowed slices as buffers.
///
/// When `work` returns or panics, the loan ends. This then waits for the started calls that still
/// use its slices, which have the group's deadline from then on. If such a call has failed to fill
/// a slice and you have not received its error, this returns that error. Any later use of the
/// buffers, or of their clones and slices, is [`Invalid`](crate::ErrorKind::Invalid).
///
/// Since it may have to wait, it is `Invalid` wherever a blocking call is.
///
/// ```
/// use allfold::{Group, Op};
///
/// let group = Group::builder().devices("cpu,cpu").build()?;
/// let sums = group.run(|rank| {
///     let mut x = [1.0 + rank.index() as f32; 4];
///     allfold::lend(|loan| rank.all_reduce(&rank.wrap_slice_mut(loan, &mut x)?, Op::Sum))?;
///     Ok(x)
/// })?;
/// assert_eq!(sums, [[3.0; 4]; 2]);
/// # Ok::<(), allfold::Error>(())
/// ```
///
/// A slice must outlive the loan, so this does not compile:
///
/// ```compile_fail,E0597
/// # let group = allfold::Group::builder().devices("cpu").build()?;
/// # let rank = &group.ranks()[0];
/// allfold::lend(|loan| {
///     let x = vec![1u8; 4];
///     rank.wrap_slice(loan, &x).map(drop)
/// })?;
/// # Ok::<(), allfold::Error>(())
/// ```
pub fn lend<'data, R>(work: impl FnOnce(&Loan<'data>) -> Result<R>) -> Result<R> {
    callbacks::may_block("wrap a pointer with an owner there").map_err(|e| e.context("lend"))?;
    // `work` never owns the loan, so it can't keep its destructor from running.
    let mut loan = Loan {
        slices: Mutex::default(),
        borrow: PhantomData,
    };
    let value = work(&loan)?;
    loan.end();
    let slices = std::mem::take(loan.slices.get_mut());
    // A call with several outputs has an error for each, and one answer covers them all.
    let errors = slices.iter().map(|slice| slice.view.check_reported());
    errors.fold(Ok(()), Result::and).map(|()| value)
}

/// The slices that are borrowed for the length of one [`lend`]. It can serve any number of ranks
/// and threads.
pub struct Loan<'data> {
    slices: Mutex<SmallVec<[Lent; 2]>>,
    /// Invariant, or a shorter borrow could pass for one that outlives the loan.
    borrow: PhantomData<fn(&'data ()) -> &'data ()>,
}

struct Lent {
    view: View,
    lease: Arc<Lease>,
    runtime: Weak<Runtime>,
}

impl Loan<'_> {
    /// # Safety
    /// The elements must be borrowed for the loan's lifetime, and mutably if `is_writable`.
    unsafe fn wrap<T: Element>(
        &self,
        rank: &Rank,
        data: *mut T,
        len: usize,
        is_writable: bool,
    ) -> Result<Buffer<T>> {
        let lease = Arc::<Lease>::default();
        let terms = Terms {
            is_writable,
            lease: Some(lease.clone()),
        };
        // SAFETY: the loan ends the lease before the borrow ends.
        let view = unsafe { View::of_host(rank.member(), data, len, terms, ()) }?;
        self.slices.lock().push(Lent {
            view: view.clone(),
            lease,
            runtime: Arc::downgrade(&rank.handle.runtime),
        });
        Ok(Buffer::new(view))
    }

    /// Returns once nothing touches the slices, and nothing ever will.
    fn end(&mut self) {
        let slices = self.slices.get_mut();
        slices.iter().for_each(|slice| slice.lease.revoke());
        // A child of `fork` has no thread that could run a call, or end it.
        slices.retain(|slice| (slice.runtime.upgrade()).is_none_or(|it| !it.is_inherited()));
        for slice in slices.iter() {
            for call in slice.lease.calls() {
                // A call that no one waits for has no deadline yet.
                (slice.runtime.upgrade()).inspect(|runtime| runtime.watch(&call));
            }
        }
        (slices.iter()).for_each(|slice| slice.lease.wait_until_unused());
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

impl fmt::Debug for Loan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Loan({} slices)", self.slices.lock().len())
    }
}

/// Each of these is [`Invalid`](crate::ErrorKind::Invalid) on a GPU rank.
impl Rank {
    /// `data` itself as a buffer of this CPU rank, until the [loan](lend) ends. It is read-only: a
    /// call that has it as an output is [`Invalid`](crate::ErrorKind::Invalid) on every rank.
    pub fn wrap_slice<'data, T: Element>(
        &self,
        loan: &Loan<'data>,
        data: &'data [T],
    ) -> Result<Buffer<T>> {
        // SAFETY: the borrow has the loan's lifetime.
        unsafe { loan.wrap(self, data.as_ptr().cast_mut(), data.len(), false) }
    }

    /// As [`wrap_slice`](Self::wrap_slice), for a buffer that can be an output too.
    pub fn wrap_slice_mut<'data, T: Element>(
        &self,
        loan: &Loan<'data>,
        data: &'data mut [T],
    ) -> Result<Buffer<T>> {
        // SAFETY: the borrow is mutable, and has the loan's lifetime.
        unsafe { loan.wrap(self, data.as_mut_ptr(), data.len(), true) }
    }

    /// As [`wrap_host_ptr_mut`](Self::wrap_host_ptr_mut), for a read-only buffer. A call that has
    /// it as an output is [`Invalid`](crate::ErrorKind::Invalid) on every rank.
    ///
    /// # Safety
    /// - The elements must be initialised, and stay readable until `owner` is dropped.
    /// - While a call or a read uses them, only this rank's buffers may be used to write them.
    pub unsafe fn wrap_host_ptr<T: Element>(
        &self,
        data: *const T,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Buffer<T>> {
        let terms = Terms {
            is_writable: false,
            lease: None,
        };
        // SAFETY: as the caller promises.
        unsafe { View::of_host(self.member(), data.cast_mut(), len, terms, owner) }.map(Buffer::new)
    }

    /// The `len` elements at `data` as a buffer of this CPU rank. Unless `len` is 0, a pointer that
    /// is null or not aligned for one element is [`Invalid`](crate::ErrorKind::Invalid).
    ///
    /// A rank knows host memory by its address, so two of its buffers that wrap the same bytes
    /// behave as two slices of one buffer do.
    ///
    /// `owner` is dropped once the buffer, its clones and slices, and the calls on them are gone.
    /// That can happen on any thread, and the destructor must not wait for a call.
    ///
    /// ```
    /// # let group = allfold::Group::builder().devices("cpu").build()?;
    /// # let rank = &group.ranks()[0];
    /// let mut array = vec![1u32, 2, 3];
    /// // SAFETY: moving a `Vec` leaves its elements in place, and only the buffer can reach them.
    /// let x = unsafe { rank.wrap_host_ptr_mut(array.as_mut_ptr(), array.len(), array) }?;
    /// assert_eq!(x.to_vec()?, [1, 2, 3]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    ///
    /// # Safety
    /// - The elements must be initialised, and stay readable and writable until `owner` is dropped.
    /// - While a call, a read or a write uses them, only this rank's buffers may be used to write
    ///   them. If it writes them, the same goes for reading them.
    pub unsafe fn wrap_host_ptr_mut<T: Element>(
        &self,
        data: *mut T,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Buffer<T>> {
        let terms = Terms {
            is_writable: true,
            lease: None,
        };
        // SAFETY: as the caller promises.
        unsafe { View::of_host(self.member(), data, len, terms, owner) }.map(Buffer::new)
    }
}
