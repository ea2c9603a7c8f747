//! Lets a test run unchanged in each process of a job, with the ranks that it asks for dealt
//! over those. Outside a job, this process has them all.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::ops::Range;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use allfold::{Builder, Engine, Group, Link, LinkInfo, Op, Pending, Rank, Report, Result};

use super::buffers::upload;
use super::drivers::TIMEOUT;
use super::hardware::has_cuda;
pub(crate) use super::launchers::{Transport, has_open_mpi, mpirun};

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
    let any = |names: [_; 3]| names.into_iter().find_map(number);
    let place = Place {
        job: number(NUMBER)?,
        process: any(["ALLFOLD_PROCESS", "OMPI_COMM_WORLD_RANK", "PMI_RANK"])?,
        processes: any(["ALLFOLD_PROCESSES", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])?,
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

/// What a process prints before the name of a test that needs a smaller job.
pub(crate) const TOO_FEW_RANKS: &str = "TOO FEW RANKS: ";

/// Whether some process of the job would have none of `total` ranks, which it then prints. A lone
/// rank is no group to spread, and the tests that start jobs choose their own sizes.
pub(super) fn is_too_few(total: usize) -> bool {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or_default();
    let is_too_few =
        PLACE.is_some_and(|it| (2..it.processes).contains(&total)) && !test.contains("processes::");
    if is_too_few {
        println!("{TOO_FEW_RANKS}{test};");
    }
    is_too_few
}

pub(crate) trait Spread {
    /// [`Builder::ranks`], counted over all processes. Too few make a group in each.
    fn spread(self, total: usize) -> Self;
}

impl Spread for Builder {
    fn spread(self, total: usize) -> Self {
        match (is_too_few(total), share(total)) {
            (false, Some(ranks)) => self.ranks(ranks.len()),
            _ => self.one_process().ranks(total),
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

/// Runs `work` if rank `index` of the whole `group` is in this process. All processes then wait for
/// each other, so steps keep their order as they do on one thread.
pub(crate) fn by_rank<'a, T>(
    group: &'a Group,
    index: usize,
    work: impl FnOnce(&'a Rank) -> Result<T>,
) -> Result<Option<T>> {
    let value = position(group, index).map(|at| work(&group.ranks()[at]));
    let value = value.transpose()?;
    in_step(group).map(|()| value)
}

/// Waits for the other processes of the whole `group`, with no call on it.
pub(crate) fn in_step(group: &Group) -> Result<()> {
    if group.ranks().len() < group.size() {
        // Listing the adapters of its instance would disturb a GL rank that has a call under way.
        let builder = allfold::internal::without_wgpu(Group::builder());
        builder.devices("cpu").build()?.barrier()?;
    }
    Ok(())
}

/// Waits for those of `calls` that this process has started.
pub(crate) fn finish(calls: impl IntoIterator<Item = Option<Pending>>) -> Result<()> {
    (calls.into_iter().flatten()).try_for_each(|call| call.wait().map(drop))
}

/// Another process may have ended `group`, and the news takes a moment.
pub(crate) fn hear_of_end(group: &Group) {
    let start = Instant::now();
    while PLACE.is_some() && group.synchronize().is_ok() {
        assert!(start.elapsed() < TIMEOUT, "the group never ended");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Splits `group` by `colors`, one for each of its ranks, and gives this process's parts by color.
pub(crate) fn parts(group: &Group, colors: &[Option<usize>]) -> Result<BTreeMap<usize, Group>> {
    let own = &colors[here(group)];
    let colors = BTreeSet::from_iter(own.iter().flatten().copied());
    let parts = group.split(own)?;
    assert_eq!(parts.len(), colors.len());
    Ok(colors.into_iter().zip(parts).collect())
}

/// Each pair of a rank of this process and a rank of another, with its link.
pub(crate) fn links_across(group: &Group) -> Vec<(usize, usize, LinkInfo)> {
    let others = || (0..group.size()).filter(|other| !here(group).contains(other));
    let pairs = here(group).flat_map(|own| others().map(move |other| (own, other)));
    (pairs.map(|(a, b)| (a, b, group.link(a, b).unwrap()))).collect()
}

/// Checks that a call's data crossed exactly `links`. A report covers one process, so in a job those
/// of all count together, and where two processes can't have a link, another may take its place.
#[track_caller]
pub(crate) fn assert_links(group: &Group, report: Report, links: &[Link], what: impl Debug) {
    let found = report.links();
    if group.ranks().len() == group.size() {
        return assert_eq!(found, links, "{what:?}");
    }
    let substitutes = |(.., pair): (_, _, LinkInfo)| match pair.link() {
        // A call that leaves the machine passes through host memory within it too.
        Link::Mpi if links == [Link::OpaqueFd] => vec![Link::Mpi, Link::HostImport],
        Link::Mpi => vec![Link::Mpi],
        Link::HostImport if has_cuda() && !links.contains(&Link::Staged) => vec![Link::HostImport],
        Link::Staged if pair.reason().contains("shared pages are refused") => vec![Link::Staged],
        _ => Vec::new(),
    };
    let substitutes = Vec::from_iter(links_across(group).into_iter().flat_map(substitutes));
    let is_allowed = |link| links.contains(link) || substitutes.contains(link);
    assert!(
        found.iter().all(is_allowed),
        "{found:?} ran, not {links:?}: {what:?}"
    );

    let mut facts = vec![!found.is_empty(), !substitutes.is_empty()];
    facts.extend(links.iter().map(|link| found.contains(link)));
    let facts = upload(group, |_| facts.iter().map(|&it| u8::from(it)).collect()).unwrap();
    group.all_reduce(&facts, Op::Max).unwrap();
    let anywhere = Vec::from_iter(facts[0].to_vec().unwrap().into_iter().map(|it| it == 1));
    assert_eq!(
        anywhere[0],
        !links.is_empty(),
        "whether any link ran: {what:?}"
    );
    let is_whole = anywhere[1] || !anywhere[2..].contains(&false);
    assert!(is_whole, "one of {links:?} ran in no process: {what:?}");
}

/// Checks that exactly `engines` did arithmetic. In a job, this process may have had no part in it.
#[track_caller]
pub(crate) fn assert_engines(report: Report, engines: &[Engine], what: impl Debug) {
    let found = report.engines();
    let is_right = match *PLACE {
        Some(_) => found.iter().all(|used| engines.contains(used)),
        None => found == engines,
    };
    assert!(is_right, "{found:?} ran, not {engines:?}: {what:?}");
}
