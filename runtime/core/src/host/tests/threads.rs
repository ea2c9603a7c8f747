//! The pool, with more workers than this machine may have cores.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use crate::base::backoff::{Backoff, Pace};
use crate::host::pool::{Demand, Pool};

const EVERYONE: Demand = Demand {
    awake: usize::MAX,
    woken: usize::MAX,
    is_short: true,
};

fn run(pool: &Pool, blocks: usize, demand: Demand, work: impl Fn(usize) + Sync) {
    // SAFETY: `work` is `Sync`.
    unsafe { pool.run(blocks, demand, &work) }
}

fn assert_each_block_runs_once(pool: &Pool, blocks: usize, demand: Demand) {
    let runs: Vec<_> = (0..blocks).map(|_| AtomicUsize::new(0)).collect();
    run(pool, blocks, demand, |block| {
        runs[block].fetch_add(1, Ordering::Relaxed);
    });
    assert!(runs.into_iter().all(|runs| runs.into_inner() == 1));
}

#[test]
fn several_callers_share_the_workers() {
    for workers in [0, 1, 5] {
        let pool = Pool::start(workers);
        thread::scope(|scope| {
            for woken in 0..6 {
                let (pool, demand) = (
                    &pool,
                    Demand {
                        awake: 6,
                        woken,
                        is_short: true,
                    },
                );
                scope.spawn(move || {
                    (0..500)
                        .for_each(|round| assert_each_block_runs_once(pool, round % 41, demand));
                });
            }
        });
    }
}

#[test]
fn a_caller_waits_for_a_block_that_a_worker_claimed() {
    let (both_claimed, finished) = (Barrier::new(2), AtomicUsize::new(0));
    let caller = thread::current().id();
    run(&Pool::start(1), 2, EVERYONE, |_| {
        both_claimed.wait();
        if thread::current().id() != caller {
            thread::sleep(Duration::from_millis(20));
        }
        finished.fetch_add(1, Ordering::Relaxed);
    });
    assert_eq!(finished.into_inner(), 2);
}

#[test]
fn a_caller_never_waits_for_a_busy_worker() {
    let pool = Pool::start(1);
    let (occupied, released) = (Barrier::new(3), Barrier::new(3));
    thread::scope(|scope| {
        scope.spawn(|| {
            run(&pool, 2, EVERYONE, |_| {
                occupied.wait();
                released.wait();
            });
        });
        occupied.wait();
        // More jobs than a worker holds offers for.
        (0..100).for_each(|_| assert_each_block_runs_once(&pool, 8, EVERYONE));
        released.wait();
    });
}

#[test]
fn a_guest_takes_blocks_and_leaves_the_rest_when_its_call_is_done() {
    let (pool, guest_blocks) = (Pool::start(1), AtomicUsize::new(0));
    let is_done = || guest_blocks.load(Ordering::Relaxed) > 0;
    thread::scope(|scope| {
        let guest = scope.spawn(|| {
            while !is_done() {
                pool.help_until(&mut Backoff::new(Pace::Call), is_done);
            }
        });
        while !is_done() {
            let runs = AtomicUsize::new(0);
            run(&pool, 8, EVERYONE, |_| {
                match thread::current().id() == guest.thread().id() {
                    true => _ = guest_blocks.fetch_add(1, Ordering::Relaxed),
                    false => thread::sleep(Duration::from_micros(100)),
                }
                runs.fetch_add(1, Ordering::Relaxed);
            });
            assert_eq!(runs.into_inner(), 8);
        }
    });
    assert_eq!(guest_blocks.into_inner(), 1);
}
