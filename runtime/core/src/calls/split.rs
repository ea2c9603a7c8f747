//! Sub-groups. They share their parent's devices, buffers and arena, and its fate.

use std::collections::BTreeMap;
use std::sync::Arc;

use allfold_plan::Collective;

use super::part::Part;
use super::{Start, wrong_length};
use crate::runtime::Team;
use crate::{Error, Group, Pending, Rank, Result};

fn start(rank: &Rank, color: Option<usize>) -> Result<Pending> {
    let part = Part::new(rank, Collective::Split).color(color);
    Start::new(rank).launch(smallvec::smallvec![part])
}

fn team(pending: Pending) -> Result<Option<Arc<Team>>> {
    let completion = pending.completion.clone();
    pending.wait().map(|_| completion.team.get().cloned())
}

impl Rank {
    /// Joins the sub-group of all ranks that pass the same `color`, or none. Every rank must call.
    ///
    /// The result is this rank as a member of the sub-group, where ranks keep their order. It works
    /// on the same buffers, and its calls are matched apart from the parent's.
    pub fn split(&self, color: Option<usize>) -> Result<Option<Self>> {
        let rank = self.member().rank;
        Ok(team(start(self, color)?)?.map(|team| Self {
            handle: self.handle.clone(),
            index: team.ranks.partition_point(|&other| other < rank),
            team,
        }))
    }
}

impl Group {
    /// [`Rank::split`] on every rank, from one thread: a sub-group for each color, in their order.
    pub fn split(&self, colors: &[Option<usize>]) -> Result<Vec<Self>> {
        if let Some(why) = wrong_length(self, &[("colors", colors.len())]) {
            return Err(Error::invalid(format_args!("split is invalid: {why}")));
        }
        let calls = self
            .ranks()
            .iter()
            .zip(colors)
            .map(|(rank, &color)| start(rank, color));
        let mut teams = BTreeMap::new();
        for (pending, color) in calls.collect::<Result<Vec<_>>>()?.into_iter().zip(colors) {
            teams.extend(team(pending)?.map(|team| (color, team)));
        }
        let handle = &self.ranks()[0].handle;
        Ok(teams.values().map(|team| Self::new(handle, team)).collect())
    }
}
