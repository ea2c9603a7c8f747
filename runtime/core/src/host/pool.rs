//! The process-wide workers that help with large work.
//!
//! A caller offers its job to some workers and starts on it at once. Whoever is awake claims
//! blocks, so a worker that is slow to wake, busy with another caller's job or lost in a `fork`
//! holds nobody up. Workers run nothing but blocks, which never wait.

use std::num::NonZero;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use std::{hint, mem, process, thread};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::{Condvar, Mutex};

/// Fewer threads than this fill the memory bus of a workstation.
const MAX_THREADS: usize = 16;

/// How many offers a busy worker holds. A caller does without a worker that has this many.
const MAX_OFFERS: usize = 16;

/// How long a thread polls before it sleeps: about what falling asleep and being woken costs.
const POLL: Duration = Duration::from_micros(50);

static THREADS: LazyLock<usize> = LazyLock::new(|| {
    thread::available_parallelism()
        .map_or(1, NonZero::get)
        .min(MAX_THREADS)
});

static POOL: LazyLock<Pool> = LazyLock::new(|| Pool::start(*THREADS - 1));

/// How many threads share a large job, the caller included. Asking starts none.
pub(super) fn threads() -> usize {
    LazyLock::get(&POOL).map_or(*THREADS, |pool| pool.workers.len() + 1)
}

/// The process's pool, which the first call starts.
pub(super) fn shared() -> &'static Pool {
    &POOL
}

/// Threads that end when this is dropped.
pub(super) struct Pool {
    workers: Vec<Worker>,
    last_job_end: Mutex<Option<Instant>>,
}

struct Worker {
    offers: Sender<Arc<Job>>,
    /// A hint: if it is stale, a caller pays for a wake-up or goes without help.
    awake: Arc<AtomicBool>,
}

/// How many threads a job has use for, the caller included.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    /// If they are awake.
    pub(super) awake: usize,
    /// Even if they have to be woken, which costs the caller a system call each.
    pub(super) woken: usize,
}

impl Pool {
    /// Starts as many of `workers` threads as the system allows.
    pub(super) fn start(workers: usize) -> Self {
        let spawn = |number| {
            let (offers, received) = crossbeam_channel::bounded(MAX_OFFERS);
            let awake = Arc::new(AtomicBool::new(false));
            let flag = Arc::clone(&awake);
            thread::Builder::new()
                .name(format!("allfold-host-{number}"))
                .spawn(move || serve(&received, &flag, number))
                .ok()?;
            Some(Worker { offers, awake })
        };
        Self {
            workers: (1..=workers).map_while(spawn).collect(),
            last_job_end: Mutex::new(None),
        }
    }

    /// Calls `work` once with each of `0..blocks`, and returns when all those calls have.
    ///
    /// # Safety
    ///
    /// `work` may run on several threads at once, given different blocks.
    pub(super) unsafe fn run(&self, blocks: usize, demand: Demand, work: &dyn Fn(usize)) {
        match self.threads(demand).min(blocks) {
            0 | 1 => (0..blocks).for_each(work),
            // SAFETY: the contract is this function's own.
            threads => unsafe { self.share(blocks, threads, work) },
        }
        if let Some(mut end) = self.last_job_end.try_lock() {
            *end = Some(Instant::now());
        }
    }

    /// How many threads to spread a job over.
    fn threads(&self, demand: Demand) -> usize {
        let awake = self
            .workers
            .iter()
            .take_while(|worker| worker.awake.load(Ordering::Relaxed))
            .count();
        // A worker that is woken during a burst of jobs stays up for the rest, so one more is
        // worth its wake-up even for a job that would not repay it alone.
        let last_job_end = self.last_job_end.try_lock().and_then(|end| *end);
        let in_burst = last_job_end.is_some_and(|end| end.elapsed() < POLL);
        let cheap = demand.awake.min(1 + awake + usize::from(in_burst));
        cheap.max(demand.woken).min(1 + self.workers.len())
    }

    /// # Safety
    ///
    /// As for [`Self::run`].
    unsafe fn share(&self, blocks: usize, threads: usize, work: &dyn Fn(usize)) {
        let job = Arc::new(Job {
            // SAFETY: only the lifetime changes, and `Job::work` says when the pointer is used.
            work: unsafe { mem::transmute::<&dyn Fn(usize), *const dyn Fn(usize)>(work) },
            shares: (0..threads)
                .map(|number| Share {
                    next: AtomicUsize::new(blocks * number / threads),
                    end: blocks * (number + 1) / threads,
                })
                .collect(),
            unfinished: AtomicUsize::new(blocks),
            sleep: Mutex::new(()),
            finished: Condvar::new(),
        });
        for worker in &self.workers[..threads - 1] {
            // If the offer is refused, the others take that worker's share.
            let _ = worker.offers.try_send(Arc::clone(&job));
        }
        job.take_part(0);
        job.wait();
    }
}

fn serve(offers: &Receiver<Arc<Job>>, awake: &AtomicBool, number: usize) {
    while let Ok(job) = offers.recv() {
        awake.store(true, Ordering::Relaxed);
        job.take_part(number);
        drop(job);
        // The chunks of a message come in quick succession. Yielding leaves the core to any
        // thread that has work for it.
        if !poll(thread::yield_now, || !offers.is_empty()) {
            awake.store(false, Ordering::Relaxed);
        }
    }
}

/// Waits up to [`POLL`] for `ready`.
fn poll(pause: fn(), ready: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !ready() {
        if start.elapsed() > POLL {
            return false;
        }
        pause();
    }
    true
}

/// The blocks that one thread starts with. Each thread then reads memory in one run, and finds it
/// in its own cache when a call is repeated.
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: usize,
}

struct Job {
    /// Borrowed from the caller, which stays until `unfinished` is zero. A late worker may hold the
    /// job for longer, so only a thread with a claimed block follows the pointer.
    work: *const dyn Fn(usize),
    shares: Box<[Share]>,
    unfinished: AtomicUsize,
    sleep: Mutex<()>,
    finished: Condvar,
}

// SAFETY: `work` is the one field in question, and `Pool::run` demands that any thread may call it.
unsafe impl Send for Job {}
// SAFETY: as above; the calls that run at once have different blocks.
unsafe impl Sync for Job {}

impl Job {
    /// Runs blocks until none is left to claim, those of its own share first.
    fn take_part(&self, number: usize) {
        let (others, own_first) = self.shares.split_at(number);
        let mut done = 0;
        for share in own_first.iter().chain(others) {
            loop {
                let block = share.next.fetch_add(1, Ordering::Relaxed);
                if block >= share.end {
                    break;
                }
                // SAFETY: this block counts as unfinished, so the caller still lends the closure.
                let work = unsafe { &*self.work };
                // Unwinding would hang the caller, or free memory that other threads still use.
                if panic::catch_unwind(AssertUnwindSafe(|| work(block))).is_err() {
                    process::abort();
                }
                done += 1;
            }
        }
        if done > 0 && self.unfinished.fetch_sub(done, Ordering::Release) == done {
            // The caller holds the lock from its last look until it sleeps.
            drop(self.sleep.lock());
            self.finished.notify_one();
        }
    }

    fn wait(&self) {
        let is_finished = || self.unfinished.load(Ordering::Acquire) == 0;
        // A yield could give away a whole time slice to wait for the rest of one block.
        if !poll(hint::spin_loop, is_finished) {
            self.finished
                .wait_while(&mut self.sleep.lock(), |()| !is_finished());
        }
    }
}
