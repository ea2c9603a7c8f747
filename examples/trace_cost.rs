//! Measures what recording costs: the same all-reduce on a traced and an untraced group, in turns.
//!
//! A turn's time is a mean over several of the recorder's periods, so that it includes the writing.
//! The table has the medians of the turns.

use std::time::{Duration, Instant};

use allfold::{Buffer, Group, Memory, Op, Result};

const TURNS: usize = 11;
const TURN: Duration = Duration::from_millis(300);
/// Lets the recorder finish, so that none of its work falls into the other group's turn.
const PAUSE: Duration = Duration::from_millis(120);

struct Contender {
    group: Group,
    buffers: Vec<Buffer<f32>>,
    turns_us: Vec<f64>,
}

impl Contender {
    fn new(group: Group, bytes: usize) -> Result<Self> {
        let buffers = group.run(|rank| rank.upload(&vec![1.0; bytes / 4]))?;
        group.all_reduce(&buffers, Op::Avg)?;
        Ok(Self {
            group,
            buffers,
            turns_us: Vec::new(),
        })
    }

    fn take_turn(&mut self) -> Result<()> {
        let (start, mut calls) = (Instant::now(), 0.0);
        while start.elapsed() < TURN {
            self.group.all_reduce(&self.buffers, Op::Avg)?;
            self.group.synchronize()?;
            calls += 1.0;
        }
        self.turns_us
            .push(start.elapsed().as_secs_f64() * 1e6 / calls);
        std::thread::sleep(PAUSE);
        Ok(())
    }

    fn median_us(mut self) -> f64 {
        self.turns_us.sort_by(f64::total_cmp);
        self.turns_us[TURNS / 2]
    }
}

fn main() -> Result<()> {
    let folder = tempfile::tempdir().map_err(allfold::Error::other)?;
    println!("memory       size   untraced us   traced us    cost");
    for memory in [Memory::Auto, Memory::Discrete] {
        for mib in [1, 64] {
            let builder = Group::builder().ranks(2).memory(memory);
            let traced = builder.clone().trace(folder.path().join("cost.json"));
            let mut pair = [
                Contender::new(builder.build()?, mib << 20)?,
                Contender::new(traced.build()?, mib << 20)?,
            ];
            for _ in 0..TURNS {
                pair.iter_mut().try_for_each(Contender::take_turn)?;
            }
            let [off, on] = pair.map(Contender::median_us);
            let percent = 100.0 * (on / off - 1.0);
            println!("{memory:8} {mib:4} MiB {off:13.1} {on:11.1} {percent:+6.1}%");
        }
    }
    Ok(())
}
