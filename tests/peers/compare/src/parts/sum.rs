//! The sum of an array on one device, against cubek-reduce.

use anyhow::{Context, Result, ensure};

use crate::allfold;
use crate::peer::Peer;
use crate::series::Series;
use crate::table::Table;

const BYTES: usize = 256 << 20;
const ITERATIONS: usize = 7;

pub fn take(rounds: usize) -> Result<String> {
    let mut cubek = Peer::tune("target/release/time-cubek-reduce", 1, BYTES, 2)?;
    let (mut ours, mut floor) = <(Series, Series)>::default();
    for _ in 0..rounds {
        let row = allfold::bench(
            "fold --memory discrete --engine device",
            1,
            BYTES,
            ITERATIONS,
        )?;
        let engine = row.engine.as_deref();
        ensure!(engine == Some("device"), "the sum's engine was {engine:?}");
        ours.push(row.time_us);
        floor.push(
            row.read_us
                .context("the kernel that only reads was not timed")?,
        );
        cubek.take_turn(ITERATIONS)?;
    }
    let (setting, cubek) = cubek.best();
    let speed_up = cubek.over(&ours);
    let mut table = Table::new([
        "allfold",
        "cubek-reduce",
        "its setting",
        "speed-up",
        "only reading",
    ]);
    table.row([
        &ours.time(),
        &cubek.time(),
        &format!("`{setting}`"),
        &speed_up,
        &floor.time(),
    ]);
    Ok(table.to_string())
}
