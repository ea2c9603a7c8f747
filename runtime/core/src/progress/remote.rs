//! Calls that span processes, from when they are made until they have their places in the schedule.
//!
//! A process tells the others of a call's channel of each call that it makes, and each of them matches
//! it by itself. If all parts are eager, that completes it. Otherwise
//! the processes vote on its place in their [`Order`].

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use allfold_plan::{Channel, Order, Post, Sequencer, Turn, Unmatched};
use foldhash::HashSet;
use smallvec::SmallVec;

use super::absences::Absences;
use super::{Completion, Entry, Runtime, State, Work};
use crate::transport::{CallId, Delivery, Exposed, Letter, Posting, Processes};
use crate::{Error, Report};

/// Sets the serials of turns that span processes apart from those within their first process.
const SPANNING: u64 = 1 << 39;

pub(super) struct Remote {
    pub(super) processes: Arc<Processes>,
    pub(super) sequencer: Sequencer<Party>,
    pub(super) order: Order<Party>,
    pub(super) absences: Absences,
    /// Those that have been collected and not yet read.
    pub(super) letters: VecDeque<Delivery>,
    last_number: u64,
    /// The ring's order depends on where an element lies, which fusion would change.
    fuses: bool,
    /// How many of this process's calls are unmatched, and how many of those are not eager.
    pub(super) unmatched: usize,
    planned: usize,
    /// When to vote for a burst of small calls, unless it has grown.
    burst_end: Option<Instant>,
    /// The processes that take no part in anything any more.
    pub(super) gone: Vec<u32>,
    /// Why the group has ended for all, and whether that stops matched calls too.
    pub(super) ending: Option<(Error, bool)>,
    /// Why another process has ended it, and when this one follows.
    pub(super) heard_end: Option<(Error, Instant)>,
    /// The calls that have been given up unmatched, by their processes and numbers.
    pub(super) withdrawn: HashSet<(u32, u64)>,
    /// How many threads will read the mail without being woken.
    pub(super) pollers: usize,
    is_asleep: bool,
}

/// One rank's call.
pub(super) struct Party {
    pub(super) id: CallId,
    pub(super) is_awaited: bool,
    pub(super) is_eager: bool,
    /// Its memory if the rank is this process's, or else the input that came with an eager call.
    pub(super) memory: Result<Box<Work>, Vec<u8>>,
    pub(super) exposed: Option<Box<Exposed>>,
    /// When it was matched, if it then had to wait for votes.
    pub(super) matched: Option<Instant>,
}

impl Party {
    fn into_work(self) -> Box<Work> {
        let mut work = self.memory.unwrap_or_default();
        work.exposed = self.exposed;
        work
    }

    pub(super) fn is_part_of(&self, call: &Arc<Completion>) -> bool {
        self.memory.as_ref().is_ok_and(|work| work.is_part_of(call))
    }
}

impl Remote {
    pub(super) fn new(processes: Arc<Processes>, fuses: bool, first_number: u64) -> Self {
        Self {
            sequencer: Sequencer::default(),
            order: Order::new(processes.network.clone()),
            absences: Absences::new(processes.network.clone()),
            letters: VecDeque::new(),
            last_number: first_number,
            unmatched: 0,
            planned: 0,
            burst_end: None,
            gone: Vec::new(),
            ending: None,
            heard_end: None,
            withdrawn: HashSet::default(),
            pollers: 0,
            is_asleep: false,
            processes,
            fuses,
        }
    }

    /// Whether no call of this process waits for a peer's word.
    pub(super) fn is_idle(&self) -> bool {
        self.unmatched == 0 && self.order.is_empty()
    }

    /// When to read the mail again, though none has come.
    pub(super) fn alarm(&self) -> Option<Instant> {
        let end = self.heard_end.as_ref().map(|it| it.1);
        self.burst_end.into_iter().chain(end).min()
    }

    /// The calls that wait for one.
    pub(super) fn completions(&self) -> impl Iterator<Item = &Arc<Completion>> {
        let matched = self
            .order
            .turns()
            .flat_map(|turn| &turn.posts)
            .map(|post| &post.token);
        let parties = self
            .sequencer
            .unmatched()
            .map(|(_, party)| party)
            .chain(matched);
        parties.filter_map(|party| party.memory.as_ref().ok()?.completion.as_ref())
    }

    /// Has the line's own thread read the mail for as long as no other will.
    pub(super) fn delegate(&mut self) {
        let is_asleep = self.pollers == 0 && !self.is_idle();
        if std::mem::replace(&mut self.is_asleep, is_asleep) != is_asleep {
            self.processes.set_asleep(is_asleep);
        }
    }

    pub(super) fn tell_all(&self, letter: Letter) {
        self.processes.tell(&self.processes.others, letter);
    }
}

/// A turn with only this process's calls, which is enough to end it.
pub(super) fn own_part(turn: Turn<Party>) -> Turn<Box<Work>> {
    turn.filter_map(|party| party.memory.is_ok().then(|| party.into_work()))
}

impl Runtime {
    /// Tells the other processes of a call, and matches it. It comes back if its
    /// [twins](super::twins) have completed it.
    pub(super) fn post_remote(
        &self,
        state: &mut State,
        entry: Entry,
        is_awaited: bool,
    ) -> Option<(Box<Work>, Report)> {
        let Entry {
            channel,
            party,
            post,
        } = entry;
        let remote = state.remote.as_mut().expect("the call spans processes");
        let (place, is_in_run) = state.runs.place_of(channel.team, post.token.runs);
        remote.last_number += 1;
        let id = CallId {
            rank: channel.ranks[party],
            number: remote.last_number,
            place,
            is_in_run,
        };
        // An eager call goes by no order, so nothing may be in front of it.
        let is_first = remote.planned == 0 && remote.order.is_empty() && state.schedule.is_idle();
        let input = (is_awaited && is_first)
            .then(|| (self.executor).eager_input(&post.call, &post.token, channel.ranks.len()));
        let (input, network) = (input.flatten(), &remote.processes.network);
        let mut peers = SmallVec::<[_; 8]>::new();
        for process in channel.ranks.iter().map(|&it| network.process_of(it)) {
            if process != network.here && peers.last() != Some(&process) {
                peers.push(process);
            }
        }
        // The call can complete with no answer, and then this process may exit.
        let input = input.filter(|it| it.is_empty() || remote.processes.has_room(&peers, it.len()));
        let exposed = (input.is_none() && post.call.wire.is_none())
            .then(|| self.executor.expose(&post.token, &peers));
        let posting = Posting {
            exposed: exposed.flatten(),
            channel,
            party,
            call: post.call,
            id,
            is_awaited,
            is_eager: input.is_some(),
        };
        let (posting, likeness) = (remote.processes).tell_of(&peers, posting, input.unwrap_or(&[]));
        if is_awaited
            && is_first
            && let Some(report) = self.meet_twins(remote, &posting, &likeness, &post.token)
        {
            return Some((post.token, report));
        }
        remote.unmatched += 1;
        remote.planned += usize::from(!posting.is_eager);
        self.match_remote(state, posting, Ok(post.token));
        None
    }

    pub(super) fn match_remote(
        &self,
        state: &mut State,
        posting: Posting,
        memory: Result<Box<Work>, Vec<u8>>,
    ) {
        let Posting {
            channel,
            party,
            call,
            id,
            is_awaited,
            is_eager,
            exposed,
        } = posting;
        let token = Party {
            id,
            is_awaited,
            is_eager,
            memory,
            exposed,
            matched: None,
        };
        let (remote, post) = (
            state.remote.as_mut().expect("the call spans processes"),
            Post { call, token },
        );
        if let Some((cause, _)) = remote.ending.clone() {
            return self.give_up_remote(state, &channel, party, post, &cause);
        }
        if !remote.absences.is_empty() {
            let is_ahead = |other: &Party| {
                (remote.absences).is_ahead(other.id, id, channel.team, &state.teams)
            };
            let partners = remote.sequencer.partners(&channel, party);
            let missing =
                Vec::from_iter(partners.filter_map(|(rank, it)| is_ahead(it).then_some(rank)));
            let name = (remote.sequencer).next_name(&channel, party, post.call.collective);
            let call = Unmatched::new(name, &channel, missing);
            if let Some(error) = remote.absences.lost(&call, id, &state.teams) {
                // The others have the call too, and must learn that it is withdrawn.
                self.withdraw(state, &channel, party, post, error);
                return;
            }
        }
        remote.absences.post(id);
        let Some((mut turn, verdict)) = remote.sequencer.post(&channel, party, post) else {
            let call =
                (!remote.absences.is_empty()).then(|| remote.sequencer.newest(&channel, party));
            if let Some(error) = call
                .flatten()
                .and_then(|it| remote.absences.lost(&it, id, &state.teams))
            {
                self.end_group(state, error, false);
            }
            return;
        };
        let first = turn.posts[0].token.id;
        turn.serial = (u64::from(remote.processes.network.process_of(first.rank)) + 1) << 40
            | SPANNING
            | first.number;
        if !channel.point_to_point {
            (remote.absences).meet(turn.team, turn.posts.iter().map(|post| post.token.id));
        }
        for party in turn
            .posts
            .iter()
            .map(|post| &post.token)
            .filter(|it| it.memory.is_ok())
        {
            remote.unmatched -= 1;
            remote.planned -= usize::from(!party.is_eager);
        }
        match verdict {
            Err(refusal) => self.refuse(own_part(turn), refusal, &mut state.endings),
            Ok(()) if turn.posts.iter().all(|post| post.token.is_eager) => {
                self.complete_eagerly(state, turn)
            }
            Ok(()) => {
                let may_fuse = remote.fuses && !turn.posts.iter().any(|post| post.token.is_awaited);
                turn.posts[0].token.matched = Some(Instant::now());
                remote.order.add(turn, may_fuse);
            }
        }
    }

    fn give_up_remote(
        &self,
        state: &mut State,
        channel: &Channel,
        party: usize,
        post: Post<Party>,
        cause: &Error,
    ) {
        let remote = state.remote.as_mut().expect("the call spans processes");
        if let Ok(token) = post.token.memory {
            let name = (remote.sequencer).next_name(channel, party, post.call.collective);
            remote.unmatched -= 1;
            self.give_up(
                &name,
                Post {
                    call: post.call,
                    token,
                },
                cause,
                &mut state.endings,
            );
        }
    }

    /// Ends the group for a call that the sequencer must not match.
    fn withdraw(
        &self,
        state: &mut State,
        channel: &Channel,
        party: usize,
        post: Post<Party>,
        error: Error,
    ) {
        let own = post.token.memory.is_ok().then_some(post.token.id.number);
        self.give_up_remote(state, channel, party, post, &error);
        self.end_remote(state, &error, false, own);
        self.end_group(state, error, false);
    }

    /// It takes microseconds, which is less than it would cost to let go of the lock.
    fn complete_eagerly(&self, state: &mut State, turn: Turn<Party>) {
        let report = (self.executor).complete_eagerly(&turn, |party| {
            party.memory.as_deref().map_err(Vec::as_slice)
        });
        self.share_out(state, &turn, |party| party.memory.as_deref().ok());
        self.end(own_part(turn), None, Ok(report), &mut state.endings);
    }

    /// Casts the votes that are due, and schedules the batches that have their places. A thread that
    /// `waits` for a call ends a burst, once all of this process's calls are in it.
    pub(super) fn vote(&self, state: &mut State, waits: bool) {
        let Some(remote) = &mut state.remote else {
            return;
        };
        if remote.order.is_empty() {
            remote.burst_end = None;
            return;
        }
        let is_patient =
            !(waits || state.closing || state.background.is_urgent) || remote.unmatched > 0;
        let send = |peers: &[u32], vote| remote.processes.tell(peers, Letter::Vote(vote));
        let burst_end = (remote.order).vote([is_patient, state.schedule.has_spanning()], send);
        let before = std::mem::replace(&mut remote.burst_end, burst_end);
        if burst_end.is_some_and(|end| before.is_none_or(|before| end < before)) {
            self.set_alarm(&mut state.background);
        }
        while let Some(batch) = remote.order.take() {
            let with_memory = |turn: Turn<Party>| turn.filter_map(|it| Some(it.into_work()));
            (state.schedule).add_spanning(batch.into_iter().map(with_memory).collect());
        }
        if !remote.gone.is_empty() {
            let lost = remote
                .order
                .awaited()
                .find(|it| remote.gone.contains(&it.0));
            if let Some(error) =
                lost.map(|(process, turn)| remote.processes.lost(process).context(&turn.name))
            {
                self.end_group(state, error, true);
            }
        }
    }
}
