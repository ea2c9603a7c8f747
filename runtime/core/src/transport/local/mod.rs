//! The processes of one machine, and the memory that they share.
//!
//! Each has one anonymous file, which the others get when they [meet](rendezvous). It begins with
//! an inbox, which has a [ring] for each sender, and the rest is a [heap] of pages that it lends.

mod exports;
mod heap;
mod rendezvous;
mod ring;
mod rings;
#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
mod system;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;

pub(crate) use self::exports::ExportShape;
pub(crate) use self::heap::{Heap, Region};
pub(super) use self::rendezvous::Claim;
use self::ring::Inbox;
pub(super) use self::rings::Rings;
use self::system::Handle;
pub(super) use self::system::{forks, machine_id};
use super::job::Job;
use crate::device::backend::Pages;
use crate::{Error, ErrorKind, Result};

/// How long a process gets to take what can't wait in a queue any longer.
const PATIENCE: Duration = Duration::from_secs(1);

/// One process of this machine, which may be this one.
struct Neighbour {
    memory: Handle,
    inbox: Arc<Inbox>,
    /// Wakes its thread, and takes handles to it.
    bell: Handle,
    /// It becomes ready when the process ends, whatever children that has.
    life: Handle,
    has_ended: AtomicBool,
}

/// Numbered among themselves.
pub(super) struct Neighbours {
    here: usize,
    all: Vec<Neighbour>,
    /// Where this process's own bell rings.
    ear: Handle,
    /// The handles that have come by it, by their senders and numbers.
    handles: Mutex<HashMap<[u64; 2], Handle>>,
    pub(super) heap: Arc<Heap>,
    _closing: Closing,
    /// Whether they have fewer cores than one each.
    pub(super) are_crowded: bool,
}

fn failed(what: &str) -> impl FnOnce(std::io::Error) -> Error {
    move |error| {
        let kind = match system::is_shortage(&error) {
            true => ErrorKind::OutOfMemory,
            false => ErrorKind::Config,
        };
        Error::new(kind, format_args!("could not {what}: {error}"))
    }
}

impl Neighbours {
    /// Waits for the other processes of `job`.
    pub(super) fn meet(job: &Job, timeout: Duration) -> Result<Arc<Self>> {
        let count = job.processes as usize;
        let heap = Heap::new(Inbox::bytes(count))?;
        // The others may get its handles although the meeting then fails here.
        let closing = Closing(Inbox::new(heap::map(
            heap.memory(),
            0,
            Inbox::bytes(count),
        )?));
        let [bell, ear] = system::bell().map_err(failed("make a socket"))?;
        let life = system::life().map_err(failed("get a handle on this process"))?;
        let cores = system::cores();
        let guests = rendezvous::meet(job, &cores, [heap.memory(), &bell, &life], timeout)?;
        let mut all_cores = Vec::from_iter(guests.iter().flat_map(|it| it.cores.iter().copied()));
        all_cores.sort_unstable();
        all_cores.dedup();
        let rivals = (guests.iter()).filter(|it| it.cores.iter().any(|core| cores.contains(core)));
        crate::host::share_cores(rivals.count());
        let neighbour = |guest: rendezvous::Guest| {
            let [memory, bell, life] = guest.handles;
            Ok(Neighbour {
                inbox: Arc::new(Inbox::new(heap::map(&memory, 0, Inbox::bytes(count))?)),
                has_ended: AtomicBool::new(false),
                memory,
                bell,
                life,
            })
        };
        Ok(Arc::new(Self {
            here: job.process as usize,
            all: guests.into_iter().map(neighbour).collect::<Result<_>>()?,
            handles: Mutex::default(),
            are_crowded: all_cores.len() < count,
            _closing: closing,
            ear,
            heap,
        }))
    }

    fn own(&self) -> &Inbox {
        &self.all[self.here].inbox
    }

    /// Whether a ring has bytes to read.
    pub(super) fn has_mail(&self) -> bool {
        (0..self.all.len()).any(|from| self.own().is_filled(from))
    }

    /// Has the others ring the bell for each message, or stop that.
    pub(super) fn want_bell(&self, is_wanted: bool) {
        self.own()
            .wants_bell()
            .store(is_wanted.into(), Ordering::Relaxed);
        // With the fence in `send`: either a sender sees this, or we see its message.
        fence(Ordering::SeqCst);
    }

    pub(super) fn wake(&self, neighbour: usize) {
        system::ring(&self.all[neighbour].bell);
    }

    pub(super) fn wake_self(&self) {
        self.wake(self.here);
    }

    /// Sleeps until the bell rings, a process ends or the `nap` is over.
    pub(super) fn sleep(&self, nap: Option<Duration>) {
        let alive = Vec::from_iter(
            self.all
                .iter()
                .filter(|it| !it.has_ended.load(Ordering::Relaxed)),
        );
        let lives = Vec::from_iter(alive.iter().map(|it| &it.life));
        for ended in system::sleep(&self.ear, &lives, nap) {
            alive[ended].has_ended.store(true, Ordering::Release);
        }
        drop(self.answer_bell());
    }

    pub(super) fn map(&self, from: usize, offset: u64, bytes: u64) -> Result<Pages> {
        heap::map(&self.all[from].memory, offset, bytes)
    }

    /// Says that what this process has lent in the group of this `generation` may change from now on.
    pub(super) fn withdraw(&self, generation: u32) {
        self.own()
            .withdrawn()
            .fetch_max(u64::from(generation) + 1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Whether that may have happened to anything that has been read so far.
    pub(super) fn has_any_withdrawn(&self, generation: u32) -> bool {
        fence(Ordering::Acquire);
        (self.all.iter()).any(|it| it.inbox.withdrawn().load(Ordering::Relaxed) > generation.into())
    }

    pub(super) fn has_ended(&self, neighbour: usize) -> bool {
        self.all[neighbour].has_ended.load(Ordering::Acquire)
    }

    /// Frees the heaps of those that have ended, which their handles here would otherwise keep.
    pub(super) fn free_the_dead(&self) {
        let start = heap::span(Inbox::bytes(self.all.len()));
        for dead in self
            .all
            .iter()
            .filter(|it| it.has_ended.load(Ordering::Acquire))
        {
            let end = system::lasting_len(&dead.memory).unwrap_or(start);
            system::free(&dead.memory, start, end.saturating_sub(start));
        }
    }
}

/// Tells the others that this process has sent its last message, when it is dropped.
struct Closing(Inbox);

impl Drop for Closing {
    fn drop(&mut self) {
        self.0.is_closed().store(1, Ordering::Release);
    }
}
