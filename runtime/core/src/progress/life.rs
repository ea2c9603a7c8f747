//! How a group's runtime and its threads begin and end.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use allfold_plan::{Algorithm, Preferences, Schedule, Sequencer, Teams};

use super::background::Background;
use super::deadlines::Alarm;
use super::remote::Remote;
use super::runs::RunLog;
use super::{Locked, Runtime, State};
use crate::base::callbacks::{self, Duty};
use crate::base::delays::Delays;
use crate::base::sync::thread::{self, JoinHandle};
use crate::base::sync::{AtomicBool, Condvar, Mutex};
use crate::device::links::Topology;
use crate::executor::Executor;
use crate::memory::member::Member;
use crate::transport::{Ask, Processes};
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
    ) -> Result<Arc<Self>> {
        // The ring's order depends on where an element lies, which fusion would change.
        let fuses = preferences.algorithm != Some(Algorithm::Ring);
        let state = State {
            sequencer: match processes {
                Some(processes) => Sequencer::default().within_process(processes.network.here),
                None => Sequencer::default(),
            },
            schedule: Schedule::new(members.len(), fuses),
            remote: Remote::default(),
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
            executor: Executor::new(members.clone(), &topology, processes, preferences),
            members,
            topology,
            processes: processes.cloned(),
            timeout,
            state: Mutex::new(state),
            progress: Condvar::new(),
            chores: Condvar::new(),
            aborted: AtomicBool::new(false),
            delays: seed.map(|seed| Delays::new(seed, u32::MAX)),
            this: this.clone(),
        });
        runtime.add_thread(&mut runtime.state.lock().background)?;
        if let Some(processes) = processes {
            processes.line().listen(Box::new(runtime.clone()));
        }
        Ok(runtime)
    }

    /// Lets matched calls finish and fails the rest. Calls that span processes get until their
    /// deadline, since those drop their groups at different times.
    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        state.closing = true;
        let why = "the group was dropped before every rank had made the call";
        self.fail_here(&mut state, Error::new(ErrorKind::Aborted, why));
        if let Some(processes) = &self.processes {
            processes.ask(Ask::Quit);
            for call in Vec::from_iter(state.remote.completions().map(Arc::downgrade)) {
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
        while may_join && let Some(thread) = state.background.threads.pop() {
            let _ = Locked::unlocked(&mut state, || thread.join());
        }
        drop(state);
        self.recorder().inspect(|recorder| recorder.finish());
    }
}
