//! Messages that a transport cuts short, or in which it drops or changes bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use allfold::{Arrival, Group, Op, Result};

use super::by_hand::{HANG, cpu};
use super::supplied::{MACHINE, channels, each};
use crate::harness::case::{Case, Collective, Form};
use crate::harness::child::{forbid_panics, in_children};
use crate::harness::values::Random;

/// Every byte of the calls' data has these high bits, by which the transport knows that it hit one.
const DATA: u8 = 0xd0;

/// Cuts `message` short, drops some of its bytes or flips some bits, and says whether those may
/// have been data alone. Most of the damage goes to the ends, where a format has its own bytes.
fn damage(message: &mut Vec<u8>, random: &mut Random) -> bool {
    let (len, near) = (message.len(), random.below(message.len().min(40)));
    let anywhere = random.below(len);
    let at = random.pick(&[near, len - 1 - near, len - 1 - near, anywhere]);
    let is_data = message[at] & 0xf0 == DATA;
    match random.below(8) {
        0 => message.truncate(at),
        1 => drop(message.drain(at..len.min(at + 1 + random.below(8)))),
        way => {
            message[at] ^= [1 << random.below(8), 1 + random.below(255) as u8][way % 2];
            return is_data;
        }
    }
    false
}

/// Makes a few random calls, and notes whether all that succeeded were right.
fn random_calls(group: &Group, mut random: Random, is_right: &mut bool) -> Result<()> {
    let (rank, size) = (&group.ranks()[0], group.size());
    for _ in 0..4 {
        let most = random.pick(&[3, 300, 100_000]);
        let counts = Vec::from_iter((0..size).map(|_| random.below(most)));
        let collective = random.pick(&Collective::ALL);
        let case = Case {
            op: Op::Max,
            root: random.below(size),
            in_place: false,
            form: Form::ALL[random.below(2)],
            ..Case::new(collective, &counts)
        };
        let input = |rank| {
            let byte = |at: usize| DATA | ((at / 3 + 5 * rank) % 16) as u8;
            Vec::from_iter((0..case.input_len(rank)).map(byte))
        };
        let inputs = Vec::from_iter((0..size).map(input));
        let x = rank.upload(&inputs[rank.index()])?;
        let y = match collective {
            Collective::Broadcast => x.clone(),
            _ => rank.zeros(case.output_len(rank.index()))?,
        };
        case.call_rank(rank, &x, &y)?;
        if let Some(expected) = &case.expected(&inputs, false)[rank.index()] {
            *is_right &= y.to_vec()? == *expected;
        }
        match random.below(6) {
            0 => rank.split(Some(0))?.unwrap().barrier().map(drop)?,
            1 => group.shard(&[DATA; 9])?.max().map(drop)?,
            2 => group.shard(&[-7i32; 99])?.mean().map(drop)?,
            3 => (rank
                .start()
                .key("list")
                .all_reduce_list(&[x], Op::Max)?
                .wait())
            .map(drop)?,
            _ => {}
        }
    }
    Ok(())
}

/// One group, with one damaged message. It says whether that led to an error, and to a wrong value.
fn trial(seed: u64) -> [bool; 2] {
    let mut random = Random(seed);
    let mut transports = channels(random.pick(&["AB", "AB", "ABC"]));
    let (count, in_build) = (transports.len(), seed.is_multiple_of(5));
    let [is_armed, hit_data] = [in_build, false].map(|it| Arc::new(AtomicBool::new(it)));
    let (armed, hit) = (is_armed.clone(), hit_data.clone());
    let (calls, mut countdown) = (random.bits(), random.below(if in_build { 5 } else { 14 }));
    let culprit = random.below(count);
    transports[culprit].filter = Box::new(move |message| {
        if armed.load(SeqCst) {
            if countdown == 0 {
                hit.store(damage(message, &mut random), SeqCst);
            }
            countdown = countdown.wrapping_sub(1);
        }
        Ok(())
    });
    // A build gives a peer a minute, whatever the group's deadline.
    for transport in &mut transports {
        let (start, process) = (Instant::now(), transport.process);
        let mut peers = (0..count).filter(move |&it| it != process);
        let is_late = move || in_build && start.elapsed() > Duration::from_secs(3);
        transport.source = Box::new(move || {
            Ok((is_late().then(|| peers.next()).flatten()).map(Arrival::Departure))
        });
    }
    let outcomes = each(transports, |transport| {
        let (builder, mut is_right) = (cpu().timeout(Duration::from_millis(500)), true);
        let result = builder.build_over(transport).and_then(|group| {
            is_armed.store(true, SeqCst);
            random_calls(&group, Random(calls), &mut is_right)
        });
        [result.is_err(), !is_right]
    });
    let [has_failed, is_wrong] = [0, 1].map(|at| outcomes.iter().any(|it| it[at]));
    assert!(
        !is_wrong || hit_data.load(SeqCst),
        "seed {seed}: a wrong value from sound data"
    );
    [has_failed, is_wrong]
}

/// `ALLFOLD_SOAK` adds trials, as it does calls to the soak.
#[test]
fn damaged_messages_end_in_an_error_and_never_in_a_panic_or_a_hang() {
    const THREADS: u64 = 8;
    in_children(1, &[MACHINE], |_| {
        let trials = crate::soak::setting("ALLFOLD_SOAK", 0) / 50 + 600;
        let first = crate::soak::setting("ALLFOLD_SOAK_SEED", 0) << 32;
        let (sender, outcomes) = channel();
        let (mut errors, mut wrong) = (0, 0);
        forbid_panics(|| {
            for thread in 0..THREADS {
                let (sender, seeds) = (sender.clone(), (thread..trials).step_by(THREADS as usize));
                let work = move || seeds.for_each(|seed| _ = sender.send(trial(first + seed)));
                std::thread::spawn(work);
            }
            drop(sender);
            for _ in 0..trials {
                let [has_failed, is_wrong] = outcomes
                    .recv_timeout(HANG)
                    .expect("a trial hangs or has failed");
                errors += u64::from(has_failed);
                wrong += u64::from(is_wrong);
            }
        });
        println!("of {trials} trials, {errors} had an error and {wrong} a wrong value");
        assert!(errors > trials / 4 && wrong > 0, "the damage has missed");
    });
}
