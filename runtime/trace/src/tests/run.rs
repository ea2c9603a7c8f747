//! Made-up runs whose every time is known, recorded through the real writer.

use std::ops::Range;
use std::path::Path;

use super::agreement::checked;
use crate::write::*;
use crate::{Progress, Trace, load};

pub(super) const US: u64 = 1000;
pub(super) const MS: u64 = 1000 * US;
pub(super) const BYTES: u64 = 1 << 20;
pub(super) const RANKS: u32 = 4;
/// From one thing's end to the start of the next.
pub(super) const HOP: u64 = 10 * US;

pub(super) fn header(ranks: Range<u32>) -> Header {
    let rank = |index| Rank {
        index,
        name: "Card \"X\"".into(),
        backend: "vulkan".into(),
    };
    Header {
        group: 0xabc,
        process: 0,
        machine: None,
        origin_unix_ns: 1_712_195_495_406_752_797,
        ranks: ranks.map(rank).collect(),
    }
}

pub(super) fn save(path: &Path, header: &Header, events: &[Event]) {
    let mut writer = Writer::create(path, header).unwrap();
    events.iter().for_each(|event| writer.write(event).unwrap());
    writer.finish().unwrap();
}

pub(super) fn bytes_of(name: &str, events: &[Event]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    save(&folder.path().join(name), &header(0..RANKS), events);
    std::fs::read(folder.path().join(name)).unwrap()
}

pub(super) fn record(events: &[Event]) -> Trace {
    checked(crate::load_bytes("run.json", &bytes_of("run.json", events)).unwrap())
}

pub(super) fn open(path: &Path) -> Trace {
    checked(load(&[path], &Progress::default()).unwrap())
}

pub(super) fn call(rank: u32, turn: u64, time_ns: Range<u64>) -> Call {
    Call {
        rank,
        collective: "all_reduce",
        name: CallName::Number(turn),
        turn: Some(turn),
        batch: Some(turn),
        dtype: Some("f32"),
        op: Some("sum"),
        bytes: BYTES,
        time_ns,
        error: None,
    }
}

pub(super) fn kernel(rank: u32, time_ns: Range<u64>) -> Event {
    Event::Compute(Compute {
        name: "backward".into(),
        site: Site::Kernel(Lane::Queue(rank)),
        submit_ns: time_ns.start,
        time_ns,
        timing: Timing::Device,
    })
}

pub(super) fn scope(rank: u32, name: &str, time_ns: Range<u64>) -> Event {
    Event::Compute(Compute {
        name: name.into(),
        site: Site::HostScope(Some(rank)),
        submit_ns: time_ns.start,
        time_ns,
        timing: Timing::Host,
    })
}

/// An all-reduce by the hub algorithm: each rank's marker and download, one fold, and uploads.
#[derive(Clone)]
pub(super) struct Hub {
    pub(super) turn: u64,
    pub(super) arrivals_ns: [u64; RANKS as usize],
    /// When each rank's queue has done its earlier work.
    pub(super) free_ns: [u64; RANKS as usize],
    pub(super) downloads_ns: [u64; RANKS as usize],
}

impl Hub {
    pub(super) const FOLD_NS: u64 = 2 * MS;
    pub(super) const COPY_NS: u64 = MS;

    pub(super) fn at(turn: u64, start_ns: u64) -> Self {
        Self {
            turn,
            arrivals_ns: [0, 1, 2, 3].map(|rank| start_ns + rank * US),
            free_ns: [0; RANKS as usize],
            downloads_ns: [Self::COPY_NS; RANKS as usize],
        }
    }

    pub(super) fn events(&self) -> Vec<Event> {
        let (batch, first_id) = (self.turn, self.turn * 100);
        let step = |id, lane, action, after: &[u64], submit_ns, time_ns| {
            let timing = if lane == Lane::Host {
                Timing::Host
            } else {
                Timing::Device
            };
            let after = after.into();
            Event::Step(Step {
                id,
                batch,
                lane,
                action,
                chunk: 0,
                after,
                submit_ns,
                time_ns,
                timing,
            })
        };
        let copy = |from, to| Action::Copy {
            from,
            to,
            bytes: BYTES,
            link: Some("host-import"),
        };
        let matched_ns = *self.arrivals_ns.iter().max().unwrap();
        let submit_ns = matched_ns + HOP;
        let (mut events, mut downloads, mut last) = (Vec::new(), Vec::new(), (0, 0, 0));
        for rank in 0..RANKS {
            let (id, lane) = (first_id + 2 * u64::from(rank), Lane::Queue(rank));
            let ready_ns = submit_ns.max(self.free_ns[rank as usize]);
            let end_ns = ready_ns + self.downloads_ns[rank as usize];
            let download = copy(Place::Rank(rank), Place::Host);
            events.push(step(
                id,
                lane,
                Action::Marker,
                &[],
                submit_ns,
                ready_ns..ready_ns,
            ));
            events.push(step(
                id + 1,
                lane,
                download,
                &[],
                submit_ns,
                ready_ns..end_ns,
            ));
            downloads.push(id + 1);
            last = last.max((end_ns, id + 1, rank));
        }
        let (fold, start_ns) = (first_id + 50, last.0 + HOP);
        let (action, folded_ns) = (Action::Reduce { bytes: BYTES }, start_ns + Self::FOLD_NS);
        // The host's step comes first in the file, as it does while timestamps are on their way.
        events.insert(
            0,
            step(
                fold,
                Lane::Host,
                action,
                &downloads,
                start_ns,
                start_ns..folded_ns,
            ),
        );
        events.push(Event::Relay(Relay {
            batch,
            rank: last.2,
            awaited: Some(last.1),
            released: Some(fold),
            time_ns: submit_ns..start_ns,
        }));
        let upload_ns = folded_ns + HOP..folded_ns + HOP + Self::COPY_NS;
        for rank in 0..RANKS {
            let (id, upload) = (
                fold + 1 + u64::from(rank),
                copy(Place::Host, Place::Rank(rank)),
            );
            events.push(step(
                id,
                Lane::Queue(rank),
                upload,
                &[fold],
                folded_ns,
                upload_ns.clone(),
            ));
            let time_ns = self.arrivals_ns[rank as usize]..upload_ns.start;
            events.push(Event::Call(call(rank, self.turn, time_ns)));
        }
        events.push(Event::Batch(Batch {
            id: batch,
            algorithm: "hub",
            engine: "host",
            chunk_bytes: BYTES,
            time_ns: matched_ns..upload_ns.start,
        }));
        events
    }
}
