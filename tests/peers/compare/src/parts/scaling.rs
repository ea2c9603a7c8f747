//! How an all-reduce's time grows with the bytes that it moves: the size times the ranks.

use anyhow::Result;

use super::{OWN, PLAIN, iterations};
use crate::series::Series;
use crate::table::{Table, size};
use crate::{allfold, memcpy};

pub fn take(rounds: usize) -> Result<String> {
    let mut table = Table::new([
        "ranks",
        "size",
        "own buffers",
        "growth",
        "plain buffers",
        "growth",
        "memcpy's growth",
    ]);
    let by_size = [1, 10, 100].map(|mib| (2, mib << 20));
    let by_ranks = [2, 4, 8, 16].map(|ranks| (ranks, 16 << 20));
    for cases in [&by_size[..], &by_ranks] {
        let mut times = Vec::from_iter(cases.iter().map(|_| <[Series; 3]>::default()));
        for _ in 0..rounds {
            for (&(ranks, bytes), [own, plain, copy]) in cases.iter().zip(&mut times) {
                let iterations = iterations(bytes);
                own.push(allfold::bench(OWN, ranks, bytes, iterations)?.time_us);
                plain.push(allfold::bench(PLAIN, ranks, bytes, iterations)?.time_us);
                copy.push(memcpy::time_us(ranks * bytes, iterations)?);
            }
        }
        for (index, (&(ranks, bytes), now)) in cases.iter().zip(&times).enumerate() {
            // Each case is compared with the one before.
            let [own, plain, copy] = [0, 1, 2].map(|column| match index.checked_sub(1) {
                None => String::new(),
                Some(last) => now[column].over(&times[last][column]).to_string(),
            });
            table.row([
                &ranks,
                &size(bytes),
                &now[0].time(),
                &own,
                &now[1].time(),
                &plain,
                &copy,
            ]);
        }
    }
    Ok(table.to_string())
}
