//! Fails the calls that wait for a rank which has left its `Group::run`.
//!
//! A false error is worse than a late one. So a rank that returns ends only the calls of that
//! same run: those made through its handles or on its threads. Any other call has its deadline.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

use allfold_plan::{Team, Unmatched};
use foldhash::HashMap;

use super::{Runtime, State};
use crate::memory::work::{RunId, Runs};
use crate::transport::{Absence, Letter, Place};
use crate::{Error, ErrorKind};

thread_local! {
    /// The run that started this thread, and its runtime, only to compare.
    static STARTED_BY: Cell<Option<(Run, *const Runtime)>> = const { Cell::new(None) };
}

/// A `Group::run` on a team.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub(crate) id: RunId,
    /// How many ranks it has in this process.
    pub(crate) threads: usize,
    place: Place,
    spans_processes: bool,
}

/// The runs of one group and its sub-groups.
#[derive(Default)]
pub(super) struct RunLog {
    /// Those that have not ended, each with whether another on its team has overlapped it.
    open: Vec<(Run, bool)>,
    /// The ranks that have left those.
    gone: Vec<Departure>,
    /// How many have begun on each team that spans processes.
    counts: HashMap<u64, u64>,
}

impl RunLog {
    pub(super) fn has_departures(&self) -> bool {
        !self.gone.is_empty()
    }

    /// For the other processes: where a call on `team` stands, and whether that is within one of `runs`.
    pub(super) fn place_of(&self, team: u64, runs: Runs) -> (Place, bool) {
        match self.open_among(runs).find(|run| run.spans_processes) {
            Some(run) => (run.place, true),
            None => {
                let run = self.counts.get(&team).copied().unwrap_or(0);
                (Place { team, run }, false)
            }
        }
    }

    pub(super) fn forget(&mut self, teams: &[u64]) {
        self.counts.retain(|team, _| !teams.contains(team));
    }

    fn open_among(&self, runs: Runs) -> impl Iterator<Item = &Run> {
        let find = |id| {
            self.open
                .iter()
                .map(|(run, _)| run)
                .find(|run| run.id == id)
        };
        runs.into_iter().flatten().filter_map(find)
    }
}

/// How a rank's part in a run ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    Returned,
    Failed,
    Panicked,
}

struct Departure {
    rank: u32,
    run: Run,
    exit: Exit,
    /// What became of the rank, in words.
    fate: String,
}

impl Runtime {
    /// Notes that this process's ranks of `team` begin a run.
    pub(crate) fn enter(&self, team: &Team) -> Run {
        static RUNS: AtomicU64 = AtomicU64::new(0);
        let log = &mut self.state.lock().runs;
        let mut run = Run {
            id: RunId(RUNS.fetch_add(1, Ordering::Relaxed)),
            threads: team.ranks.iter().filter(|&&it| self.is_here(it)).count(),
            place: Place {
                team: team.id,
                run: 0,
            },
            spans_processes: self.spanned(&team.ranks).is_some(),
        };
        if run.spans_processes {
            let count = log.counts.entry(team.id).or_default();
            *count += 1;
            run.place.run = *count;
        }
        let mut overlaps = false;
        for (_, is_overlapped) in log.open.iter_mut().filter(|it| it.0.place.team == team.id) {
            (*is_overlapped, overlaps) = (true, true);
        }
        log.open.push((run, overlaps));
        run
    }

    /// Makes this new thread one of `run`'s.
    pub(crate) fn adopt_thread(&self, run: Run) {
        STARTED_BY.set(Some((run, self)));
    }

    /// The run of this group or a sub-group that started this thread.
    pub(crate) fn current_run(&self) -> Option<Run> {
        let (run, runtime) = STARTED_BY.get()?;
        std::ptr::eq(runtime, self).then_some(run)
    }

    /// Notes that `rank` has left `run`, which fails the calls that wait for it there.
    pub(crate) fn leave(&self, rank: u32, run: Run, exit: Exit, fate: String) {
        // The rank's closure has forked, and this is the child.
        if self.is_inherited() {
            return;
        }
        let mut state = self.state.lock();
        // Runs that overlap may have begun in another order elsewhere.
        let is_alone = (state.runs.open.iter()).any(|it| it.0.id == run.id && !it.1);
        let absence = match exit {
            Exit::Panicked => Some(Absence::Group),
            _ if !run.spans_processes => None,
            Exit::Failed if is_alone => Some(Absence::SameRuns(run.place)),
            _ => (run.threads > 1).then_some(Absence::OwnRun(run.place)),
        };
        if let (Some(remote), Some(absence)) = (&state.remote, absence) {
            remote.tell_all(Letter::Leave(rank, absence, fate.clone()));
            self.note_absence(&mut state, rank..rank + 1, absence, &fate);
        }
        state.runs.gone.push(Departure {
            rank,
            run,
            exit,
            fate,
        });
        let calls = state.sequencer.unmatched();
        let error = (calls.into_iter()).find_map(|(call, work)| state.lost(&call, work.runs));
        if let Some(error) = error {
            self.end_group(&mut state, error, false);
        }
        self.announce(&mut state);
    }

    /// Lets the ranks of a run that has ended make calls again, if no one missed them.
    pub(crate) fn rejoin(&self, run: Run) {
        let log = &mut self.state.lock().runs;
        log.gone.retain(|gone| gone.run.id != run.id);
        log.open.retain(|(open, _)| open.id != run.id);
    }
}

impl State {
    /// The error for `call`, which was made in `runs`, if it waits for a rank that will not come.
    pub(super) fn lost(&self, call: &Unmatched, runs: Runs) -> Option<Error> {
        let is_in_a_run = self.runs.open_among(runs).next().is_some();
        let is_missed = |gone: &&Departure| {
            let is_within = || self.teams.is_within(call.team, gone.run.place.team);
            let is_own = runs.contains(&Some(gone.run.id));
            call.missing.contains(&gone.rank)
                && match gone.exit {
                    Exit::Returned => is_own && is_within(),
                    Exit::Failed => (is_own || !is_in_a_run) && is_within(),
                    Exit::Panicked => true,
                }
        };
        let Departure { rank, fate, .. } = self.runs.gone.iter().find(is_missed)?;
        Some(Error::new(ErrorKind::RankLost, call.lost(*rank, fate)))
    }
}
