//! Takes the place of `sync.rs` under `--cfg loom`: the same names and methods, on loom's types.
//!
//! No timed wait ever times out, so a lost wake-up is a deadlock, which loom reports.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

pub(crate) use loom::sync::atomic::{AtomicBool, AtomicUsize};

/// Runs `model` in every order of its threads that has at most so many `preemptions`, or
/// `LOOM_MAX_PREEMPTIONS`.
pub(crate) fn check(preemptions: usize, model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    let orders = Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let count = orders.clone();
    builder.check(move || {
        count.fetch_add(1, Ordering::Relaxed);
        thread::STARTED.set(1);
        // The stack of loom's first thread is too small for the planner.
        thread::spawn(model);
    });
    println!("{orders:?} orders");
}

pub(crate) mod thread {
    use std::cell::Cell;
    use std::io;
    pub(crate) use std::thread::{available_parallelism, sleep};

    pub(crate) use loom::thread::{JoinHandle, current};

    std::thread_local! {
        /// How many threads the model has had. They all share one of the system's.
        pub(super) static STARTED: Cell<usize> = const { Cell::new(0) };
    }

    pub(crate) struct Builder(loom::thread::Builder);

    impl Builder {
        pub(crate) fn new() -> Self {
            Self(loom::thread::Builder::new().stack_size(1 << 16))
        }

        pub(crate) fn name(self, name: String) -> Self {
            Self(self.0.name(name))
        }

        /// Beyond loom's limit this fails, as it does on a system that has no more threads.
        pub(crate) fn spawn(
            self,
            work: impl FnOnce() + Send + 'static,
        ) -> io::Result<JoinHandle<()>> {
            match STARTED.replace(STARTED.get() + 1) < loom::MAX_THREADS {
                true => self.0.spawn(work),
                false => Err(io::ErrorKind::WouldBlock.into()),
            }
        }
    }

    pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
        Builder::new().spawn(work).unwrap()
    }

    /// Loom's own would rule out the orders in which the thread goes on at once.
    pub(crate) fn yield_now() {}
}

/// A thread's own `Cell`.
pub(crate) struct Local<T: 'static>(pub(crate) &'static loom::thread::LocalKey<Cell<T>>);

impl<T: Copy> Local<T> {
    pub(crate) fn get(&self) -> T {
        self.0.with(Cell::get)
    }

    pub(crate) fn set(&self, value: T) {
        self.0.with(|cell| cell.set(value));
    }
}

macro_rules! local {
    ($(#[$doc:meta])* static $name:ident: Cell<$value:ty> = const { $first:expr };) => {
        static $name: $crate::base::sync::Local<$value> = {
    loom::thread_local!(static KEY: Cell<$value> = $first);
            $crate::base::sync::Local(&KEY)
        };
    };
}
pub(crate) use local as thread_local;

/// It reads zero the first time and a second from then on, so a wait polls once and then sleeps.
pub(crate) struct Stopwatch(Cell<Duration>);

impl Stopwatch {
    pub(crate) fn now() -> Self {
        Self(Cell::default())
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.0.replace(Duration::from_secs(1))
    }
}

/// It orders no more than the standard one promises to.
pub(crate) struct OnceLock<T>(std::sync::OnceLock<T>, AtomicBool);

impl<T> OnceLock<T> {
    pub(crate) fn new() -> Self {
        Self(std::sync::OnceLock::new(), AtomicBool::new(false))
    }

    pub(crate) fn get(&self) -> Option<&T> {
        self.1.load(Ordering::Acquire).then(|| self.0.get())?
    }

    pub(crate) fn set(&self, value: T) -> Result<(), T> {
        (self.0.set(value)).inspect(|()| self.1.store(true, Ordering::Release))
    }

    pub(crate) fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        let _ = self.set(make());
        self.0.get().unwrap()
    }
}

pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

pub(crate) struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    held: Option<loom::sync::MutexGuard<'a, T>>,
}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        let held = Some(self.0.lock().unwrap());
        MutexGuard { mutex: self, held }
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        let held = Some(self.0.try_lock().ok()?);
        Some(MutexGuard { mutex: self, held })
    }
}

impl<T> MutexGuard<'_, T> {
    pub(crate) fn unlocked<U>(guard: &mut Self, work: impl FnOnce() -> U) -> U {
        guard.held = None;
        let value = work();
        *guard = guard.mutex.lock();
        value
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.held.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.held.as_mut().unwrap()
    }
}

pub(crate) struct Condvar(loom::sync::Condvar);

impl Condvar {
    pub(crate) fn new() -> Self {
        Self(loom::sync::Condvar::new())
    }

    pub(crate) fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        guard.held = guard.held.take().map(|held| self.0.wait(held).unwrap());
    }

    /// Says whether it timed out, which it never does.
    pub(crate) fn wait_until<T>(&self, guard: &mut MutexGuard<'_, T>, _: Instant) -> bool {
        self.wait(guard);
        false
    }

    pub(crate) fn wait_while<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        is_early: impl Fn(&mut T) -> bool,
    ) {
        while is_early(guard) {
            self.wait(guard);
        }
    }

    pub(crate) fn notify_one(&self) {
        self.0.notify_one();
    }

    /// It does not count the threads that it wakes. Only a group of several processes asks.
    pub(crate) fn notify_all(&self) -> usize {
        self.0.notify_all();
        0
    }
}

struct Channel<T> {
    /// The messages, and whether the sender is gone.
    state: Mutex<(VecDeque<T>, bool)>,
    changed: Condvar,
    capacity: usize,
}

pub(crate) struct Sender<T>(Arc<Channel<T>>);

pub(crate) struct Receiver<T>(Arc<Channel<T>>);

pub(crate) fn bounded<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    let channel = Arc::new(Channel {
        state: Mutex::new((VecDeque::new(), false)),
        changed: Condvar::new(),
        capacity,
    });
    (Sender(channel.clone()), Receiver(channel))
}

impl<T> Sender<T> {
    pub(crate) fn try_send(&self, message: T) -> Result<(), T> {
        let (messages, _) = &mut *self.0.state.lock();
        if messages.len() == self.0.capacity {
            return Err(message);
        }
        messages.push_back(message);
        self.0.changed.notify_one();
        Ok(())
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.0.state.lock().1 = true;
        self.0.changed.notify_all();
    }
}

impl<T> Receiver<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.state.lock().0.is_empty()
    }

    pub(crate) fn try_recv(&self) -> Result<T, ()> {
        self.0.state.lock().0.pop_front().ok_or(())
    }

    pub(crate) fn recv(&self) -> Result<T, ()> {
        let mut state = self.0.state.lock();
        (self.0.changed).wait_while(&mut state, |(messages, is_closed)| {
            messages.is_empty() && !*is_closed
        });
        state.0.pop_front().ok_or(())
    }
}
