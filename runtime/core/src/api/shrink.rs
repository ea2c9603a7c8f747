//! Going on after a rank is lost.

use std::sync::Arc;

use allfold_plan::Team;

use super::handle::Handle;
use crate::{Error, Group, Rank, Result};

/// What [`Group::shrink`] leaves.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survivors {
    /// The ranks that are left, numbered from 0 in their old order. Their buffers work in it.
    pub group: Group,
    /// The number that each of them had in the group that was shrunk.
    pub old_ranks: Vec<usize>,
    /// How many collectives of that group have completed on every survivor, counted from its first.
    /// Calls with a key, sends and receives, the calls of sub-groups and those of sharded arrays do not
    /// count, while a call that was refused does. A later call
    /// may have completed on some survivors, and left its outputs undefined on the others.
    pub completed: u64,
}

impl Group {
    /// Gives the ranks that are left a working group, after this one has ended. Every process that
    /// is to go on must call it, once. A group that still works is ended first, as by
    /// [`abort`](Self::abort), so its other processes get an error and can follow.
    ///
    /// A rank is left out if its process has ended, if its device is lost or does not answer, or if
    /// its process does not make this call within the group's timeout. Errors go on naming ranks by
    /// their numbers in the group that was built. A sub-group can't be shrunk: shrink the whole
    /// group, and split that again.
    ///
    /// ```
    /// # let group = allfold::Group::builder().ranks(2).build()?;
    /// let x = group.shard(&[1u32, 2])?;
    /// group.all_reduce(x.shards(), allfold::Op::Sum)?;
    /// group.abort();
    ///
    /// let survivors = group.shrink()?;
    /// assert_eq!((survivors.completed, &survivors.old_ranks[..]), (1, &[0, 1][..]));
    /// survivors.group.all_reduce(x.shards(), allfold::Op::Sum)?;
    /// assert_eq!(x.shards()[0].to_vec()?, [6]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn shrink(&self) -> Result<Survivors> {
        let Rank { handle, team, .. } = &self.ranks()[0];
        let failed = |error: Error| error.context("shrink");
        if team.id != Team::WHOLE {
            return Err(failed(Error::invalid(
                "a sub-group can't be shrunk; shrink the whole group",
            )));
        }
        let builder = handle.builder.clone();
        let (runtime, survival) = (handle.runtime)
            .shrink(team, builder.preferences(), builder.seed)
            .map_err(failed)?;
        let old_rank = |rank: &u32| team.ranks.partition_point(|other| other < rank);
        let old_ranks = survival.ranks.iter().map(old_rank).collect();
        let handle = Handle {
            runtime,
            builder,
            recording: handle.recording.lock().clone().into(),
        };
        let team = Team {
            id: Team::WHOLE,
            ranks: survival.ranks.into(),
        };
        Ok(Survivors {
            group: Self::new(&Arc::new(handle), &Arc::new(team)),
            old_ranks,
            completed: survival.completed,
        })
    }
}
