//! Made-up runs whose every time is known, for the tests and the benchmark.

use std::ops::Range;
use std::path::Path;

use allfold_trace::write::{
    Action, Batch, Call, CallName, Compute, Event, Header, Lane, Rank, Site, Step, Writer,
};
use allfold_trace::{Place, Timing};

/// The length of a round in units: compute, then an all-reduce for which the last rank is late.
pub(crate) const ROUND: u64 = 20;
const BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct MadeUp {
    pub(crate) ranks: u32,
    pub(crate) chunks: u64,
    pub(crate) unit_ns: u64,
}

impl MadeUp {
    pub(crate) fn create(&self, path: &Path) -> Writer {
        let rank = |index| Rank {
            index,
            name: "made up".to_owned(),
            backend: "none".to_owned(),
        };
        let header = Header {
            ranks: (0..self.ranks).map(rank).collect(),
            ..Header::default()
        };
        Writer::create(path, &header).unwrap()
    }

    pub(crate) fn write(&self, path: &Path, rounds: u64) {
        let mut writer = self.create(path);
        (0..rounds).for_each(|round| self.round(&mut writer, round));
        writer.finish().unwrap();
    }

    /// Each rank computes from 0 to 4 and calls, but the last computes until 10. From there each
    /// chunk is downloaded, reduced and uploaded, beside compute from 10 to 12. Odd rounds take a
    /// unit longer.
    pub(crate) fn round(&self, writer: &mut Writer, round: u64) {
        let at = |units| (round * ROUND + units) * self.unit_ns;
        let mut write = |event| writer.write(&event).unwrap();
        let (start_ns, end_ns) = (at(10), at(16 + round % 2));
        let stage_ns = (end_ns - start_ns) / (self.chunks + 2);
        write(Event::Batch(Batch {
            id: round,
            algorithm: "two-shot",
            engine: "device",
            chunk_bytes: BYTES,
            time_ns: start_ns..end_ns,
        }));
        for rank in 0..self.ranks {
            let arrival_ns = at(if rank + 1 == self.ranks { 10 } else { 4 });
            write(compute("forward", rank, at(0)..arrival_ns));
            write(compute("backward", rank, at(10)..at(12)));
            write(Event::Call(Call {
                rank,
                collective: "all_reduce",
                name: CallName::Number(round),
                turn: Some(round),
                batch: Some(round),
                dtype: Some("f32"),
                op: Some("sum"),
                bytes: BYTES * self.chunks,
                time_ns: arrival_ns..end_ns,
                error: None,
            }));
            let stages = [
                (Lane::Download(rank), copy(Place::Rank(rank), Place::Host)),
                (Lane::Queue(rank), Action::Reduce { bytes: BYTES }),
                (Lane::Upload(rank), copy(Place::Host, Place::Rank(rank))),
            ];
            for chunk in 0..self.chunks {
                let first_id =
                    ((round * u64::from(self.ranks) + u64::from(rank)) * self.chunks + chunk) * 3;
                for (&(lane, action), stage) in stages.iter().zip(0..) {
                    let begin_ns = start_ns + (chunk + stage) * stage_ns;
                    // Uneven, so that no two steps touch and none can be merged with the next.
                    let length_ns = stage_ns * (5 + (first_id + stage) % 5) / 10;
                    write(Event::Step(Step {
                        id: first_id + stage,
                        batch: round,
                        lane,
                        action,
                        chunk: chunk as u32,
                        after: (stage > 0)
                            .then(|| first_id + stage - 1)
                            .into_iter()
                            .collect(),
                        submit_ns: start_ns,
                        time_ns: begin_ns..begin_ns + length_ns,
                        timing: Timing::Device,
                    }));
                }
            }
        }
    }
}

fn copy(from: Place, to: Place) -> Action {
    Action::Copy {
        from,
        to,
        bytes: BYTES,
        link: Some("staged"),
    }
}

pub(crate) fn compute(name: &str, rank: u32, time_ns: Range<u64>) -> Event {
    Event::Compute(Compute {
        name: name.into(),
        site: Site::DeviceScope(Lane::Queue(rank)),
        submit_ns: time_ns.start,
        time_ns,
        timing: Timing::Device,
    })
}
