//! Sorts tracks into ranks.

use std::collections::BTreeMap;

use crate::read::collect::{Collector, Source};
use crate::read::file::File;
use crate::{FIRST_HOST_PID, Group, GroupId, Trace, Track, TrackId};

/// allfold's tracks, from the top.
const ORDER: [&str; 10] = [
    "calls", "batches", "queue", "upload", "download", "engine", "send", "receive", "relays",
    "scopes",
];

/// Whose a track is, in the order of drawing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owner<'a> {
    Rank(u32),
    /// The device of a file that names no rank.
    Device,
    Host(u64),
    Process(&'a str),
}

pub(super) fn arrange(trace: &mut Trace, collector: &Collector) {
    let foreign = foreign_owners(collector);
    let mut members = BTreeMap::<_, Vec<TrackId>>::new();
    for (id, source) in (0..).map(TrackId).zip(&collector.sources) {
        let owner = match collector.files[source.file].recording {
            None => foreign[source.file],
            Some(_) => match source.pid.parse() {
                Ok(pid @ 1..FIRST_HOST_PID) => Some(Owner::Rank(pid as u32 - 1)),
                Ok(pid @ FIRST_HOST_PID..) => Some(Owner::Host(pid - FIRST_HOST_PID)),
                _ => None,
            },
        };
        if source.has_spans {
            let owner = owner.unwrap_or(Owner::Process(&source.pid));
            members.entry((owner, source.file)).or_default().push(id);
        }
        trace.tracks.push(Track {
            name: track_name(source),
            group: GroupId(0),
            has_work: source.has_work,
            rows: Vec::new(),
        });
    }
    let source = |id: &TrackId| &collector.sources[id.0 as usize];
    let mut previous = None::<(Owner<'_>, &File)>;
    for ((owner, file), mut tracks) in members {
        let file = &collector.files[file];
        tracks.sort_by_key(|id| position(source(id), file));
        let mut group = describe(owner, file, &source(&tracks[0]).pid);
        if let (Some((same, other)), Owner::Rank(rank)) = (previous, owner)
            && same == owner
        {
            // allfold's trace and PyTorch's show two sides of one rank.
            if file.recording.is_some() == other.recording.is_some() {
                let what = format!("rank {rank} is also in {}", other.path.display());
                trace.warnings.push(file.warning(&what));
            }
            group.name = format!("{} ({})", group.name, file_name(file));
        }
        previous = Some((owner, file));
        let mut devices = tracks.iter().map(source).filter(|s| s.has_work);
        let first = devices.next();
        let has_several = devices.any(|device| Some(&device.pid) != first.map(|s| &s.pid));
        for id in &tracks {
            let track = &mut trace.tracks[id.0 as usize];
            track.group = GroupId(trace.groups.len() as u32);
            if has_several && track.has_work {
                track.name = format!("GPU {} {}", source(id).pid, track.name);
            }
        }
        trace.groups.push(Group { tracks, ..group });
    }
}

/// For each file of another profiler that is one rank, which. Several files that all name none are
/// numbered in order.
fn foreign_owners(collector: &Collector) -> Vec<Option<Owner<'static>>> {
    let files = &collector.files;
    let mut is_rank: Vec<_> = files.iter().map(|file| file.rank.is_some()).collect();
    for source in &collector.sources {
        is_rank[source.file] |= source.has_work && files[source.file].recording.is_none();
    }
    let is_anonymous = |file: &File| file.rank.is_none() && file.recording.is_none();
    let count = is_rank.iter().filter(|&&is_rank| is_rank).count();
    let is_numbered = count > 1 && files.iter().all(is_anonymous);
    let mut numbers = 0..;
    let mut owner = |file: &File| match is_numbered {
        true => numbers.next().map_or(Owner::Device, Owner::Rank),
        false => file.rank.map_or(Owner::Device, Owner::Rank),
    };
    (files.iter().zip(is_rank))
        .map(|(file, is_rank)| is_rank.then(|| owner(file)))
        .collect()
}

fn describe(owner: Owner<'_>, file: &File, pid: &str) -> Group {
    let process = file.process_names.get(pid).cloned().unwrap_or_default();
    let (name, detail) = match owner {
        Owner::Rank(rank) if file.recording.is_some() => (format!("rank {rank}"), process),
        Owner::Rank(rank) => (format!("rank {rank}"), file.device.clone()),
        Owner::Device => ("device".into(), file.device.clone()),
        Owner::Host(0) => ("host".into(), process),
        Owner::Host(number) => (format!("host {number}"), process),
        Owner::Process(pid) => (format!("process {pid}"), process),
    };
    Group {
        rank: match owner {
            Owner::Rank(rank) => Some(rank),
            _ => None,
        },
        is_host: matches!(owner, Owner::Host(_)),
        is_cpu: file.cpu_pids.contains(pid),
        name,
        detail,
        tracks: Vec::new(),
        recording: file.recording,
        process: file.process,
    }
}

fn file_name(file: &File) -> std::borrow::Cow<'_, str> {
    file.path.file_name().unwrap_or_default().to_string_lossy()
}

fn track_name(source: &Source) -> String {
    let is_number = source.tid.parse::<i64>().is_ok();
    match &source.name {
        Some(name) if !name.is_empty() => name.clone(),
        _ if is_number && source.has_work => format!("stream {}", source.tid),
        _ if is_number || source.tid.is_empty() => format!("thread {}", source.tid),
        _ => source.tid.clone(),
    }
}

/// Streams come before threads, and numbers before words.
fn position<'a>(source: &'a Source, file: &File) -> impl Ord + use<'a> {
    let class = match file.recording {
        Some(_) => (ORDER
            .iter()
            .position(|&name| source.name.as_deref() == Some(name)))
        .unwrap_or(ORDER.len()),
        None => usize::from(!source.has_work),
    };
    let natural = |id: &'a str| (id.parse().unwrap_or(i64::MAX), id);
    (class, natural(&source.pid), natural(&source.tid))
}
