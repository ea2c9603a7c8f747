//! Counts the collectives of a whole group that have completed, for those who go on after its end.

use std::collections::VecDeque;

use allfold_plan::{Collective, Sequencer, Team, Turn};
use parking_lot::Mutex;

use crate::{Report, Result};

/// The exchanges of sharded arrays block, so a process is never this many ahead of another.
const RECENT_EXCHANGES: usize = 1024;

/// Calls are known by their numbers on the group's own channel.
#[derive(Default)]
pub(super) struct Tally(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    matched: u64,
    first_failed: Option<u64>,
    /// How many exchanges there have been, and the latest. The program did not make these calls.
    exchanges: u64,
    recent: VecDeque<u64>,
}

impl Tally {
    /// A sequencer forgets its count when the group ends, so this comes first.
    pub(super) fn count_matched<T>(&self, sequencer: &Sequencer<T>) {
        let matched = &mut self.0.lock().matched;
        *matched = sequencer.turns_taken(Team::WHOLE).max(*matched);
    }

    pub(super) fn count_end<T>(&self, turn: &Turn<T>, outcome: &Result<Report>) {
        let (name, number) = (&turn.name, turn.name.number);
        if turn.team != Team::WHOLE || name.key.is_some() || name.collective == Collective::Transfer
        {
            return;
        }
        if (outcome.as_ref()).is_err_and(|it| !it.kind().spares_the_group()) {
            let first = &mut self.0.lock().first_failed;
            *first = Some(first.map_or(number, |first| first.min(number)));
        }
        if name.collective == Collective::Sharded {
            let mut counts = self.0.lock();
            counts.exchanges += 1;
            counts.recent.truncate(RECENT_EXCHANGES - 1);
            counts.recent.push_front(number);
        }
    }

    /// How many in a row have completed here, once the group has ended and none runs.
    pub(super) fn completed(&self) -> u64 {
        let counts = self.0.lock();
        counts
            .first_failed
            .map_or(counts.matched, |first| first - 1)
    }

    /// How many of the first `count` calls the program has made itself.
    pub(super) fn of_the_program(&self, count: u64) -> u64 {
        let counts = self.0.lock();
        let later = counts
            .recent
            .iter()
            .filter(|&&number| number > count)
            .count();
        count.saturating_sub(counts.exchanges - later as u64)
    }
}
