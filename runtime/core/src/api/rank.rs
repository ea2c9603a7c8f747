//! One member of a group.

use std::fmt;
use std::sync::Arc;

use allfold_plan::Team;
use allfold_trace::write::{Lane, Site};

use super::handle::Handle;
use crate::memory::member::Member;
use crate::memory::storage::View;
use crate::memory::work::RunId;
use crate::{Buffer, DeviceInfo, Element, Result, Scope, Start};

/// One member of a group: a GPU or the CPU. A clone is the same rank, and can go to another thread.
///
/// Every rank must make the same collectives, in the same order unless they have
/// [keys](Start::key). A collective sees all that was submitted to the rank's queue before the
/// call, and whatever is submitted after it returns sees the result.
///
/// allfold's own submits and polls run your wgpu callbacks. A blocking call from such a callback is
/// [`Invalid`](crate::ErrorKind::Invalid), since it would wait for the collective that is waiting
/// for the callback. You can [start](Self::start) a call there.
#[derive(Clone)]
pub struct Rank {
    pub(crate) handle: Arc<Handle>,
    pub(crate) team: Arc<Team>,
    pub(crate) index: usize,
    /// The run that made this handle.
    pub(crate) run: Option<RunId>,
}

impl Rank {
    /// This rank's number in its group, from 0. If the group spans processes, the numbers run
    /// through all of them.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The number of ranks in its group.
    pub fn size(&self) -> usize {
        self.team.ranks.len()
    }

    /// The device that it runs on.
    pub fn info(&self) -> &DeviceInfo {
        &self.member().info
    }

    /// A buffer of `len` zeros.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        View::allocate::<T>(self.member(), len).map(Buffer::new)
    }

    /// A buffer with a copy of `data`.
    pub fn upload<T: Element>(&self, data: &[T]) -> Result<Buffer<T>> {
        let mut view = View::allocate::<T>(self.member(), data.len())?;
        view.initialise(bytemuck::cast_slice(data))?;
        Ok(Buffer::new(view))
    }

    /// As [`upload`](Self::upload), but a CPU rank keeps `data` itself, without a copy.
    pub fn upload_vec<T: Element>(&self, data: Vec<T>) -> Result<Buffer<T>> {
        match self.member().device {
            Some(_) => self.upload(&data),
            None => Ok(Buffer::new(View::of_vec(self.member(), data))),
        }
    }

    /// Prepares a call that does not block. `rank.start().all_reduce(..)` returns a
    /// [`Pending`](crate::Pending) at once.
    pub fn start(&self) -> Start<'_, Self> {
        Start::new(self)
    }

    /// Waits until the device has finished the calls that have returned. A call can return while
    /// its last copy is still running, which later work on the rank's queue waits for anyway. So
    /// you need this only to time a call, or before you use the result on another queue. It has the
    /// same deadline as a call, and fails once the group has ended.
    ///
    /// If a started call of this rank has failed and its [`Pending`](crate::Pending) was dropped,
    /// this returns that error, once.
    pub fn synchronize(&self) -> Result<()> {
        self.handle.runtime.synchronize([self.member()].into_iter())
    }

    /// Begins a span in the trace for this rank's code on the CPU, which lasts until the [`Scope`]
    /// is dropped. It does nothing unless the group is [traced](crate::Builder::trace). The
    /// profiler counts the span as compute only on a CPU rank, since on a GPU rank such code does
    /// not keep the device busy.
    pub fn scope(&self, name: &str) -> Scope {
        let member = self.member();
        let site = match member.device {
            Some(_) => Site::HostScope(Some(member.rank)),
            None => Site::DeviceScope(Lane::Queue(member.rank)),
        };
        member.scope(name, site)
    }

    /// Ends the whole group at once: every pending and later call fails, on every rank.
    pub fn abort(&self) {
        self.handle.runtime.abort();
    }

    pub(crate) fn member(&self) -> &Arc<Member> {
        &self.handle.runtime.members[self.team.ranks[self.index] as usize]
    }
}

impl fmt::Debug for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Rank({} of {} on {})",
            self.index,
            self.size(),
            self.info().name
        )
    }
}
