//! Who runs the executor, and how calls end.
//!
//! Matched batches run one at a time, on whichever thread takes the *driver's* role. A thread
//! that waits for a call takes it when it is free, so a blocking call costs no hand-off. The
//! group's own thread takes it for calls that were only started, and keeps their deadlines.

mod batch;
pub(crate) mod callbacks;
mod completion;
mod deadlines;
mod faults;
mod handle;
mod idle;
#[cfg(feature = "wgpu-30")]
mod late;
mod remote;
mod team;
#[cfg(test)]
mod tests;
mod work;

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use allfold_plan::{Channel, Post, Sequencer, Turn};
use parking_lot::{Condvar, Mutex, MutexGuard};
use smallvec::SmallVec;

pub(crate) use self::completion::{Completion, Guard};
use self::deadlines::Alarm;
use self::faults::Departure;
pub(crate) use self::handle::{Handle, no_thread};
use self::remote::{Decision, Remote};
pub(crate) use self::team::{Split, Team, Teams};
pub(crate) use self::work::Work;
use crate::delays::Delays;
use crate::executor::Executor;
use crate::links::Topology;
use crate::member::Member;
use crate::processes::Processes;
use crate::record::Recorder;
use crate::{Error, Report, Result};

/// One rank's call on its way to the sequencer.
pub(crate) struct Entry {
    pub(crate) channel: Channel,
    pub(crate) party: usize,
    pub(crate) post: Post<Work>,
    pub(crate) is_outside_runs: bool,
}

/// The pause that ends a burst of started calls.
pub(crate) const BURST_GAP: Duration = Duration::from_micros(100);
/// How long a burst can hold up its first call: about the time to start a batch of the most calls.
pub(crate) const LONGEST_BURST: Duration = Duration::from_millis(4);

pub(crate) struct Runtime {
    /// Those of other processes look like CPU ranks.
    pub(crate) members: Vec<Arc<Member>>,
    pub(crate) topology: Topology,
    processes: Option<Arc<Processes>>,
    pub(crate) timeout: Duration,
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
    /// Matches the calls whose ranks are all in this process.
    sequencer: Sequencer<Work>,
    remote: Remote,
    driving: bool,
    /// Whether the driver runs a batch that spans processes.
    is_using_line: bool,
    /// Whether the group's thread is about to look for batches by itself.
    is_lingering: bool,
    /// Whether a call has been polled or awaited since the last batch began.
    is_urgent: bool,
    /// What ended the group.
    failure: Option<Error>,
    gone: Vec<Departure>,
    /// Calls that are polled or awaited, with their next alarms in order.
    watched: VecDeque<(Instant, Alarm, Weak<Completion>)>,
    /// The last call that was said to be stalled.
    warned_of: Weak<Completion>,
    teams: Teams,
    /// When the group's thread is to look for idle slots.
    trim_at: Option<Instant>,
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
            return Err(self.report_end(failure));
        }
        let (mut endings, mut channels, mut remote) = (Endings::new(), Vec::new(), Vec::new());
        for entry in entries {
            if self.spanned(&entry.channel.ranks).is_some() {
                remote.push(entry);
                continue;
            }
            let channel = entry.channel;
            if let Some((turn, refusal)) = state.sequencer.post(&channel, entry.party, entry.post) {
                self.refuse(turn, refusal, &mut endings);
            }
            channels.extend((!state.gone.is_empty()).then_some(channel));
        }
        if let Some(processes) = self.processes.as_ref().filter(|_| !remote.is_empty()) {
            state.remote.post(processes, remote, will_wait);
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

    /// Blocks until `completion` ends, driving batches meanwhile. It fails where it may not block.
    pub(crate) fn wait(&self, completion: &Arc<Completion>) -> Result<()> {
        let (mut next_alarm, mut polls_since) = (None, None);
        let mut state = self.state.lock();
        loop {
            if completion.is_done() {
                self.hand_over(&state);
                return Ok(());
            }
            callbacks::may_block("the call goes on, detached").map_err(|it| it.context("wait"))?;
            let from_now = |(alarm, patience)| (alarm, Instant::now() + patience);
            let (alarm, at) = *next_alarm.get_or_insert_with(|| from_now(self.first_alarm()));
            if !self.drive(&mut state, true) && !remote::poll(&mut state, &mut polls_since) {
                self.progress.wait_until(&mut state, at);
            }
            if !completion.is_done() && Instant::now() >= at {
                // A call that is matched has the executor's deadlines from here on.
                next_alarm = self.ring(&mut state, alarm, completion).map(from_now);
            }
        }
    }

    /// Plans the later batches with `preferences`.
    pub(crate) fn prefer(&self, preferences: allfold_plan::Preferences) {
        self.executor.lock().prefer(preferences);
    }

    /// Starts the deadline of a call that no thread blocks on, and ends the wait for its burst.
    pub(crate) fn watch(&self, completion: &Arc<Completion>) {
        let mut state = self.state.lock();
        state.is_urgent = true;
        let (alarm, patience) = self.first_alarm();
        if state.watch(Arc::downgrade(completion), alarm, patience) || state.is_lingering {
            self.chores.notify_one();
        }
    }

    /// Whether a call among `ranks` ranks would run as soon as all have made it.
    #[cfg(feature = "wgpu-30")]
    pub(crate) fn is_free_for(&self, ranks: usize) -> bool {
        let state = self.state.lock();
        let has_rivals = ranks < self.members.len() || self.processes.is_some();
        !(has_rivals || state.driving || state.sequencer.has_batch())
    }

    pub(crate) fn is_here(&self, rank: u32) -> bool {
        self.spanned(&[rank]).is_none()
    }

    /// The processes, if any of `ranks` is another's.
    fn spanned(&self, ranks: &[u32]) -> Option<&Processes> {
        (self.processes.as_deref()).filter(|processes| processes.spans(ranks))
    }

    /// The loop of the group's own thread.
    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            let is_due = |(at, ..): &mut (Instant, _, _)| *at <= Instant::now();
            if let Some((_, alarm, call)) = state.watched.pop_front_if(is_due) {
                if let Some(completion) = call.upgrade().filter(|call| !call.is_done())
                    && let Some((next, patience)) = self.ring(&mut state, alarm, &completion)
                {
                    state.watch(call, next, patience);
                }
            } else {
                self.linger(&mut state);
                if self.drive(&mut state, false) || self.trim(&mut state) {
                    continue;
                }
                let alarm = state.watched.front().map(|&(at, ..)| at);
                match alarm.into_iter().chain(state.trim_at).min() {
                    _ if state.closing && state.is_idle() => return,
                    Some(at) => drop(self.chores.wait_until(&mut state, at)),
                    None => self.chores.wait(&mut state),
                }
            }
        }
    }

    /// Lets a burst of small calls end, so that they run as one plan, unless a caller or another
    /// process is waiting. A thread that blocks on a call runs it without coming here.
    fn linger(&self, state: &mut Locked<'_>) {
        // Keyed calls come in numbers, so even one is taken for the start of a burst.
        let (start, mut seen) = (Instant::now(), usize::from(!state.sequencer.next_has_key()));
        while !(state.closing || state.is_urgent || state.remote.has_decision())
            && state.sequencer.burst() > seen
            && start.elapsed() < LONGEST_BURST
        {
            seen = state.sequencer.burst();
            state.is_lingering = true;
            self.chores.wait_for(state, BURST_GAP);
            state.is_lingering = false;
        }
    }

    /// Leaves the batches that no one drives to the group's thread.
    fn hand_over(&self, state: &State) {
        let has_work = state.sequencer.has_batch() || state.remote.has_decision();
        if !state.driving && !state.is_lingering && has_work {
            self.chores.notify_one();
        }
    }

    /// Runs one batch, or does what else the coordinator has decided, if there is anything and no
    /// other driver. Its decisions go first, since other processes wait for them.
    fn drive(&self, state: &mut Locked<'_>, is_awaited: bool) -> bool {
        if state.driving {
            return false;
        }
        let decision = state.remote.next_decision();
        let Some(decision) = decision.or_else(|| state.sequencer.next_batch().map(Decision::Run))
        else {
            return false;
        };
        state.is_urgent = false;
        let mut endings = Endings::new();
        match decision {
            Decision::Run(batch) => self.run(state, batch, is_awaited, &mut endings),
            Decision::Refuse(turn, refusal) => self.refuse(turn, refusal, &mut endings),
            Decision::End(error, cancels) => {
                self.end_posted(state, &error, &mut endings);
                match cancels {
                    true => self.cancel_here(state, error),
                    false => self.fail_here(state, error),
                }
            }
        }
        if state.closing {
            self.chores.notify_one();
        }
        self.announce(state, endings);
        true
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
        if let Err(error) = outcome {
            (turn.posts.iter()).for_each(|post| self.keep_unreported(&post.token, error));
        }
        let completions = (turn.posts.into_iter()).filter_map(|post| post.token.completion);
        endings.extend(completions.map(|completion| (completion, outcome.clone())));
    }

    fn keep_unreported(&self, work: &Work, error: &Error) {
        if let Some(call) = &work.completion {
            let member = &self.members[work.log.rank as usize];
            member.unreported.add(call, &work.outputs, error);
        }
    }

    fn recorder(&self) -> Option<&Recorder> {
        self.members[0].recorder.as_deref()
    }
}

impl State {
    /// Whether no batch is left to run. One that spans processes needs the line until it ends.
    fn is_idle(&self) -> bool {
        !self.sequencer.has_batch() && self.remote.is_idle() && !self.is_using_line
    }
}
