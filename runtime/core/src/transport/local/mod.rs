//! The processes of one machine, and the memory that they share.
//!
//! Each has one anonymous file, which the others get when they [meet](rendezvous). It begins with
//! an inbox, which has a [ring] for each sender, and the rest is a [heap] of pages that it lends.

mod heap;
mod rendezvous;
mod ring;
#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
mod system;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;

pub(crate) use self::heap::{Heap, Region};
pub(super) use self::rendezvous::Claim;
use self::ring::{Inbox, Reader, Writer};
use self::system::Handle;
pub(super) use self::system::{forks, machine_id};
use super::job::Job;
use super::{Arrival, Transport};
use crate::base::backoff::{Pace, watch};
use crate::device::backend::{Export, Pages};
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
            true,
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
                inbox: Arc::new(Inbox::new(heap::map(
                    &memory,
                    0,
                    Inbox::bytes(count),
                    true,
                )?)),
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

    fn answer_bell(&self) -> parking_lot::MutexGuard<'_, HashMap<[u64; 2], Handle>> {
        let mut handles = self.handles.lock();
        while let Some(arrival) = system::answer(&self.ear) {
            handles.extend(arrival);
        }
        handles
    }

    /// Gives exported memory to a neighbour, which can then [take](Self::take_export) it by `id`.
    pub(super) fn pass_export(&self, to: usize, id: u64, export: &Export) -> Result<()> {
        let (bell, label) = (&self.all[to].bell, [self.here as u64, id]);
        let pass = || system::pass(bell, label, system::handle_of(export));
        let passed = watch(Pace::Long, Instant::now() + PATIENCE, pass);
        match passed.map_err(failed("pass device memory to another process"))? {
            true => Ok(()),
            false => Err(Error::new(
                ErrorKind::Timeout,
                "another process takes no device memory",
            )),
        }
    }

    pub(super) fn take_export(&self, from: usize, id: u64, shape: ExportShape) -> Result<Export> {
        let handle = self.answer_bell().remove(&[from as u64, id]);
        // Some of those rings may have been for the line's thread.
        self.wake_self();
        let why = "another process's device memory did not arrive; `ulimit -n` may be too low";
        Ok(system::export_of(
            handle.ok_or_else(|| Error::device(why))?,
            shape,
        ))
    }

    /// Pages that a neighbour has lent. A driver imports only those that `is_writable`.
    pub(super) fn map(
        &self,
        from: usize,
        offset: u64,
        bytes: u64,
        is_writable: bool,
    ) -> Result<Pages> {
        heap::map(&self.all[from].memory, offset, bytes, is_writable)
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

/// All of an [`Export`] but its handle.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct ExportShape {
    pub(crate) bytes: u64,
    allocation_bytes: u64,
    memory_type: u32,
}

impl ExportShape {
    pub(crate) fn of(export: &Export) -> Self {
        system::shape_of(export)
    }
}

/// This process's ends of the rings.
pub(super) struct Rings {
    neighbours: Arc<Neighbours>,
    writers: Vec<Writer>,
    /// `None` for this process, and for one that has departed.
    readers: Vec<Option<Reader>>,
    /// The sender whose turn it is.
    next: usize,
}

impl Rings {
    pub(super) fn new(neighbours: Arc<Neighbours>) -> Self {
        let (here, all) = (neighbours.here, &neighbours.all);
        let reader = |from| (from != here).then(|| Reader::new(all[here].inbox.clone(), from));
        Self {
            writers: Vec::from_iter(all.iter().map(|it| Writer::new(it.inbox.clone(), here))),
            readers: (0..all.len()).map(reader).collect(),
            next: 0,
            neighbours,
        }
    }

    pub(super) fn has_room(&mut self, to: usize, bytes: usize) -> bool {
        !self.writers[to].is_backed_up() && self.writers[to].has_room(bytes)
    }

    /// Writes what did not fit before, and says whether some is still left.
    pub(super) fn flush(&mut self) -> bool {
        let mut is_left = false;
        for (to, writer) in self.writers.iter_mut().enumerate() {
            if self.readers[to].is_none() {
                writer.discard();
            } else if writer.flush() {
                self.neighbours.wake(to);
            }
            is_left |= writer.is_backed_up();
        }
        is_left
    }
}

impl Transport for Rings {
    fn process(&self) -> usize {
        self.neighbours.here
    }

    fn processes(&self) -> usize {
        self.writers.len()
    }

    fn send(&mut self, to: usize, parts: &[&[u8]]) -> Result<()> {
        let (writer, neighbours) = (&mut self.writers[to], &self.neighbours);
        if self.readers[to].is_none() {
            return Ok(());
        }
        let was_backed_up = writer.is_backed_up();
        writer.write(parts);
        fence(Ordering::SeqCst);
        if writer.is_backed_up() && !was_backed_up {
            neighbours.wake(to);
            neighbours.wake_self();
        } else if neighbours.all[to]
            .inbox
            .wants_bell()
            .load(Ordering::Relaxed)
            != 0
        {
            neighbours.wake(to);
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<Arrival>> {
        for from in (self.next..self.readers.len()).chain(0..self.next) {
            let Some(reader) = &mut self.readers[from] else {
                continue;
            };
            // What a process wrote before it went is read first.
            let neighbour = &self.neighbours.all[from];
            let has_gone = neighbour.has_ended.load(Ordering::Acquire)
                || neighbour.inbox.is_closed().load(Ordering::Acquire) != 0;
            let damaged = |why| {
                let why =
                    format_args!("a process of this machine has sent a damaged message: {why}");
                Error::new(ErrorKind::RankLost, why)
            };
            if let Some(message) = reader.read().map_err(damaged)? {
                self.next = from + 1;
                return Ok(Some(Arrival::Message(from, message)));
            }
            if has_gone {
                self.readers[from] = None;
                return Ok(Some(Arrival::Departure(from)));
            }
        }
        Ok(None)
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        let is_flushed = || Ok::<_, ()>(!self.flush());
        let _ = watch(Pace::Submit, Instant::now() + PATIENCE, is_flushed);
        self.neighbours
            .own()
            .is_closed()
            .store(1, Ordering::Release);
        (0..self.writers.len()).for_each(|to| self.neighbours.wake(to));
    }
}
