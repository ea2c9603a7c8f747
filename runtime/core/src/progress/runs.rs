//! Fails the calls that wait for a rank which has left its `Group::run`.
//!
//! A false error is worse than a late one. So a rank that returns ends only the calls of that
//! same run: those made through its handles or on its threads. Any other call has its deadline.

use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering};

use allfold_plan::{Team, Unmatched};

use super::{Runtime, State};
use crate::memory::work::{RunId, Runs};
use crate::transport::{Ask, Place};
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
    team: u64,
    /// Its name for the leader, if the team spans processes.
    place: Option<Place>,
}

/// How a rank's part in a run ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    Returned,
    Failed,
    Panicked,
}

pub(super) struct Departure {
    rank: u32,
    run: Run,
    exit: Exit,
    /// What became of the rank, in words.
    fate: String,
}

impl Runtime {
    /// Notes that this process's ranks of `team` begin the run at `site`.
    pub(crate) fn enter(&self, team: &Team, site: &Location<'_>) -> Run {
        static RUNS: AtomicU64 = AtomicU64::new(0);
        let place = self.spanned(&team.ranks).map(|processes| {
            // Processes on different machines must get the same hash.
            let site = (site.file(), site.line(), site.column());
            let site = BuildHasherDefault::<DefaultHasher>::default().hash_one(site);
            let place = Place {
                team: team.id,
                site,
            };
            let ranks = team.ranks.iter().copied().filter(|&it| self.is_here(it));
            processes.ask(Ask::Enter(place, ranks.collect()));
            place
        });
        let threads = team.ranks.iter().filter(|&&it| self.is_here(it)).count();
        let (id, team) = (RunId(RUNS.fetch_add(1, Ordering::Relaxed)), team.id);
        self.state.lock().runs.push(id);
        Run {
            id,
            threads,
            team,
            place,
        }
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
        let place = run.place.filter(|_| exit != Exit::Panicked);
        if let Some(processes) = self.processes.as_ref()
            && (exit == Exit::Panicked || place.is_some())
        {
            processes.ask(Ask::Leave(rank, place, fate.clone()));
        }
        let mut state = self.state.lock();
        state.gone.push(Departure {
            rank,
            run,
            exit,
            fate,
        });
        let calls = state.sequencer.unmatched();
        let error = (calls.into_iter()).find_map(|(call, work)| state.lost(&call, work.runs));
        if let Some(error) = error {
            self.fail(&mut state, error);
        }
    }

    /// Lets the ranks of a run that has ended make calls again, if no one missed them.
    pub(crate) fn rejoin(&self, run: Run) {
        let mut state = self.state.lock();
        state.gone.retain(|gone| gone.run.id != run.id);
        state.runs.retain(|&id| id != run.id);
    }
}

impl State {
    /// The error for `call`, which was made in `runs`, if it waits for a rank that will not come.
    pub(super) fn lost(&self, call: &Unmatched, runs: Runs) -> Option<Error> {
        let is_in_a_run = runs.iter().flatten().any(|id| self.runs.contains(id));
        let is_missed = |gone: &&Departure| {
            let is_within = || self.teams.is_within(call.team, gone.run.team);
            let is_own = runs.contains(&Some(gone.run.id));
            call.missing.contains(&gone.rank)
                && match gone.exit {
                    Exit::Returned => is_own && is_within(),
                    Exit::Failed => (is_own || !is_in_a_run) && is_within(),
                    Exit::Panicked => true,
                }
        };
        let Departure { rank, fate, .. } = self.gone.iter().find(is_missed)?;
        Some(Error::new(ErrorKind::RankLost, call.lost(*rank, fate)))
    }
}
