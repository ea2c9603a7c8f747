//! The life of a group's runtime and of its thread.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use allfold_plan::{Algorithm, Preferences, Sequencer};
use parking_lot::{Condvar, Mutex};

use super::callbacks::{self, Duty};
use super::deadlines::Alarm;
use super::remote::Remote;
use super::{Runtime, State, Teams};
use crate::delays::Delays;
use crate::executor::Executor;
use crate::links::Topology;
use crate::member::Member;
use crate::processes::{Ask, Processes};
use crate::{Builder, Error, ErrorKind, Result};

/// Keeps the group's thread running. Dropping it lets matched calls finish and fails the rest.
/// Calls that span processes get until their deadline, since those drop theirs at different times.
pub(crate) struct Handle {
    pub(crate) runtime: Arc<Runtime>,
    /// What the group was built from.
    pub(crate) builder: Builder,
    thread: Option<JoinHandle<()>>,
}

impl Handle {
    pub(crate) fn start(
        members: Vec<Arc<Member>>,
        topology: Topology,
        processes: Option<&Arc<Processes>>,
        preferences: Preferences,
        builder: Builder,
    ) -> Result<Self> {
        // The ring's order depends on where an element lies, which fusion would change.
        let fuses = preferences.algorithm != Some(Algorithm::Ring);
        let executor = Executor::new(members.clone(), &topology, processes, preferences);
        let sequencer = match processes {
            Some(processes) => Sequencer::new(fuses).within_process(processes.network.here),
            None => Sequencer::new(fuses),
        };
        let runtime = Arc::new(Runtime {
            members,
            topology,
            processes: processes.cloned(),
            timeout: builder.timeout,
            state: Mutex::new(State {
                sequencer,
                remote: Remote::default(),
                driving: false,
                is_using_line: false,
                is_lingering: false,
                is_urgent: false,
                failure: None,
                gone: Vec::new(),
                watched: VecDeque::new(),
                warned_of: Weak::new(),
                teams: Teams::default(),
                trim_at: None,
                closing: false,
            }),
            progress: Condvar::new(),
            chores: Condvar::new(),
            executor: Mutex::new(executor),
            aborted: AtomicBool::new(false),
            delays: builder.seed.map(|seed| Delays::new(seed, u32::MAX)),
        });
        let shared = runtime.clone();
        let thread = std::thread::Builder::new().name("allfold group".to_owned());
        let serve = move || {
            shared.serve();
            shared.processes.iter().for_each(|it| it.line().close());
        };
        let thread = thread.spawn(serve).map_err(no_thread)?;
        if let Some(processes) = processes {
            processes.line().listen(Box::new(runtime.clone()));
        }
        Ok(Self {
            runtime,
            builder,
            thread: Some(thread),
        })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let mut state = self.runtime.state.lock();
        state.closing = true;
        let why = "the group was dropped before every rank had made the call";
        (self.runtime).fail_here(&mut state, Error::new(ErrorKind::Aborted, why));
        if let Some(processes) = &self.runtime.processes {
            processes.ask(Ask::Quit);
            for call in Vec::from_iter(state.remote.completions().map(Arc::downgrade)) {
                state.watch(call, Alarm::Deadline, self.runtime.timeout);
            }
        }
        drop(state);
        self.runtime.chores.notify_one();
        // A guard of the user's can hold the last handle, and be dropped by that very thread.
        let is_other =
            |thread: &JoinHandle<()>| thread.thread().id() != std::thread::current().id();
        // So can a callback, and the thread can't run what is left until that has returned.
        let thread = self
            .thread
            .take()
            .filter(|_| callbacks::duty() != Some(Duty::RunsBatch));
        if let Some(thread) = thread.filter(is_other) {
            let _ = thread.join();
        }
        self.runtime
            .recorder()
            .inspect(|recorder| recorder.finish());
    }
}

pub(crate) fn no_thread(error: std::io::Error) -> Error {
    Error::new(
        ErrorKind::OutOfMemory,
        format_args!("could not start a thread: {error}"),
    )
}
