//! All-reduce on allfold's buffers, against Open MPI and memcpy.

use anyhow::Result;

use super::{OWN, iterations};
use crate::peer::Peer;
use crate::series::Series;
use crate::table::Table;
use crate::{allfold, memcpy};

const BYTES: usize = 64 << 20;

pub fn take(rounds: usize) -> Result<String> {
    let mut table = Table::new([
        "ranks",
        "allfold",
        "Open MPI",
        "its setting",
        "speed-up",
        "memcpy",
        "allfold over memcpy",
    ]);
    for ranks in [2, 4] {
        let iterations = iterations(BYTES);
        let mut mpi = Peer::tune("open-mpi/run", ranks, BYTES, 3)?;
        let (mut ours, mut floor) = <(Series, Series)>::default();
        for _ in 0..rounds {
            ours.push(allfold::bench(OWN, ranks, BYTES, iterations)?.time_us);
            mpi.take_turn(iterations)?;
            floor.push(memcpy::time_us(ranks * BYTES, iterations)?);
        }
        let (setting, mpi) = mpi.best();
        let speed_up = mpi.over(&ours);
        table.row([
            &ranks,
            &ours.time(),
            &mpi.time(),
            &format!("`{setting}`"),
            &speed_up,
            &floor.time(),
            &ours.over(&floor),
        ]);
    }
    Ok(table.to_string())
}
