//! Calls on CPU ranks, in every order of their threads. `tests/loom` runs these.
//!
//! Each model ends by dropping its group, so a background thread that never leaves is a deadlock.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};

use crate::base::sync::{Receiver, Sender, bounded, check, thread};
use crate::progress::Exit;
use crate::{Buffer, ErrorKind, Group, Op, Pending, Rank, Report, Result};

fn cpus(ranks: usize) -> Group {
    let builder = Group::builder().devices("cpu").ranks(ranks);
    builder.build().unwrap()
}

/// The sum over two ranks is 3.
fn operand(rank: &Rank) -> Buffer<u32> {
    rank.upload(&[1 + rank.index() as u32]).unwrap()
}

/// The read fails if the call still has its claim.
fn assert_sum(buffer: &Buffer<u32>) {
    assert_eq!(buffer.to_vec().unwrap(), [3]);
}

fn all_reduce(rank: &Rank) {
    let buffer = operand(rank);
    rank.all_reduce(&buffer, Op::Sum).unwrap();
    assert_sum(&buffer);
}

/// Runs `work` for rank `index` on a new thread, which has a handle to the group.
fn on_thread(group: &Group, index: usize, work: fn(&Rank)) -> thread::JoinHandle<()> {
    let rank = group.ranks()[index].clone();
    thread::spawn(move || work(&rank))
}

/// Sends a message when it is woken.
struct Signal(Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let _ = self.0.try_send(());
    }
}

/// Unlike `wait`, this runs no batch.
fn block_on(call: Pending) -> Result<Report> {
    let (mut call, (sender, woken)) = (pin!(call), bounded(1));
    let waker = Arc::new(Signal(sender)).into();
    loop {
        match call.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => woken.recv().unwrap(),
        }
    }
}

/// Starts a call and drops its handle, since even a poll would wake a background thread. The
/// channel closes when the call ends.
fn detach(group: &Group) -> Receiver<()> {
    let (guard, ended) = bounded(1);
    drop(group.start().hold(guard).barrier().unwrap());
    ended
}

/// Starts an all-reduce on both ranks, and has `finish` see it to its end.
fn start_and(finish: fn(Pending) -> Result<Report>) {
    let group = cpus(2);
    let buffers = Vec::from_iter(group.ranks().iter().map(operand));
    finish(group.start().all_reduce(&buffers, Op::Sum).unwrap()).unwrap();
    buffers.iter().for_each(assert_sum);
}

#[test]
fn two_rank_threads_post_and_wait() {
    check(4, || {
        let group = cpus(2);
        on_thread(&group, 1, all_reduce);
        all_reduce(&group.ranks()[0]);
    });
}

#[test]
fn a_started_call_is_waited_for() {
    check(5, || start_and(Pending::wait));
}

#[test]
fn a_started_call_is_awaited() {
    check(3, || start_and(block_on));
}

#[test]
fn a_detached_call_runs_by_itself() {
    check(4, || detach(&cpus(2)).recv().unwrap_err());
}

#[test]
fn a_waiter_leaves_the_next_batch_to_a_background_thread() {
    check(3, || {
        let group = cpus(2);
        let (first, second) = (group.start().barrier().unwrap(), detach(&group));
        first.wait().unwrap();
        second.recv().unwrap_err();
    });
}

#[test]
fn an_abort_ends_the_calls_that_are_not_done() {
    check(3, || {
        let group = cpus(2);
        on_thread(&group, 1, Rank::abort);
        let buffers = Vec::from_iter(group.ranks().iter().map(operand));
        let started = group.start().all_reduce(&buffers, Op::Sum);
        match started.and_then(Pending::wait) {
            Ok(_) => buffers.iter().for_each(assert_sum),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Aborted),
        }
        let error = group.ranks()[0].barrier().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Aborted);
    });
}

#[test]
fn dropping_the_group_completes_the_matched_calls_and_ends_the_others() {
    check(3, || {
        let group = cpus(2);
        let [first, second] = [(); 2].map(|()| group.start().barrier().unwrap());
        let unmatched = group.ranks()[0].start().barrier().unwrap();
        thread::spawn(move || drop(group));
        second.wait().unwrap();
        first.wait().unwrap();
        assert_eq!(unmatched.wait().unwrap_err().kind(), ErrorKind::Aborted);
    });
}

#[test]
fn a_rank_that_fails_ends_the_call_that_needs_it() {
    check(4, || {
        let group = cpus(2);
        on_thread(&group, 1, |rank| {
            let runtime = &rank.handle.runtime;
            runtime.leave(1, runtime.enter(&rank.team), Exit::Failed, "failed".into());
        });
        let error = group.ranks()[0].barrier().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::RankLost);
    });
}

/// Rank 1 passes from one batch to the other, whichever thread has run the first.
#[test]
fn a_batch_follows_another_that_has_one_of_its_ranks() {
    check(2, || {
        let group = cpus(3);
        let [first, middle, last] = [0, 1, 2].map(|index| &group.ranks()[index]);
        let [a, b, c, d] = [first, middle, middle, last].map(operand);
        let receives = [
            middle.start().receive(&b, 0).unwrap(),
            last.start().receive(&d, 1).unwrap(),
        ];
        let first = first.clone();
        let other = thread::spawn(move || _ = first.send(&a, 1).unwrap());
        block_on(middle.start().send(&c, 2).unwrap()).unwrap();
        other.join().unwrap();
        (receives.into_iter()).for_each(|call| _ = call.wait().unwrap());
        assert_eq!([b, d].map(|it| it.to_vec().unwrap()), [[1], [2]]);
    });
}

/// Its destructor blocks until the sender is gone.
struct Gate(Receiver<()>);

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.recv().unwrap_err();
    }
}

#[test]
fn a_destructor_that_blocks_holds_up_no_later_call() {
    check(3, || {
        let (group, (opener, gate)) = (cpus(2), bounded(1));
        let held = group.start().hold(Gate(gate)).barrier().unwrap();
        detach(&group).recv().unwrap_err();
        drop(opener);
        held.wait().unwrap();
    });
}

#[test]
fn a_waiter_does_not_run_a_batch_that_follows_its_own() {
    check(3, || {
        let (group, (opener, gate)) = (cpus(2), bounded(1));
        let first = group.start().barrier().unwrap();
        let later = group.start().hold(Gate(gate)).barrier().unwrap();
        first.wait().unwrap();
        drop(opener);
        later.wait().unwrap();
    });
}

/// Waking drops the last handle, and so blocks.
impl Wake for Gate {
    fn wake(self: Arc<Self>) {}
}

#[test]
fn a_waker_that_blocks_holds_up_no_later_call() {
    check(2, || {
        let (group, (opener, gate)) = (cpus(2), bounded(1));
        let mut first = pin!(group.ranks()[0].start().barrier().unwrap());
        let waker = Arc::new(Gate(gate)).into();
        assert!((first.as_mut().poll(&mut Context::from_waker(&waker))).is_pending());
        drop(waker);
        let _other = group.ranks()[1].start().barrier().unwrap();
        detach(&group).recv().unwrap_err();
        drop(opener);
    });
}
