//! A process for each rank: CPU ranks against Open MPI, and plain buffers against by-hand.
//!
//! Both sides start by the same `mpirun` line, so they have the same cores and the same `malloc`.
//! Each times one call after an untimed barrier, and reports the median of its slowest process.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::PLAIN;
use crate::peer::Peer;
use crate::series::Series;
use crate::table::{Table, size};
use crate::{HOME, allfold};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// What carries the data: its name, and Open MPI as a peer over it.
type Route = (&'static str, &'static str);
const SHARED: Route = ("shared memory", "open-mpi/run");
const TCP: Route = ("loopback TCP", "open-mpi/run-tcp");

/// What a size is measured with.
#[derive(Clone, Copy, PartialEq)]
enum Work {
    /// CPU ranks on one kind of buffer.
    Cpu(&'static str),
    Plain,
}
const OWN: Work = Work::Cpu("own");
const ALL: &[Work] = &[OWN, Work::Cpu("wrapped"), Work::Plain];

const CASES: [(Route, usize, usize, &[Work]); 9] = [
    (SHARED, 2, 4 * KIB, ALL),
    (SHARED, 2, 64 * KIB, ALL),
    (SHARED, 2, MIB, ALL),
    (SHARED, 2, 8 * MIB, &[Work::Plain]),
    (SHARED, 2, 64 * MIB, ALL),
    (SHARED, 8, 4 * KIB, &[OWN]),
    (SHARED, 8, MIB, &[OWN]),
    (TCP, 2, 4 * KIB, &[OWN, Work::Plain]),
    (TCP, 2, 64 * MIB, &[OWN, Work::Plain]),
];

/// One row's times. `launched` stays empty where `allfold launch` can't do the same.
#[derive(Default)]
struct Times {
    ours: Series,
    launched: Series,
    by_hand: Series,
}

struct Case {
    route: Route,
    processes: usize,
    bytes: usize,
}

pub fn take(rounds: usize) -> Result<String> {
    let mut cpu = Table::new([
        "over",
        "processes",
        "size",
        "buffers",
        "allfold",
        "Open MPI",
        "its setting",
        "speed-up",
        "under `allfold launch`",
        "speed-up",
    ]);
    let mut plain = Table::new([
        "over",
        "size",
        "allfold",
        "by-hand",
        "its setting",
        "speed-up",
    ]);
    for (route, processes, bytes, works) in CASES {
        let case = Case {
            route,
            processes,
            bytes,
        };
        let iterations = case.iterations(OWN);
        let mut mpi = Peer::tune(route.1, processes, bytes, (iterations / 4).max(5))?;
        let favourite = mpi.favourite().to_owned();
        let mut all = Vec::from_iter(works.iter().map(|&work| (work, Times::default())));
        for _ in 0..rounds {
            if works.contains(&OWN) {
                mpi.take_turn(iterations)?;
            }
            for (work, times) in &mut all {
                case.take_turn(*work, &favourite, times)?;
            }
        }
        let best = works.contains(&OWN).then(|| mpi.best());
        for (work, times) in all {
            let Times {
                ours,
                launched,
                by_hand,
            } = times;
            let (Work::Cpu(buffers), Some((setting, mpi))) = (work, &best) else {
                plain.row([
                    &route.0,
                    &size(bytes),
                    &ours.time(),
                    &by_hand.time(),
                    &format!("`{favourite}`").replace("in-place,", ""),
                    &by_hand.over(&ours),
                ]);
                continue;
            };
            let cells = || [launched.time(), mpi.over(&launched).to_string()];
            let [launched, speed_up] = (route == SHARED).then(cells).unwrap_or_default();
            cpu.row([
                &route.0,
                &processes,
                &size(bytes),
                &buffers,
                &ours.time(),
                &mpi.time(),
                &format!("`{setting}`"),
                &mpi.over(&ours),
                &launched,
                &speed_up,
            ]);
        }
    }
    Ok(format!(
        "CPU ranks:\n\n{cpu}\nPlain buffers in two processes:\n\n{plain}"
    ))
}

impl Case {
    /// The timed iterations of one turn.
    fn iterations(&self, work: Work) -> usize {
        let most = match (work, self.processes) {
            (Work::Cpu(_), 2) => 4000,
            _ => 300,
        };
        (256 * MIB / (self.processes * self.bytes)).clamp(5, most)
    }

    fn take_turn(&self, work: Work, setting: &str, times: &mut Times) -> Result<()> {
        let (bytes, iterations) = (self.bytes, self.iterations(work));
        let arguments = match work {
            Work::Cpu(buffers) => format!("all-reduce --devices cpu --buffers {buffers}"),
            Work::Plain => format!("{PLAIN} --against by-hand"),
        };
        let arguments = format!("{arguments} -g 1 -z 3 -b {bytes} -e {bytes} -n {iterations}");
        let processes = self.processes.to_string();

        let mut mpirun = Command::new(Path::new(HOME).join("open-mpi/start"));
        mpirun.args((work == Work::Plain).then_some("--unbound"));
        mpirun.args([&processes, setting]);
        let row = allfold::row_under(mpirun, &arguments)?;
        let has_network = row.links.iter().any(|link| link == "mpi");
        ensure!(
            has_network == (self.route == TCP),
            "the links over {} were {:?}",
            self.route.0,
            row.links
        );
        times.ours.push(row.time_us);
        if work == Work::Plain {
            (times.by_hand).push(row.by_hand_us.context("by-hand was not timed")?);
        } else if self.route == SHARED {
            let mut launch = allfold::command()?;
            launch.args(["launch", "-n", &processes, "--"]);
            (times.launched).push(allfold::row_under(launch, &arguments)?.time_us);
        }
        Ok(())
    }
}
