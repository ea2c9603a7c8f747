//! Which batches form, and which run at once.

use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::*;

const SMALL: u64 = 4;
const LARGE: u64 = 1 << 20;

fn turn(serial: u64, ranks: &[u32], elements: u64) -> Turn<()> {
    let call = call(Collective::AllReduce, Some(elements), Some(elements));
    Turn {
        serial,
        name: CallName {
            collective: call.collective,
            key: None,
            number: serial,
        },
        team: 0,
        ranks: ranks.into(),
        posts: vec![Post { call, token: () }; ranks.len()],
    }
}

fn serials(batch: &[Turn<()>]) -> Vec<u64> {
    batch.iter().map(|turn| turn.serial).collect()
}

#[test]
fn small_calls_fuse_unless_another_call_of_their_ranks_comes_between() {
    let mut schedule = Schedule::new(4, true);
    let calls = [
        ([0, 1], SMALL),
        ([2, 3], SMALL),
        ([0, 1], SMALL),
        ([0, 1], LARGE),
    ];
    let later = [([0, 1], SMALL), ([1, 2], SMALL), ([0, 1], SMALL)];
    for (serial, (ranks, elements)) in (0..).zip(calls.into_iter().chain(later)) {
        schedule.add(turn(serial, &ranks, elements));
    }
    let mut batches = Vec::new();
    while let Some((batch, grant)) = schedule.take() {
        batches.push(serials(&batch));
        schedule.release(grant);
    }
    assert_eq!(batches, [&[0, 2][..], &[1], &[3], &[4], &[5], &[6]]);
}

#[test]
fn a_burst_ends_when_its_batch_is_full_or_another_waits() {
    let now = Instant::now();
    let add = |schedule: &mut Schedule<()>, ranks: [u32; 2]| {
        schedule.add(turn(1, &ranks, SMALL));
        schedule.hold_until(now, 1).is_some()
    };
    let mut schedule = Schedule::new(3, true);
    assert_eq!(
        [[0, 1], [0, 1], [0, 2]].map(|ranks| add(&mut schedule, ranks)),
        [true, true, false]
    );

    let mut schedule = Schedule::new(2, true);
    let turns = (1..10_000).find(|_| !add(&mut schedule, [0, 1]));
    add(&mut schedule, [0, 1]);
    assert_eq!(turns, schedule.take().map(|(batch, _)| batch.len()));
}

#[test]
fn a_burst_ends_at_a_pause_or_after_4_ms() {
    let start = Instant::now();
    let at = |micros| start + Duration::from_micros(micros);
    let mut schedule = Schedule::new(2, true);
    let mut add = |micros, turns| {
        (0..turns).for_each(|_| schedule.add(turn(1, &[0, 1], SMALL)));
        schedule.hold_until(at(micros), 2)
    };
    assert_eq!(add(0, 1), None);
    assert_eq!(add(0, 1), Some(at(100)));
    assert_eq!(add(99, 0), Some(at(100)));
    assert_eq!(add(100, 1), Some(at(200)));
    assert_eq!(add(200, 0), None);
    assert_eq!(add(3950, 1), Some(at(4000)));
    assert_eq!(add(4000, 1), None);
}

#[test]
fn a_stream_of_batches_that_span_processes_starves_no_local_one() {
    let mut schedule = Schedule::new(3, true);
    schedule.add_spanning(vec![turn(1, &[0, 2], LARGE)]);
    schedule.add(turn(0, &[0, 1], LARGE));
    let is_local = |_: &u32| {
        schedule.add_spanning(vec![turn(1, &[0, 2], LARGE)]);
        let (batch, grant) = schedule.take().unwrap();
        schedule.release(grant);
        serials(&batch) == [0]
    };
    assert_eq!((0..1000).find(is_local), Some(257));
}

#[derive(Clone, Debug)]
enum Event {
    Add(Vec<u32>, u64, bool),
    Take(Option<u32>),
    Release(usize),
    Cancel,
}

fn event() -> impl Strategy<Value = Event> {
    let ranks = prop_oneof![
        proptest::sample::subsequence(Vec::from_iter(0..5), 1..=5),
        [0..5u32, 0..5u32].prop_map(Vec::from),
    ];
    let size = prop_oneof![Just(SMALL), Just(LARGE)];
    prop_oneof![
        12 => (ranks, size, prop::bool::weighted(0.2)).prop_map(|(r, n, s)| Event::Add(r, n, s)),
        10 => prop::option::of(0..5u32).prop_map(Event::Take),
        8 => any::<usize>().prop_map(Event::Release),
        1 => Just(Event::Cancel),
    ]
}

proptest! {
    /// The model is the list of unfinished turns: those that run, those that span processes, and
    /// the rest. One may run exactly if none before it needs any of its ranks, or "rank" 99, which
    /// stands for the messages between processes.
    #[test]
    fn a_batch_runs_as_soon_as_no_older_one_needs_its_ranks(events in prop::collection::vec(event(), 0..200)) {
        let mut schedule = Schedule::new(5, true);
        let (mut unfinished, mut running) = (Vec::<(u64, Vec<u32>)>::new(), Vec::new());
        for (serial, event) in (0..).zip(events) {
            let has_begun = |serial| running.iter().any(|(all, _): &(Vec<u64>, _)| all.contains(serial));
            unfinished.sort_by_key(|(serial, needs)| (!running.iter().any(|(all, _)| all.contains(serial)), !needs.contains(&99)));
            let is_free = |(at, (serial, needs)): &(usize, &(u64, Vec<u32>))| {
                let is_rival = |(_, other): &(u64, Vec<u32>)| other.iter().any(|it| needs.contains(it));
                !unfinished[..*at].iter().any(is_rival) && !running.iter().any(|(all, _)| all.contains(serial))
            };
            let free = Vec::from_iter(unfinished.iter().enumerate().filter(is_free).map(|it| it.1.clone()));
            prop_assert_eq!(schedule.has_runnable(), !free.is_empty());
            prop_assert_eq!(schedule.is_idle(), unfinished.is_empty());
            match event {
                Event::Add(ranks, elements, spans) => {
                    match spans {
                        true => schedule.add_spanning(vec![turn(serial, &ranks, elements)]),
                        false => schedule.add(turn(serial, &ranks, elements)),
                    }
                    unfinished.push((serial, ranks.into_iter().chain(spans.then_some(99)).collect()));
                }
                Event::Take(rank) => {
                    let taken = match rank {
                        Some(rank) => schedule.take_for(&[rank]),
                        None => schedule.take(),
                    };
                    let mut due = free.iter().filter(|it| rank.is_none_or(|rank| it.1.contains(&rank)));
                    match taken {
                        None => prop_assert!(due.next().is_none()),
                        Some((batch, grant)) => {
                            let (first, needs) = due.find(|it| it.0 == batch[0].serial).unwrap();
                            let rivals = unfinished.iter().filter(|it| it.1.iter().any(|r| needs.contains(r)));
                            let next = Vec::from_iter(rivals.map(|it| it.0).take(batch.len()));
                            prop_assert_eq!((*first, serials(&batch)), (next[0], next));
                            running.push((serials(&batch), grant));
                        }
                    }
                }
                Event::Release(_) if running.is_empty() => {}
                Event::Release(which) => {
                    let (ended, grant) = running.remove(which % running.len());
                    unfinished.retain(|it| !ended.contains(&it.0));
                    schedule.release(grant);
                }
                Event::Cancel => {
                    let mut waiting = Vec::from_iter(unfinished.iter().map(|it| &it.0).filter(|it| !has_begun(it)).copied());
                    let mut cancelled = serials(&schedule.cancel());
                    cancelled.sort_unstable();
                    waiting.sort_unstable();
                    prop_assert_eq!(&cancelled, &waiting);
                    unfinished.retain(|it| !waiting.contains(&it.0));
                }
            }
        }
    }
}
