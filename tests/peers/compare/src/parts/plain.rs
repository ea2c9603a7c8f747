//! All-reduce on plain buffers in discrete memory, against burn-collective and by-hand.
//! Burn returns a new tensor, so all three are out of place.

use anyhow::{Context, Result};

use super::{PLAIN, iterations};
use crate::allfold;
use crate::peer::Peer;
use crate::plot::{self, Panel};
use crate::series::Series;
use crate::table::{Table, size};

const SMALLEST: usize = 4 << 10;
const LARGEST: usize = 64 << 20;

/// The table, and the plot as SVG.
pub fn take(rounds: usize) -> Result<(String, String)> {
    let mut table = Table::new([
        "ranks",
        "size",
        "allfold",
        "Burn",
        "its strategy",
        "speed-up",
        "by-hand",
        "speed-up",
    ]);
    let mut panels = Vec::new();
    for ranks in [2, 4] {
        let mut points = Vec::new();
        for bytes in (SMALLEST.ilog2()..=LARGEST.ilog2())
            .step_by(2)
            .map(|n| 1 << n)
        {
            let (strategy, [ours, burn, by_hand]) = measure(ranks, bytes, rounds)?;
            let (over_burn, over_by_hand) = (burn.over(&ours), by_hand.over(&ours));
            table.row([
                &ranks,
                &size(bytes),
                &ours.time(),
                &burn.time(),
                &strategy,
                &over_burn,
                &by_hand.time(),
                &over_by_hand,
            ]);
            points.push((bytes, [over_burn, over_by_hand]));
        }
        let title = format!("All-reduce of plain buffers, {ranks} ranks");
        panels.push(Panel { title, points });
    }
    let plot = plot::speed_ups(["over burn-collective", "over by-hand"], &panels)?;
    Ok((table.to_string(), plot))
}

/// Burn's best strategy, and the times of allfold, Burn and by-hand.
fn measure(ranks: usize, bytes: usize, rounds: usize) -> Result<(String, [Series; 3])> {
    let (arguments, iterations) = (format!("{PLAIN} --against by-hand"), iterations(bytes));
    let program = "target/release/time-burn-collective";
    let mut burn = Peer::tune(program, ranks, bytes, iterations / 2)?;
    let (mut ours, mut by_hand) = <(Series, Series)>::default();
    for _ in 0..rounds {
        let row = allfold::bench_apart(&arguments, ranks, bytes, iterations)?;
        ours.push(row.time_us);
        by_hand.push(row.by_hand_us.context("by-hand was not timed")?);
        burn.take_turn(iterations)?;
    }
    let (strategy, burn) = burn.best();
    Ok((strategy, [ours, burn, by_hand]))
}
