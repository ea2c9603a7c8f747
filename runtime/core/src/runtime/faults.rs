//! How a group ends: a deadline passes, a rank is lost, or the program aborts.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::panic::Location;
use std::sync::atomic::Ordering;
use std::thread::ThreadId;

use allfold_plan::{CallName, Channel, Post, Unmatched};
use smallvec::SmallVec;

use super::{Decision, Endings, Locked, Runtime, State, Team, Work};
use crate::backend::{Ticket, spin};
use crate::executor::wait_for_queue;
use crate::member::Member;
use crate::processes::{Ask, Place};
use crate::{Error, ErrorKind, Rank, Result};

/// A rank that will make no more calls on a team, nor on those that were split from it.
pub(super) struct Departure {
    rank: u32,
    team: u64,
    /// What became of it.
    fate: String,
    /// The thread that said so.
    thread: ThreadId,
}

/// A `Group::run` on a team.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    team: u64,
    /// Its name for the coordinator, if the team spans processes.
    place: Option<Place>,
}

impl Runtime {
    /// Notes that this process's ranks of `team` begin the run at `site`.
    pub(crate) fn enter(&self, team: &Team, site: &Location<'_>) -> Run {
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
        let team = team.id;
        Run { team, place }
    }

    /// Notes that `rank` has left a run's team, or else the whole group, which fails the calls that
    /// wait for it there.
    pub(crate) fn leave(&self, rank: u32, run: Option<Run>, fate: String) {
        let (team, place) = run.map_or((Team::WHOLE, None), |run| (run.team, run.place));
        if let Some(processes) = self.processes.as_ref()
            && (run.is_none() || place.is_some())
        {
            processes.ask(Ask::Leave(rank, place, fate.clone()));
        }
        let thread = std::thread::current().id();
        let mut state = self.state.lock();
        state.gone.push(Departure {
            rank,
            team,
            fate,
            thread,
        });
        let calls = state.sequencer.unmatched();
        let error = calls.into_iter().find_map(|(call, _)| state.lost(&call));
        if let Some(error) = error {
            self.fail(&mut state, error);
        }
    }

    /// Lets the ranks that left on `threads` make calls again, if no one missed them.
    pub(crate) fn rejoin(&self, threads: &[ThreadId]) {
        let mut state = self.state.lock();
        state.gone.retain(|gone| !threads.contains(&gone.thread));
    }

    pub(crate) fn abort(&self) {
        let error = Error::new(ErrorKind::Aborted, "the group was aborted");
        self.aborted.store(true, Ordering::Relaxed);
        self.cancel(&mut self.state.lock(), self.report_end(error));
    }

    /// Fails with the cause, if the group has ended.
    pub(crate) fn check(&self) -> Result<()> {
        let failure = self.state.lock().failure.clone();
        failure.map_or(Ok(()), |cause| Err(self.report_end(cause)))
    }

    /// Notes that this thread learns of the group's end, which covers every call that failed.
    pub(super) fn report_end(&self, cause: Error) -> Error {
        (self.members.iter()).for_each(|member| member.unreported.inform());
        cause
    }

    /// Waits for a rank's queue outside any plan. A failure ends the group, as it does in one.
    pub(crate) fn wait_for_queue(&self, member: &Member, ticket: Ticket) -> Result<()> {
        wait_for_queue(member, ticket, &self.aborted).inspect_err(|error| self.end_with(error))
    }

    /// Waits for all of allfold's work on the queues of `ranks`.
    pub(crate) fn synchronize(&self, ranks: &[Rank]) -> Result<()> {
        self.check()?;
        let fail = |member: &Member, error| {
            let error = member.blame(error);
            self.end_with(&error);
            error
        };
        // A ticket may take a submit, and all queues should have theirs before any is waited for.
        let mut tickets = SmallVec::<[_; 8]>::new();
        for member in ranks.iter().map(Rank::member) {
            if let Some(device) = &member.device {
                tickets.push((member, device.last_ticket().map_err(|e| fail(member, e))?));
            }
        }
        for (member, ticket) in tickets {
            // What is left is mostly one short copy, which costs less than a sleep.
            if !spin(|| member.gpu().reached(ticket)).map_err(|e| fail(member, e))? {
                self.wait_for_queue(member, ticket)?;
            }
        }
        // Each rank has its own copy of a call's error, and one answer covers them all.
        let errors = ranks
            .iter()
            .map(|it| it.member().unreported.check_detached());
        errors.fold(Ok(()), Result::and)
    }

    /// Ends the group for a failure outside any plan.
    pub(crate) fn end_with(&self, error: &Error) {
        self.cancel(&mut self.state.lock(), self.report_end(error.clone()));
    }

    /// Ends the group. Calls that every rank has made still run.
    pub(super) fn fail(&self, state: &mut Locked<'_>, error: Error) {
        self.processes.iter().for_each(|all| all.end(&error, false));
        self.fail_here(state, error);
    }

    /// Ends the group and every call that has not begun.
    pub(super) fn cancel(&self, state: &mut Locked<'_>, error: Error) {
        self.processes.iter().for_each(|all| all.end(&error, true));
        self.cancel_here(state, error);
    }

    /// Calls that span processes stay, since the coordinator may have matched them already.
    pub(super) fn fail_here(&self, state: &mut Locked<'_>, error: Error) {
        let cause = state.failure.get_or_insert(error).clone();
        let mut endings = Endings::new();
        for (name, post) in state.sequencer.take_unmatched() {
            self.give_up(&name, post, &cause, &mut endings);
        }
        self.announce(state, endings);
    }

    pub(super) fn cancel_here(&self, state: &mut Locked<'_>, error: Error) {
        let cause = state.failure.get_or_insert(error.clone()).clone();
        let mut endings = Endings::new();
        self.end_posted(state, &cause, &mut endings);
        let mut turns =
            Vec::from_iter(std::iter::from_fn(|| state.sequencer.next_batch()).flatten());
        while let Some(decision) = state.remote.next_decision() {
            match decision {
                Decision::Run(batch) => turns.extend(batch),
                Decision::Refuse(turn, _) => turns.push(turn),
                Decision::End(..) => {}
            }
        }
        for turn in turns {
            self.end(turn, None, &Err(cause.clone()), &mut endings);
        }
        self.fail_here(state, error);
        self.announce(state, endings);
        // A group that is closing may have waited for nothing else.
        self.chores.notify_one();
    }

    /// Ends a call that never met its peers.
    pub(super) fn give_up(
        &self,
        name: &CallName,
        post: Post<Work>,
        cause: &Error,
        endings: &mut Endings,
    ) {
        self.recorder()
            .inspect(|recorder| recorder.unmatched(name, &post, cause));
        self.keep_unreported(&post.token, cause);
        endings.extend(post.token.completion.map(|call| (call, Err(cause.clone()))));
    }
}

impl State {
    /// The error for a call on `channel` that waits for a rank that has left.
    pub(super) fn stranded_on(&self, channel: &Channel) -> Option<Error> {
        let is_gone = |rank| self.gone_from(channel.team).any(|gone| gone.rank == rank);
        self.lost(&self.sequencer.stranded(channel, is_gone)?)
    }

    fn gone_from(&self, team: u64) -> impl Iterator<Item = &Departure> {
        (self.gone.iter()).filter(move |gone| self.teams.is_within(team, gone.team))
    }

    fn lost(&self, call: &Unmatched) -> Option<Error> {
        let is_missed = |gone: &&Departure| call.missing.contains(&gone.rank);
        let Departure { rank, fate, .. } = self.gone_from(call.team).find(is_missed)?;
        Some(Error::new(ErrorKind::RankLost, call.lost(*rank, fate)))
    }
}
