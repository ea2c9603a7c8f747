//! Measures what a large call costs a small one on other ranks: 16 bytes on ranks 2 and 3, alone and
//! while ranks 0 and 1 all-reduce 256 MiB again and again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use allfold::{Buffer, Group, Memory, Op, Result};

const LARGE_BYTES: usize = 256 << 20;
const CALLS: usize = 500;
/// Spreads the small calls over several large ones.
const PAUSE: Duration = Duration::from_millis(2);

fn ones(pair: &Group, bytes: usize) -> Result<Vec<Buffer<f32>>> {
    let buffers = pair.run(|rank| rank.upload(&vec![1.0; bytes / 4]))?;
    pair.all_reduce(&buffers, Op::Avg)?;
    Ok(buffers)
}

/// The median, the 99th percentile and the longest time of a call, in microseconds.
fn time_us(pair: &Group, buffers: &[Buffer<f32>]) -> Result<[f64; 3]> {
    let mut times_us = Vec::new();
    for _ in 0..CALLS {
        std::thread::sleep(PAUSE);
        let start = Instant::now();
        pair.all_reduce(buffers, Op::Avg)?;
        pair.synchronize()?;
        times_us.push(start.elapsed().as_secs_f64() * 1e6);
    }
    assert_eq!(buffers[0].to_vec()?, [1.0; 4]);
    times_us.sort_by(f64::total_cmp);
    Ok([CALLS / 2, CALLS * 99 / 100, CALLS - 1].map(|index| times_us[index]))
}

fn main() -> Result<()> {
    println!("memory    beside      median us      p99 us  longest us");
    for memory in [Memory::Auto, Memory::Discrete] {
        let group = Group::builder().ranks(4).memory(memory).build()?;
        let pairs = group.split(&[0, 0, 1, 1].map(Some))?;
        let (large, small) = (ones(&pairs[0], LARGE_BYTES)?, ones(&pairs[1], 16)?);
        let alone = time_us(&pairs[1], &small)?;
        let is_done = AtomicBool::new(false);
        let beside = std::thread::scope(|scope| {
            let mover = scope.spawn(|| -> Result<()> {
                while !is_done.load(Ordering::Relaxed) {
                    pairs[0].all_reduce(&large, Op::Avg)?;
                }
                Ok(())
            });
            let beside = time_us(&pairs[1], &small);
            is_done.store(true, Ordering::Relaxed);
            mover.join().expect("it does not panic").and(beside)
        })?;
        for (name, [median, p99, longest]) in [("nothing", alone), ("256 MiB", beside)] {
            println!("{memory:9} {name:9} {median:11.0} {p99:11.0} {longest:11.0}");
        }
    }
    Ok(())
}
