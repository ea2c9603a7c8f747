//! How a group's runtime and its threads begin and end.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::Duration;

use allfold_plan::{Algorithm, Preferences, Schedule, Sequencer, Team, Teams};

use super::background::Background;
use super::deadlines::Alarm;
use super::remote::Remote;
use super::runs::RunLog;
use super::tally::Tally;
use super::{Endings, Locked, Runtime, State};
use crate::base::backoff::{Pace, watch};
use crate::base::callbacks::{self, Duty};
use crate::base::delays::Delays;
use crate::base::interrupt;
use crate::base::sync::thread::{self, JoinHandle};
use crate::base::sync::{AtomicBool, Condvar, Mutex};
use crate::device::links::{Topology, prove_alive};
use crate::executor::Executor;
use crate::memory::member::Member;
use crate::transport::{Letter, Processes, Survival};
use crate::{Error, ErrorKind, Result};

impl Runtime {
    /// `seed` is that of a group for tests.
    pub(crate) fn start(
        members: Vec<Arc<Member>>,
        topology: Topology,
        processes: Option<&Arc<Processes>>,
        preferences: Preferences,
        timeout: Duration,
        seed: Option<u64>,
        generation: u32,
    ) -> Result<Arc<Self>> {
        // All generations share one trace.
        let first_number = u64::from(generation % 32) << 34;
        // The ring's order depends on where an element lies, which fusion would change.
        let fuses = preferences.algorithm != Some(Algorithm::Ring);
        let state = State {
            sequencer: Sequencer::default()
                .within_process(processes.map(|it| it.network.here), first_number),
            schedule: Schedule::new(members.len(), fuses),
            remote: processes.map(|it| Remote::new(it.clone(), fuses, first_number)),
            endings: Endings::new(),
            background: Background::default(),
            failure: None,
            runs: RunLog::default(),
            watched: VecDeque::new(),
            warned_of: Weak::new(),
            teams: Teams::default(),
            trim_at: None,
            closing: false,
        };
        let runtime = Arc::new_cyclic(|this| Self {
            executor: Executor::new(
                members.clone(),
                &topology,
                processes,
                preferences,
                first_number,
            ),
            members,
            topology,
            processes: processes.cloned(),
            timeout,
            state: Mutex::new(state),
            progress: Condvar::new(),
            chores: Condvar::new(),
            aborted: AtomicBool::new(false),
            readings: AtomicU64::new(0),
            tally: Tally::default(),
            generation,
            delays: seed.map(|seed| Delays::new(seed, u32::MAX)),
            this: this.clone(),
        });
        if let Some(recorder) = runtime.recorder() {
            recorder.set_matcher(runtime.this.clone());
        }
        runtime.add_thread(&mut runtime.state.lock().background)?;
        if let Some(processes) = processes {
            processes.listen(Box::new(runtime.clone()));
        }
        Ok(runtime)
    }

    /// Lets matched calls finish and fails the rest. Calls that span processes get until their
    /// deadline, since those drop their groups at different times.
    pub(crate) fn close(&self, why: &str) {
        let mut state = self.state.lock();
        state.closing = true;
        self.fail_here(&mut state, Error::new(ErrorKind::Aborted, why));
        self.announce(&mut state);
        if let Some(remote) = &state.remote {
            remote.tell_all(Letter::Quit);
            for call in Vec::from_iter(remote.completions().map(Arc::downgrade)) {
                state.watch(call, Alarm::Deadline, self.timeout);
            }
        }
        self.guard_alarms(&mut state);
        self.chores.notify_all();
        // A guard or a callback of the user's can hold the last handle. The threads can't end what
        // is left while one of them is here, or while a batch is.
        let is_this = |it: &JoinHandle<()>| it.thread().id() == thread::current().id();
        let may_join = callbacks::duty() != Some(Duty::RunsBatch)
            && !state.background.threads.iter().any(is_this);
        // A join can't be interrupted.
        while let Some(due) = interrupt::due().filter(|_| may_join && state.background.alive > 0) {
            let have_ended = || Ok(self.state.lock().background.alive == 0);
            let wait = || watch(Pace::Brief, due, have_ended).and_then(|_| interrupt::check());
            if let Err(error) = Locked::unlocked(&mut state, wait) {
                self.interrupt(&mut state, error);
                break;
            }
        }
        while may_join && let Some(thread) = state.background.threads.pop() {
            let _ = Locked::unlocked(&mut state, || thread.join());
        }
    }

    /// Ends the group, and starts one of the ranks of `team` that are left in any process.
    pub(crate) fn shrink(
        &self,
        team: &Team,
        preferences: Preferences,
        seed: Option<u64>,
    ) -> Result<(Arc<Self>, Survival)> {
        self.check_owner()?;
        callbacks::may_block("shrink the group elsewhere")?;
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.closing, true) {
            return Err(Error::invalid(
                "the group has been shrunk already, or closed",
            ));
        }
        let why = "the group was shrunk";
        self.interrupt(&mut state, Error::new(ErrorKind::Aborted, why));
        drop(state);
        // Once its threads have ended, no batch runs and nothing reads its line.
        self.close(why);
        self.executor.release_dead_peers();
        // The others wait for this process's word for one timeout.
        let devices = self.members.iter().filter(|it| it.device.is_some()).count() as u32;
        let patience = self.timeout / (2 * devices + 1);
        let survives = |&rank: &u32| {
            let device = self.members[rank as usize].device.as_deref();
            self.is_here(rank) && device.is_none_or(|it| prove_alive(it, patience).is_ok())
        };
        let own = Survival {
            ranks: team.ranks.iter().copied().filter(survives).collect(),
            completed: self.tally.completed(),
        };
        let (processes, mut survival) = match &self.processes {
            Some(processes) => {
                let (next, all) = processes.shrink(own, self.timeout)?;
                (Some(Arc::new(next)), all)
            }
            None if own.ranks.is_empty() => {
                return Err(Error::new(ErrorKind::RankLost, "no rank has survived"));
            }
            None => (None, own),
        };
        self.members
            .iter()
            .for_each(|member| member.unreported.clear());
        survival.completed = self.tally.of_the_program(survival.completed);
        let (members, topology) = (self.members.clone(), self.topology.clone());
        let next = Self::start(
            members,
            topology,
            processes.as_ref(),
            preferences,
            self.timeout,
            seed,
            self.generation + 1,
        );
        Ok((next?, survival))
    }
}
