//! Runs batches of matched calls, and never waits.
//!
//! A running batch is an [`Execution`], which does what can be done now and says what it waits for.
//! Any number may run at once, as long as no two have a rank in common.

mod arena;
mod cache;
mod direct;
mod eager;
mod early_loans;
mod execution;
mod job;
mod lanes;
mod log;
mod marker;
mod messages;
mod planes;
mod planning;
mod point;
mod regions;
mod relay;
mod steps;
mod stores;
mod unplanned;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use allfold_plan::{Machine, Preferences};
use allfold_trace::write::Step;
use parking_lot::Mutex;

use self::arena::Arenas;
use self::cache::Cache;
pub(crate) use self::execution::{Execution, Failure, Next};
pub(crate) use self::marker::submit_early as submit_early_marker;
pub(crate) use self::point::Point;
use self::regions::Mapped;
use self::stores::Stores;
use self::unplanned::Shortcuts;
use crate::Link;
use crate::device::links::{Losses, Topology};
use crate::memory::member::Member;
use crate::record::Recorder;
use crate::transport::Processes;

/// What all executions of a group share.
pub(crate) struct Executor {
    members: Vec<Arc<Member>>,
    processes: Option<Arc<Processes>>,
    /// Whether every byte must cross the link that the user named.
    link_is_forced: bool,
    losses: Losses,
    pub(crate) arenas: Arenas,
    cache: Mutex<Cache>,
    mapped: Mapped,
    shortcuts: Shortcuts,
    stores: Mutex<Stores>,
    /// The id that the next step has in a trace.
    next_step: AtomicU64,
}

impl Executor {
    /// The steps in its trace are numbered from `first_number` on.
    pub(crate) fn new(
        members: Vec<Arc<Member>>,
        topology: &Topology,
        processes: Option<&Arc<Processes>>,
        preferences: Preferences,
        first_number: u64,
    ) -> Self {
        Self {
            arenas: Arenas::new(&members, processes.and_then(|it| it.heap())),
            mapped: Mapped::default(),
            stores: Mutex::default(),
            shortcuts: Shortcuts::new(&members, &topology.machine, preferences),
            members,
            link_is_forced: topology.forced != Link::Auto,
            losses: topology.losses.clone(),
            cache: Mutex::new(Cache::new(topology.machine.clone(), preferences)),
            next_step: (Step::first_id(processes.map_or(0, |it| it.network.here)) + first_number)
                .into(),
            processes: processes.cloned(),
        }
    }

    /// Plans the later batches with `preferences`.
    pub(crate) fn prefer(&self, preferences: Preferences) {
        let mut cache = self.cache.lock();
        *cache = Cache::new(Machine::clone(&cache.machine), preferences);
    }

    fn member(&self, rank: u32) -> &Member {
        &self.members[rank as usize]
    }

    /// The other processes, for a batch that has messages.
    fn processes(&self) -> &Processes {
        (self.processes.as_deref()).expect("only a group of several processes has messages")
    }

    fn recorder(&self) -> Option<&Recorder> {
        self.members[0].recorder.as_deref()
    }
}
