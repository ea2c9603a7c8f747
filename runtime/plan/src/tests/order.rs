//! Processes that match their turns in different orders, and hear each other late.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::network::job;
use super::*;

const PROCESSES: usize = 4;
const TEAMS: [&[u32]; 5] = [&[0, 1], &[1, 2], &[0, 2], &[1, 2, 3], &[0, 1, 2, 3]];

fn turn(serial: u64, team: usize) -> Turn<()> {
    let collective = Collective::AllReduce;
    let post = |_| Post {
        call: call(collective, Some(8), Some(8)),
        token: (),
    };
    Turn {
        serial,
        name: CallName {
            collective,
            key: None,
            number: serial,
        },
        team: team as u64,
        ranks: TEAMS[team].into(),
        posts: TEAMS[team].iter().map(post).collect(),
    }
}

#[test]
fn processes_that_each_run_one_batch_at_a_time_never_wait_for_each_other() {
    let mut fused = 0;
    for seed in 1..300u64 {
        let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut below = |bound: usize| {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            (state >> 8) as usize % bound
        };
        let turns = Vec::from_iter((1..=40).map(|serial| (serial, below(5), below(3) > 0)));
        let order = |machine: Machine| Order::new(machine.network.unwrap());
        let mut orders = Vec::from_iter(job(&[1; PROCESSES], 3).into_iter().map(order));
        let own = |process| {
            turns
                .iter()
                .filter(move |it| TEAMS[it.1].contains(&process))
        };
        let mut unmatched = Vec::from_iter((0..PROCESSES as u32).map(|it| Vec::from_iter(own(it))));
        let mut mail = vec![VecDeque::new(); PROCESSES * PROCESSES];
        let mut placed = vec![VecDeque::new(); PROCESSES];
        // A burst waits for a moment of real time.
        let until = Instant::now() + Duration::from_secs(20);
        while Instant::now() < until
            && !(unmatched.iter().all(Vec::is_empty) && orders.iter().all(Order::is_empty))
        {
            let (here, peer) = (below(PROCESSES), below(PROCESSES));
            match below(3) {
                0 if !unmatched[here].is_empty() => {
                    // A channel's own turns are matched in order.
                    let team = unmatched[here][below(unmatched[here].len())].1;
                    let next = unmatched[here].iter().position(|it| it.1 == team).unwrap();
                    let &(serial, team, may_fuse) = unmatched[here].remove(next);
                    orders[here].add(turn(serial, team), may_fuse);
                }
                1 => {
                    if let Some(vote) = mail[peer * PROCESSES + here].pop_front() {
                        orders[here].hear(peer as u32, vote);
                    }
                }
                _ if below(4) == 0 => {
                    orders[here].vote([false; 2], |peers, vote| {
                        for &to in peers {
                            mail[here * PROCESSES + to as usize].push_back(vote.clone());
                        }
                    });
                }
                _ => {}
            }
            while let Some(batch) = orders[here].take() {
                let serials = Vec::from_iter(batch.iter().map(|turn| turn.serial));
                placed[here].push_back((batch[0].team as usize, serials));
            }
        }
        assert!(orders.iter().all(Order::is_empty), "seed {seed}");

        // A batch runs when it is next in all of its processes.
        let mut ran = Vec::new();
        while let Some((team, serials)) = (placed.iter().filter_map(VecDeque::front))
            .find(|&next| {
                TEAMS[next.0]
                    .iter()
                    .all(|&it| placed[it as usize].front() == Some(next))
            })
            .cloned()
        {
            TEAMS[team]
                .iter()
                .for_each(|&it| _ = placed[it as usize].pop_front());
            fused += serials.len() - 1;
            ran.extend(serials);
        }
        assert_eq!(ran.len(), turns.len(), "seed {seed}: {placed:?}");
        // A turn that is never fused, as a barrier is not, follows its channel's earlier ones.
        let place = |serial| ran.iter().position(|&it| it == serial);
        for &(serial, team, _) in turns.iter().filter(|it| !it.2) {
            let mut earlier = turns.iter().filter(|it| it.1 == team && it.0 < serial);
            assert!(earlier.all(|it| place(it.0) < place(serial)), "seed {seed}");
        }
    }
    assert!(fused > 100);
}
