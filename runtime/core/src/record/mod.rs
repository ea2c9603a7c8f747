//! Records a group's work for the profiler.
//!
//! The threads that work only append to a bounded list. Threads of the recorder's own wake a few
//! times a second, read the devices' timestamps, and write the file.

mod calibration;
mod counters;
mod destination;
mod ongoing;
mod queue;
mod scope;
mod stamps;
mod steps;
mod writer;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::{Instant, SystemTime};

use allfold_trace::write::{Compute, Event, Header, Rank, Writer};
use parking_lot::{Condvar, Mutex};

pub(crate) use self::counters::CountedBytes;
use self::counters::Overhead;
pub(crate) use self::destination::Destination;
pub(crate) use self::ongoing::Matcher;
use self::ongoing::Ongoing;
use self::queue::{PATIENCE, Queue};
pub use self::scope::Scope;
use self::stamps::StampPool;
pub(crate) use self::stamps::Stamps;
pub(crate) use self::steps::{PassLog, Stamping};
use crate::base::error::no_thread;
use crate::base::exit::{Finish, finish_at_exit};
use crate::device::backend::Device;
use crate::transport::Processes;
use crate::{DeviceInfo, Error, Result};

/// The most events that wait to be written, some 30 MiB at worst. Beyond it they are dropped.
const MAX_EVENTS: usize = 128 << 10;
/// So many are written without waiting for the timer.
const HURRY_EVENTS: usize = MAX_EVENTS / 4;

pub(crate) struct Recorder {
    origin: Instant,
    process_id: u32,
    /// Of each rank that is a device.
    queues: Vec<Option<Arc<Queue>>>,
    /// The timestamps of each rank's device, where it has them.
    pools: Vec<Option<Arc<StampPool>>>,
    ongoing: Mutex<Ongoing>,
    buffer_bytes: Vec<Mutex<u64>>,
    overhead: Overhead,
    backlog: Mutex<Backlog>,
    filling: Condvar,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Backlog {
    messages: Vec<Message>,
    /// The events in `messages`.
    fresh: usize,
    /// Those, and the events that are taken but not yet written.
    events: usize,
    dropped: u64,
    closed: bool,
}

enum Message {
    Event(Event),
    Pass(Box<PassLog>),
    /// The user's work between two timestamps.
    Stamped(Compute, Stamps),
}

impl Message {
    fn events(&self) -> usize {
        match self {
            Self::Pass(log) => log.events(),
            Self::Event(_) | Self::Stamped(..) => 1,
        }
    }

    fn has_stamps(&self) -> bool {
        match self {
            Self::Event(_) => false,
            Self::Pass(log) => log.stamps().next().is_some(),
            Self::Stamped(..) => true,
        }
    }
}

/// A group in a `static` is never dropped, nor is any at `exit`.
impl Finish for Recorder {
    fn finish(&self) {
        if !self.backlog.lock().closed {
            Recorder::finish(self);
        }
    }
}

impl Recorder {
    /// Creates the file, and starts the thread that writes it.
    pub(crate) fn start(
        destination: &Destination,
        opened: &[(DeviceInfo, Option<Arc<dyn Device>>)],
        processes: Option<&Processes>,
    ) -> Result<Arc<Self>> {
        let (origin, since_1970) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed());
        let rank = |(index, (info, _)): (u32, &(DeviceInfo, _))| Rank {
            index,
            name: info.name.clone(),
            backend: info.backend.to_owned(),
        };
        let mut header = Header {
            group: RandomState::new().hash_one(origin),
            process: 0,
            machine: None,
            origin_unix_ns: since_1970.unwrap_or_default().as_nanos() as u64,
            ranks: (0..).zip(opened).map(rank).collect(),
        };
        if let Some(processes) = processes {
            let (network, timebase) = (&processes.network, processes.timebase);
            (header.group, header.process) = (timebase.group, network.here);
            header.machine = Some(network.peers[network.here as usize].machine);
            header.origin_unix_ns = header.origin_unix_ns.saturating_add_signed(timebase.lag_ns);
            header.ranks.retain(|rank| network.is_here(rank.index));
        }
        let (path, file) = destination.next_file(processes);
        let file = file.and_then(|file| Writer::new(file, &path, &header));
        let file = file.map_err(|error| {
            Error::config(format_args!(
                "could not create the trace {}: {error}",
                path.display()
            ))
        })?;
        let queues = opened
            .iter()
            .map(|(_, device)| device.as_ref().map(Queue::new));
        let queues: Vec<_> = queues.collect();
        let pool = |(rank, queue): (u32, &Option<Arc<Queue>>)| {
            StampPool::new(rank, queue.as_ref()?, origin)
        };
        let recorder = Arc::new(Self {
            origin,
            pools: (0..).zip(&queues).map(pool).collect(),
            queues,
            process_id: std::process::id(),
            ongoing: Mutex::new(Ongoing::new(opened.len())),
            buffer_bytes: opened.iter().map(|_| Mutex::default()).collect(),
            overhead: Overhead::default(),
            backlog: Mutex::default(),
            filling: Condvar::new(),
            thread: Mutex::default(),
        });
        let shared = recorder.clone();
        let thread = writer::thread().spawn(move || writer::serve(&shared, file, &path));
        *recorder.thread.lock() = Some(thread.map_err(no_thread)?);
        finish_at_exit(Arc::<Self>::downgrade(&recorder));
        Ok(recorder)
    }

    /// Writes what is left and closes the file. Later events are ignored.
    pub(crate) fn finish(&self) {
        let until = Instant::now() + PATIENCE;
        for (queue, pool) in self.queues.iter().zip(&self.pools) {
            if let Some(queue) = queue {
                queue.close(until, pool.as_ref().is_some_and(|pool| pool.has_lent()));
            }
        }
        self.queues.iter().flatten().for_each(|queue| queue.drain());
        self.backlog.lock().closed = true;
        self.filling.notify_one();
        // The recorder's threads run the user's callbacks, which can hold the group's last handle.
        if let Some(thread) = self.thread.lock().take().filter(|_| !writer::is_current()) {
            let _ = thread.join();
        }
    }

    pub(crate) fn now_ns(&self) -> u64 {
        self.origin.elapsed().as_nanos() as u64
    }

    pub(crate) fn ns_at(&self, at: Instant) -> u64 {
        at.duration_since(self.origin).as_nanos() as u64
    }

    /// `count` of the timestamps of `rank`'s device, if it has that many to spare.
    pub(crate) fn stamps(&self, rank: u32, count: usize) -> Option<Stamps> {
        let stamps = self.pools[rank as usize].as_ref()?.take(count)?;
        if (self.queues[rank as usize].as_ref()?.device.traits()).on_host_cores {
            (self.overhead.software_timestamps).fetch_add(count as u64, Ordering::Relaxed);
        }
        Some(stamps)
    }

    pub(crate) fn event(&self, event: Event) {
        self.push(Message::Event(event));
    }

    pub(crate) fn pass(&self, log: PassLog) {
        self.push(Message::Pass(Box::new(log)));
    }

    /// Records work of the user's that has been submitted between its two `stamps`.
    pub(crate) fn compute(&self, compute: Compute, stamps: Option<Stamps>) {
        match stamps {
            Some(stamps) => self.push(Message::Stamped(compute, stamps)),
            None => self.event(Event::Compute(compute)),
        }
    }

    fn collect_scopes(&self) {
        for queue in self.queues.iter().flatten() {
            queue.collect_scopes();
        }
    }

    fn push(&self, message: Message) {
        let events = message.events();
        let mut backlog = self.backlog.lock();
        if backlog.closed || backlog.events + events > MAX_EVENTS {
            backlog.dropped += events as u64;
            return;
        }
        backlog.events += events;
        backlog.fresh += events;
        backlog.messages.push(message);
        // Waking a thread costs more than recording a call, so it is left to its timer if it can be.
        if backlog.fresh > HURRY_EVENTS {
            self.filling.notify_one();
        }
    }
}
