//! Small all-reduces: a thread for each rank against one for all, and CPU ranks against Open MPI.

use anyhow::Result;

use crate::allfold;
use crate::peer::Peer;
use crate::series::Series;
use crate::table::{Table, size};

const CPUS: &str = "cpu,cpu";

pub fn take(rounds: usize) -> Result<String> {
    let mut table = Table::new([
        "ranks",
        "size",
        "one thread",
        "a thread each",
        "over one thread",
        "Open MPI",
        "one thread over Open MPI",
    ]);
    for (ranks, devices) in [("CPU", CPUS), ("lavapipe", "vulkan:0")] {
        for (bytes, iterations) in [(4 << 10, 5000), (1 << 20, 2000)] {
            let tune = || Peer::tune("open-mpi/run", 2, bytes, 200);
            let mut mpi = (devices == CPUS).then(tune).transpose()?;
            let (mut one, mut each) = <(Series, Series)>::default();
            for _ in 0..rounds {
                for (threads, series) in [("-g 2", &mut one), ("-t 2 -g 1", &mut each)] {
                    let sizes = format!("-b {bytes} -e {bytes} -n {iterations}");
                    let arguments = format!("all-reduce --devices {devices} {threads} {sizes}");
                    series.push(allfold::row(&arguments, true)?.time_us);
                }
                mpi.iter_mut().try_for_each(|it| it.take_turn(iterations))?;
            }
            let mpi = mpi.map(|mpi| mpi.best().1);
            let cells = |mpi: Series| [mpi.time(), one.over(&mpi).to_string()];
            let [mpi, over_mpi] = mpi.map(cells).unwrap_or_default();
            table.row([
                &ranks,
                &size(bytes),
                &one.time(),
                &each.time(),
                &each.over(&one),
                &mpi,
                &over_mpi,
            ]);
        }
    }
    Ok(table.to_string())
}
