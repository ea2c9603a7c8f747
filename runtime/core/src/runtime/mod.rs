//! Who runs the executor, and how calls end.
//!
//! Matched batches run one at a time, on whichever thread takes the *driver's* role. A thread
//! that waits for a call takes it when it is free, so a blocking call costs no hand-off. The
//! group's own thread takes it for calls that were only started, and keeps their deadlines.

pub(crate) mod callbacks;
mod completion;
mod faults;
mod handle;
mod team;
#[cfg(test)]
mod tests;
mod work;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use allfold_plan::{Channel, Collective, Post, Refusal, Sequencer, Turn};
use parking_lot::{Condvar, Mutex, MutexGuard};
use smallvec::SmallVec;

pub(crate) use self::completion::{Completion, Guard};
use self::faults::Departure;
pub(crate) use self::handle::{Handle, no_thread};
use self::team::Teams;
pub(crate) use self::team::{Split, Team};
pub(crate) use self::work::Work;
use crate::delays::Delays;
use crate::error::panic_text;
use crate::executor::{Executor, Failure};
use crate::links::Topology;
use crate::member::Member;
use crate::record::Recorder;
use crate::{Error, ErrorKind, Report, Result};

/// One rank's call on its way to the sequencer.
pub(crate) struct Entry {
    pub(crate) channel: Channel,
    pub(crate) party: usize,
    pub(crate) post: Post<Work>,
}

/// The pause that ends a burst of started calls, and how long a burst can hold up its first call.
const BURST_GAP: Duration = Duration::from_micros(100);
const LONGEST_BURST: Duration = Duration::from_millis(1);

pub(crate) struct Runtime {
    pub(crate) members: Vec<Arc<Member>>,
    pub(crate) topology: Topology,
    timeout: Duration,
    state: Mutex<State>,
    /// Wakes the threads that wait for calls.
    progress: Condvar,
    /// Wakes the group's own thread.
    chores: Condvar,
    /// Locked only by the driver.
    executor: Mutex<Executor>,
    aborted: AtomicBool,
    /// Pauses before each batch, in a group for tests.
    delays: Option<Delays>,
}

struct State {
    sequencer: Sequencer<Work>,
    driving: bool,
    /// Whether the group's thread is about to look for batches by itself.
    is_lingering: bool,
    /// What ended the group.
    failure: Option<Error>,
    gone: Vec<Departure>,
    /// Calls that are polled or awaited, with their deadlines in order.
    watched: VecDeque<(Instant, Weak<Completion>)>,
    teams: Teams,
    closing: bool,
}

type Locked<'a> = MutexGuard<'a, State>;

/// Calls whose memory has been let go, and how each ended.
type Endings = SmallVec<[(Arc<Completion>, Result<Report>); 8]>;

impl Runtime {
    /// Hands calls to the sequencer. `will_wait` promises that this thread waits for them next.
    pub(crate) fn post(
        &self,
        entries: impl IntoIterator<Item = Entry>,
        will_wait: bool,
    ) -> Result<()> {
        let mut state = self.state.lock();
        if let Some(failure) = state.failure.clone() {
            drop(state);
            return Err(failure);
        }
        let (mut endings, mut channels) = (Endings::new(), Vec::new());
        for Entry {
            channel,
            party,
            post,
        } in entries
        {
            if let Some((turn, refusal)) = state.sequencer.post(&channel, party, post) {
                let (kind, verdict, why) = match refusal {
                    Refusal::Invalid(why) => (ErrorKind::Invalid, "is invalid", why),
                    Refusal::Mismatch(why) => (ErrorKind::Mismatch, "differs", why),
                };
                let error = Error::new(kind, format_args!("{} {verdict}: {why}", turn.name));
                self.end(turn, None, &Err(error), &mut endings);
            }
            channels.extend((!state.gone.is_empty()).then_some(channel));
        }
        if let Some(error) = channels
            .iter()
            .find_map(|channel| state.stranded_on(channel))
        {
            self.fail(&mut state, error);
        }
        if !will_wait {
            self.hand_over(&state);
        }
        self.announce(&mut state, endings);
        Ok(())
    }

    /// Blocks until `completion` ends, driving batches meanwhile.
    pub(crate) fn wait(&self, completion: &Arc<Completion>) -> Result<Report> {
        let mut deadline = None;
        let mut state = self.state.lock();
        loop {
            if let Some(outcome) = completion.outcome() {
                self.hand_over(&state);
                return outcome;
            }
            if callbacks::is_in_batch() {
                return Err(callbacks::refusal("the call goes on, detached").context("wait"));
            }
            let until = *deadline.get_or_insert_with(|| Instant::now() + self.timeout);
            if !self.drive(&mut state, true) {
                self.progress.wait_until(&mut state, until);
            }
            if !completion.is_done() && Instant::now() >= until {
                self.expire(&mut state, completion);
                // A call that is matched has the executor's deadlines from here on.
                deadline = None;
            }
        }
    }

    /// Starts the deadline of a call that no thread blocks on.
    pub(crate) fn watch(&self, completion: &Arc<Completion>) {
        let mut state = self.state.lock();
        if state.watched.len() == state.watched.capacity() {
            // Only a count is read, since the last handle to a call must not go under this lock.
            state.watched.retain(|(_, call)| call.strong_count() > 0);
            let room = state.watched.len() + 16;
            state.watched.reserve(room);
        }
        if state.watched.is_empty() {
            self.chores.notify_one();
        }
        (state.watched).push_back((Instant::now() + self.timeout, Arc::downgrade(completion)));
    }

    /// The loop of the group's own thread.
    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            let is_due = |(deadline, _): &mut (Instant, _)| *deadline <= Instant::now();
            if let Some((_, call)) = state.watched.pop_front_if(is_due) {
                if let Some(call) = call.upgrade().filter(|call| !call.is_done()) {
                    self.expire(&mut state, &call);
                }
            } else {
                self.linger(&mut state);
                if self.drive(&mut state, false) {
                    continue;
                }
                match state.watched.front() {
                    _ if state.closing && !state.sequencer.has_batch() => return,
                    Some(&(deadline, _)) => drop(self.chores.wait_until(&mut state, deadline)),
                    None => self.chores.wait(&mut state),
                }
            }
        }
    }

    /// Lets a burst of small calls end, so that they run as one plan. A thread that waits for one
    /// of them does not linger.
    fn linger(&self, state: &mut Locked<'_>) {
        let (start, mut seen) = (Instant::now(), 1);
        while !state.closing && state.sequencer.burst() > seen && start.elapsed() < LONGEST_BURST {
            seen = state.sequencer.burst();
            state.is_lingering = true;
            self.chores.wait_for(state, BURST_GAP);
            state.is_lingering = false;
        }
    }

    /// Leaves the batches that no one drives to the group's thread.
    fn hand_over(&self, state: &State) {
        if !state.driving && !state.is_lingering && state.sequencer.has_batch() {
            self.chores.notify_one();
        }
    }

    /// Runs one batch, if there is one and no other driver.
    fn drive(&self, state: &mut Locked<'_>, is_awaited: bool) -> bool {
        let Some(batch) = (!state.driving)
            .then(|| state.sequencer.next_batch())
            .flatten()
        else {
            return false;
        };
        if batch[0].posts[0].call.collective == Collective::Split {
            let State {
                teams, sequencer, ..
            } = &mut **state;
            teams.forget_dropped(sequencer);
            teams.split(&batch[0]);
        }
        state.driving = true;
        let mut endings = Endings::new();
        let fatal = MutexGuard::unlocked(state, || {
            let mut id = None;
            let outcome = self.execute(&batch, &mut id, is_awaited);
            let fatal = outcome.as_ref().err().filter(|failure| failure.fatal);
            let fatal = fatal.map(|failure| failure.error.clone().context(&batch[0].name));
            let outcome = outcome.map_err(|failure| failure.error);
            for turn in batch {
                let outcome = outcome.clone().map_err(|error| error.context(&turn.name));
                self.end(turn, id, &outcome, &mut endings);
            }
            fatal
        });
        if let Some(error) = fatal {
            self.cancel(state, error);
        }
        state.driving = false;
        if state.closing {
            self.chores.notify_one();
        }
        self.announce(state, endings);
        true
    }

    fn execute(
        &self,
        batch: &[Turn<Work>],
        id: &mut Option<u64>,
        is_awaited: bool,
    ) -> Result<Report, Failure> {
        self.delays.iter().for_each(Delays::pause);
        let execute = AssertUnwindSafe(|| {
            self.executor
                .lock()
                .execute(batch, id, is_awaited, &self.aborted)
        });
        callbacks::in_batch(|| catch_unwind(execute)).unwrap_or_else(|panic| {
            Err(Error::device(format_args!("a bug in allfold: {}", panic_text(&*panic))).into())
        })
    }

    /// Ends calls, with the lock released since that runs the user's code, and wakes the waiters.
    fn announce(&self, state: &mut Locked<'_>, endings: Endings) {
        if !endings.is_empty() {
            MutexGuard::unlocked(state, || {
                for (completion, outcome) in endings {
                    completion.finish_part(&outcome);
                }
            });
            self.progress.notify_all();
        }
    }

    /// Lets go of a turn's memory, so that it is free by the time that anyone learns the outcome.
    fn end(
        &self,
        turn: Turn<Work>,
        batch: Option<u64>,
        outcome: &Result<Report>,
        endings: &mut Endings,
    ) {
        if let Some(recorder) = self.recorder() {
            recorder.turn(&turn, batch, outcome);
        }
        let completions = turn.posts.into_iter().map(|post| post.token.completion);
        endings.extend(completions.map(|completion| (completion, outcome.clone())));
    }

    fn recorder(&self) -> Option<&Recorder> {
        self.members[0].recorder.as_deref()
    }
}
