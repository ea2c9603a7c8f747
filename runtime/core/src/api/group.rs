//! The ranks that make collectives together.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, OnceLock};

use allfold_plan::Team;

use super::handle::Handle;
use crate::base::error::{no_thread, panic_text};
use crate::progress::Exit;
use crate::{Builder, Error, LinkInfo, Rank, Result, Start};

/// The ranks that make collectives together. A clone is the same group.
///
/// Give each rank a thread with [`run`](Self::run), or drive all from one thread with the
/// collectives here, which take one buffer for each rank. When the last handle to a group or its
/// ranks is dropped, the calls that every rank has made still complete.
///
/// Under a launcher, such as `allfold launch`, a group has the ranks of all processes, numbered process
/// by process. Each process drives its own [`ranks`](Self::ranks), and slices have an entry for
/// each of those.
///
/// ```
/// use allfold::{Group, Op};
///
/// let group = Group::builder().ranks(3).build()?;
/// let mut buffers = Vec::new();
/// for rank in group.ranks() {
///     buffers.push(rank.upload(&[rank.index() as i32, -1])?);
/// }
/// group.all_reduce(&buffers, Op::Max)?;
/// assert_eq!(buffers[0].to_vec()?, [2, -1]);
/// # Ok::<(), allfold::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Group {
    ranks: Arc<[Rank]>,
}

impl Group {
    /// Chooses the devices and options of a new group.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The team must have a rank in this process.
    pub(crate) fn new(handle: &Arc<Handle>, team: &Arc<Team>) -> Self {
        let rank = |index| Rank {
            handle: handle.clone(),
            team: team.clone(),
            index,
            run: None,
        };
        let is_here = |&index: &usize| handle.runtime.is_here(team.ranks[index]);
        Self {
            ranks: (0..team.ranks.len()).filter(is_here).map(rank).collect(),
        }
    }

    /// The number of ranks, in all processes.
    pub fn size(&self) -> usize {
        self.ranks[0].size()
    }

    /// The ranks of this process, in order.
    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    /// The best link between two ranks and the reason for it, unless they are not two ranks, or
    /// one other process has both.
    pub fn link(&self, a: usize, b: usize) -> Option<LinkInfo> {
        let Rank { handle, team, .. } = &self.ranks[0];
        let (a, b) = (*team.ranks.get(a)?, *team.ranks.get(b)?);
        (a != b).then(|| handle.runtime.topology.link(a, b))?
    }

    /// Runs `work` for each rank on a thread of its own, and returns the results in rank order.
    ///
    /// When a rank's `work` ends, this run's calls that still wait for that rank fail at once. They
    /// are those on this group and its sub-groups that were made through the run's ranks or on its
    /// threads. After an error, the calls that belong to no run fail too, and after a panic all do.
    /// The error returned is the first that happened, and so the cause of the rest. A panic is
    /// resumed here after all threads have ended.
    ///
    /// Across processes this runs the ranks of this process. An error ends the calls of the same run
    /// in the others too. A plain return does not, since this process may make those calls later.
    pub fn run<T: Send>(&self, work: impl Fn(&Rank) -> Result<T> + Sync) -> Result<Vec<T>> {
        let Rank { handle, team, .. } = &self.ranks[0];
        handle.runtime.check_owner()?;
        let run = handle.runtime.enter(team);
        let (first_error, first_panic) = (OnceLock::new(), parking_lot::Mutex::new(None));
        let fail = |rank: &Rank, error: Error| {
            let fate = format!("failed: {error}");
            first_error.get_or_init(|| error);
            handle
                .runtime
                .leave(rank.member().rank, run, Exit::Failed, fate);
        };
        let run_one = |rank: &Rank| {
            handle.runtime.adopt_thread(run);
            let rank = &Rank {
                run: Some(run.id),
                ..rank.clone()
            };
            let (value, exit, fate) = match catch_unwind(AssertUnwindSafe(|| work(rank))) {
                Ok(Ok(value)) => {
                    let fate = "returned without making that call";
                    (Some(value), Exit::Returned, fate.to_owned())
                }
                Ok(Err(error)) => {
                    fail(rank, error);
                    return None;
                }
                Err(panic) => {
                    let fate = format!("panicked: {}", panic_text(&*panic));
                    first_panic.lock().get_or_insert(panic);
                    (None, Exit::Panicked, fate)
                }
            };
            handle.runtime.leave(rank.member().rank, run, exit, fate);
            value
        };
        let values: Vec<Option<T>> = std::thread::scope(|scope| {
            let spawn = |rank| {
                let thread =
                    std::thread::Builder::new().name(format!("allfold rank {}", Rank::index(rank)));
                let thread = thread.spawn_scoped(scope, move || run_one(rank));
                thread.map_err(|error| fail(rank, no_thread(error))).ok()
            };
            let threads: Vec<_> = self.ranks.iter().map(spawn).collect();
            threads
                .into_iter()
                .map(|thread| thread?.join().ok()?)
                .collect()
        });
        handle.runtime.rejoin(run);
        if let Some(panic) = first_panic.into_inner() {
            resume_unwind(panic);
        }
        match first_error.into_inner() {
            Some(error) => {
                // If the group has ended, this is how the program learns of it.
                let _ = handle.runtime.check();
                Err(error)
            }
            None => Ok(values.into_iter().flatten().collect()),
        }
    }

    /// Begins a call on all ranks that returns at once, with a [`Pending`](crate::Pending).
    pub fn start(&self) -> Start<'_, Self> {
        Start::new(self)
    }

    /// [`Rank::synchronize`] for every rank.
    pub fn synchronize(&self) -> Result<()> {
        self.ranks[0]
            .handle
            .runtime
            .synchronize(self.ranks.iter().map(Rank::member))
    }

    /// Ends the whole group at once: every pending and later call fails, on every rank.
    pub fn abort(&self) {
        self.ranks[0].abort();
    }

    /// Does now what dropping the last handle to the whole group would: the calls that every rank
    /// has made complete, and the trace is finished. Later calls fail, on sub-groups too.
    ///
    /// ```
    /// # let group = allfold::Group::builder().ranks(2).build()?;
    /// let x = group.shard(&[1u32, 2])?;
    /// let pending = group.start().all_reduce(x.shards(), allfold::Op::Sum)?;
    /// group.close();
    /// assert!(pending.is_done());
    /// assert_eq!(x.to_vec()?, [3, 3]);
    /// assert_eq!(group.barrier().unwrap_err().kind(), allfold::ErrorKind::Aborted);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn close(&self) {
        self.ranks[0].handle.close();
    }
}
