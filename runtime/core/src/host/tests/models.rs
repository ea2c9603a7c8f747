//! The pool, in every order of its threads. `tests/loom` runs these.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;

use crate::base::backoff::{Backoff, Pace};
use crate::base::sync::{AtomicBool, check, thread};
use crate::host::pool::{Demand, Pool};

/// Loom fails any access to a cell that is not ordered after the last write.
fn run_and_read(pool: &Pool, blocks: usize, after_block: impl Fn()) {
    let runs = Vec::from_iter((0..blocks).map(|_| UnsafeCell::new(0)));
    let demand = Demand {
        awake: usize::MAX,
        woken: usize::MAX,
        is_short: true,
    };
    // SAFETY: each block has a cell of its own, and loom checks each access before it is made.
    unsafe {
        pool.run(blocks, demand, &|block| {
            runs[block].with_mut(|it| *it += 1);
            after_block();
        });
        (runs.iter()).for_each(|runs| assert_eq!(runs.with(|it| *it), 1));
    }
}

#[test]
fn a_caller_sees_what_two_workers_wrote() {
    check(3, || run_and_read(&Pool::start(2), 3, || ()));
}

#[test]
fn two_callers_share_a_worker() {
    check(3, || {
        let pool = Arc::new(Pool::start(1));
        let same = pool.clone();
        thread::spawn(move || run_and_read(&same, 2, || ()));
        run_and_read(&pool, 2, || ());
    });
}

#[test]
fn a_guest_leaves_the_other_blocks_when_its_call_is_done() {
    check(4, || {
        let (pool, is_done) = (Arc::new(Pool::start(1)), Arc::new(AtomicBool::new(false)));
        let (same, flag) = (pool.clone(), is_done.clone());
        let guest = thread::spawn(move || {
            let is_done = || flag.load(Ordering::Relaxed);
            same.help_until(&mut Backoff::new(Pace::Call), is_done);
        });
        run_and_read(&pool, 3, || {
            if thread::current().id() == guest.thread().id() {
                is_done.store(true, Ordering::Relaxed);
            }
        });
    });
}
