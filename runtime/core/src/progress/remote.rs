//! Calls that span processes, from when they go to the leader until they are run.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use allfold_plan::{CallName, Post, Refusal, Turn};
use foldhash::HashMap;

use super::runs::RunLog;
use super::{Completion, Endings, Entry, Locked, Runtime, State, Work};
use crate::transport::{Ask, CallId, LEADER, Listener, Order, Processes};
use crate::{Error, ErrorKind};

/// The longest that the leader gets to say who is missing from a call that is overdue.
const LONGEST_ANSWER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Remote {
    /// The calls that the leader has yet to match, by their calls' numbers.
    posted: HashMap<u64, Posted>,
    last_number: u64,
    verdicts: VecDeque<Verdict>,
    /// Whether it has ended the group.
    is_ended: bool,
    /// How many threads will look for its answer without being woken.
    pub(super) pollers: usize,
}

struct Posted {
    id: CallId,
    /// The number in it is not known until the leader gives the call up.
    name: CallName,
    post: Post<Box<Work>>,
    /// When the leader was told that it is overdue.
    reported: Option<Instant>,
}

/// An order of the leader's that ends calls, which the thread that calls MPI must not do.
pub(super) enum Verdict {
    Refuse(Turn<Box<Work>>, Refusal),
    /// The cause, and whether matched calls must stop too.
    End(Error, bool),
}

impl Remote {
    pub(super) fn has_verdict(&self) -> bool {
        !self.verdicts.is_empty()
    }

    pub(super) fn next_verdict(&mut self) -> Option<Verdict> {
        self.verdicts.pop_front()
    }

    pub(super) fn has_posted(&self) -> bool {
        !self.posted.is_empty()
    }

    /// Whether no call of this process is still on its way.
    pub(super) fn is_idle(&self) -> bool {
        self.posted.is_empty() && self.verdicts.is_empty()
    }

    pub(super) fn completions(&self) -> impl Iterator<Item = &Arc<Completion>> {
        (self.posted.values()).flat_map(|posted| &posted.post.token.completion)
    }

    /// Holds the calls, and sends their descriptions to the leader.
    pub(super) fn post(
        &mut self,
        processes: &Processes,
        entries: Vec<Entry>,
        runs: &RunLog,
        will_wait: bool,
    ) {
        let describe = |entry: Entry| {
            let Entry {
                channel,
                party,
                post,
            } = entry;
            let (place, is_in_run) = runs.place_of(channel.team, post.token.runs);
            self.last_number += 1;
            let token = CallId {
                rank: channel.ranks[party],
                number: self.last_number,
                place,
                is_in_run,
            };
            let call = post.call.clone();
            let posted = Posted {
                id: token,
                name: CallName {
                    collective: call.collective,
                    key: channel.key.clone(),
                    number: 0,
                },
                post,
                reported: None,
            };
            self.posted.insert(token.number, posted);
            (channel, party, Post { call, token })
        };
        let posts = entries.into_iter().map(describe).collect();
        processes.ask(Ask::Post(posts, will_wait));
    }

    /// Gives a matched turn the memory of this process's calls. They are all still held, or else
    /// the group was cancelled and none is.
    fn fill(&mut self, processes: &Processes, turn: Turn<CallId>) -> Option<Turn<Box<Work>>> {
        let fill = |Post { call, token }: Post<CallId>| {
            let token = match processes.network.is_here(token.rank) {
                true => self.posted.remove(&token.number)?.post.token,
                false => Box::default(),
            };
            Some(Post { call, token })
        };
        Some(Turn {
            posts: turn.posts.into_iter().map(fill).collect::<Option<_>>()?,
            serial: turn.serial,
            name: turn.name,
            team: turn.team,
            ranks: turn.ranks,
        })
    }
}

impl Listener for Arc<Runtime> {
    fn hear(&self, order: Order) {
        let processes = self.processes.as_ref().expect("only they send orders");
        let mut state = self.state.lock();
        let State {
            remote,
            schedule,
            failure,
            ..
        } = &mut *state;
        match order {
            Order::Run(batch) => {
                let batch = batch.into_iter().map(|turn| remote.fill(processes, turn));
                if let Some(batch) = batch.collect() {
                    schedule.add_spanning(batch);
                }
            }
            Order::Refuse(turn, refusal) => {
                let turn = remote.fill(processes, turn);
                (remote.verdicts).extend(turn.map(|turn| Verdict::Refuse(turn, refusal)));
            }
            Order::End(ending, calls) => {
                for (name, id) in calls {
                    remote
                        .posted
                        .entry(id.number)
                        .and_modify(|it| it.name = name);
                }
                let error = ending.fault.error();
                remote.is_ended = true;
                failure.get_or_insert(error.clone());
                self.aborted.fetch_or(ending.cancels, Ordering::Relaxed);
                (remote.verdicts).push_back(Verdict::End(error, ending.cancels));
            }
        }
        // Each thread that waits looks for work, and hands over what is not its own.
        if self.progress.notify_all() == 0 && remote.pollers == 0 {
            self.hand_over(&mut state);
        }
    }

    fn is_busy(&self) -> bool {
        let state = self.state.lock();
        state.schedule.has_spanning() || !state.remote.is_idle()
    }
}

impl Runtime {
    pub(super) fn obey(&self, state: &mut Locked<'_>, verdict: Verdict, endings: &mut Endings) {
        match verdict {
            Verdict::Refuse(turn, refusal) => self.refuse(turn, refusal, endings),
            Verdict::End(error, cancels) => {
                self.end_posted(state, &error, endings);
                match cancels {
                    true => self.cancel_here(state, error),
                    false => self.fail_here(state, error),
                }
            }
        }
    }

    /// Has the leader warn of `completion` if that waits to be matched, and says if it does.
    pub(super) fn warn_remote(&self, state: &State, completion: &Arc<Completion>) -> bool {
        let Some(processes) = &self.processes else {
            return false;
        };
        let posted = state.remote.posted.values();
        let waiting = posted.filter(|posted| posted.post.token.is_part_of(completion));
        let ask = |posted: &Posted| processes.ask(Ask::Warn(posted.id, self.timeout));
        waiting.map(ask).count() > 0
    }

    /// Has the leader end the group if `completion` still waits to be matched, and says how
    /// long to give it for that. If it does not answer, it is itself the cause.
    pub(super) fn expire_remote(
        &self,
        state: &mut Locked<'_>,
        completion: &Arc<Completion>,
    ) -> Option<Duration> {
        let processes = self.processes.as_ref()?;
        let remote = Some(&mut state.remote).filter(|remote| !remote.is_ended)?;
        let patience = self.timeout.clamp(LONGEST_ANSWER / 10, LONGEST_ANSWER);
        let (mut is_waiting, mut is_unanswered) = (false, None);
        for posted in remote.posted.values_mut() {
            if !posted.post.token.is_part_of(completion) {
                continue;
            }
            is_waiting = true;
            // A call has several deadlines if it is polled and waited for, or its group is dropped.
            let reported = *posted.reported.get_or_insert_with(|| {
                processes.ask(Ask::Expire(posted.id, self.timeout));
                Instant::now()
            });
            if reported.elapsed() >= patience {
                is_unanswered = Some(posted.name.collective);
            }
        }
        if let Some(collective) = is_unanswered {
            let (timeout, ranks) = (self.timeout, processes.name(LEADER));
            let why = format_args!(
                "{collective} timed out after {timeout:?}: no answer came from {ranks}, where \
                 calls are matched"
            );
            self.cancel(state, Error::new(ErrorKind::Timeout, why));
        }
        is_waiting.then_some(patience)
    }

    /// Ends the calls that the leader has not matched, and never will.
    pub(super) fn end_posted(&self, state: &mut State, cause: &Error, endings: &mut Endings) {
        for (_, Posted { name, post, .. }) in state.remote.posted.drain() {
            self.give_up(&name, post, cause, endings);
        }
    }
}
