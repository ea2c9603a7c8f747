//! Lets a test run unchanged in each process of a job, with the ranks that it asks for dealt
//! over those. Outside a job, this process has them all.

use std::fmt::Debug;
use std::ops::Range;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use allfold::{Builder, Engine, Group, Link, Rank, Report};

/// Set in the processes of a job, to its number among those of its test.
pub(crate) const NUMBER: &str = "ALLFOLD_TEST_JOB";

/// Where a process is.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) job: usize,
    pub(crate) process: usize,
    pub(crate) processes: usize,
}

pub(crate) static PLACE: LazyLock<Option<Place>> = LazyLock::new(|| {
    let number = |name| Some(std::env::var(name).ok()?.parse().unwrap());
    let either = |own, open_mpis| number(own).or_else(|| number(open_mpis));
    let place = Place {
        job: number(NUMBER)?,
        process: either("ALLFOLD_PROCESS", "OMPI_COMM_WORLD_RANK")?,
        processes: either("ALLFOLD_PROCESSES", "OMPI_COMM_WORLD_SIZE")?,
    };
    // After a failure the processes would be in different tests, and wait for each other.
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        usual(panic);
        std::process::abort();
    }));
    Some(place)
});

/// This process's part of `total` ranks, unless some process would have none. Those that are left
/// over go to the first processes in one job, and to the last in the next.
fn share(total: usize) -> Option<Range<usize>> {
    let place = PLACE.filter(|place| place.processes <= total)?;
    let round_up = [place.processes - 1, 0][place.job % 2];
    let start = |process: usize| (process * total + round_up) / place.processes;
    Some(start(place.process)..start(place.process + 1))
}

/// This process's part of the devices of a group. If they are too few, each has them all.
pub(super) fn dealt<T>(devices: &[T]) -> &[T] {
    share(devices.len()).map_or(devices, |ranks| &devices[ranks])
}

pub(crate) trait Spread {
    /// [`Builder::ranks`], counted over all processes. Too few make a group in each.
    fn spread(self, total: usize) -> Self;
}

impl Spread for Builder {
    fn spread(self, total: usize) -> Self {
        match share(total) {
            Some(ranks) => self.ranks(ranks.len()),
            None => self.one_process().ranks(total),
        }
    }
}

/// The numbers of this process's ranks.
pub(crate) fn here(group: &Group) -> Range<usize> {
    let first = group.ranks()[0].index();
    first..first + group.ranks().len()
}

/// Which of this process's ranks has the number `index`, if any.
pub(crate) fn position(group: &Group, index: usize) -> Option<usize> {
    here(group).position(|own| own == index)
}

/// The entry for `rank` in a slice that has one for each rank of this process.
pub(crate) fn entry<'a, T>(group: &Group, entries: &'a [T], rank: &Rank) -> &'a T {
    &entries[position(group, rank.index()).unwrap()]
}

/// Checks that data crossed exactly `links`, apart from what went between processes.
#[track_caller]
pub(crate) fn assert_links(report: Report, links: &[Link], what: impl Debug) {
    let mut found = report.links();
    let is_between = |link| matches!(link, Link::Mpi | Link::HostImport | Link::Staged);
    found.retain(|&link| !is_between(link) || PLACE.is_none() || links.is_empty());
    assert_used(&found, links, what);
}

/// Checks that exactly `engines` did arithmetic.
#[track_caller]
pub(crate) fn assert_engines(report: Report, engines: &[Engine], what: impl Debug) {
    assert_used(&report.engines(), engines, what);
}

/// A report covers one process, which may have had no part in what the others did.
#[track_caller]
fn assert_used<T: PartialEq + Debug>(found: &[T], expected: &[T], what: impl Debug) {
    let is_right = match *PLACE {
        Some(_) => found.iter().all(|used| expected.contains(used)),
        None => found == expected,
    };
    assert!(is_right, "{found:?} ran, not {expected:?}: {what:?}");
}

/// How the processes of a job find and reach each other. None leaves this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    not(target_os = "linux"),
    expect(dead_code, reason = "jobs run only on Linux")
)]
pub(crate) enum Transport {
    /// By allfold's own variables, with no MPI.
    SharedMemory,
    /// Under `mpirun`, on one machine.
    Mpi,
    /// Under `mpirun`, on loopback TCP, each as a machine of its own.
    Tcp,
    /// Likewise, but the first two processes share a machine, and so do the next two.
    Pairs,
}

pub(crate) fn has_open_mpi(program: &str) -> bool {
    let says_so = |flag| {
        let output = Command::new(program).arg(flag).output();
        output.is_ok_and(|it| String::from_utf8_lossy(&it.stdout).contains("Open MPI"))
    };
    // `mpicc` gives the first to the compiler.
    says_so("--version") || says_so("--showme:version")
}

/// `mpirun`, up to its program. Two that start together must not share a `folder`, where they would
/// race to make the same session folder.
pub(crate) fn mpirun(processes: usize, transport: Transport, folder: &Path) -> Command {
    let mut mpirun = Command::new("mpirun");
    let carriers = match transport {
        Transport::Tcp | Transport::Pairs => "self,tcp",
        _ => "self,vader",
    };
    for setting in [
        ["pml", "ob1"],
        ["btl", carriers],
        // Containers do not let one process read another's memory.
        ["btl_vader_single_copy_mechanism", "none"],
        ["btl_tcp_if_include", "127.0.0.0/8"],
        ["oob_tcp_if_include", "127.0.0.0/8"],
        ["osc", "sm"],
        ["plm", "isolated"],
        ["mpi_yield_when_idle", "1"],
    ] {
        mpirun.arg("--mca").args(setting);
    }
    mpirun
        .args(["--oversubscribe", "--bind-to", "none"])
        .args(["-n", &processes.to_string(), "--timeout", "3000"])
        .env("OMPI_ALLOW_RUN_AS_ROOT", "1")
        .env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
        .env("TMPDIR", folder)
        .stdin(Stdio::null());
    if let Transport::Tcp | Transport::Pairs = transport {
        let each = 1 + u8::from(transport == Transport::Pairs);
        let script = format!("ALLFOLD_MACHINE=$((OMPI_COMM_WORLD_RANK / {each})) exec \"$@\"");
        mpirun.args(["sh", "-c", &script, "sh"]);
    }
    mpirun
}
