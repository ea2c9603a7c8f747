//! The floor for a collective without arithmetic: its copies alone, in plain wgpu.
//!
//! Through host memory, each byte that another rank needs must leave its device once and enter each
//! device that needs it once, and a rank's own part is one local copy unless it is in place. Each
//! rank makes just those copies, in one submit, with no wait for another rank and no copy by the
//! host. So the uploads carry stale bytes, and there is no result to check.

use std::collections::BTreeSet;
use std::time::Duration;

use allfold::Group;
use allfold::wgpu30::wgpu::{self, BufferUsages as Usage};

use crate::base::error::Result;
use crate::measure::case::Case;
use crate::measure::gpu::{self, Gpu, Location};
use crate::measure::operands::Operands;
use crate::measure::pattern::Sample;

const CHUNK_BYTES: u64 = 1 << 20;
/// The staging buffers that a rank reuses, in each direction.
const SLOTS: usize = 3;

/// A copy of one part, by the offsets of its ends in the rank's input and output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Move {
    Download { from: u64 },
    Upload { to: u64 },
    Local { from: u64, to: u64 },
}

/// Where it comes from, where it goes, and its bytes.
type Chunk = (Location, Location, u64);

pub(super) struct Copies {
    ranks: Vec<(Gpu, Vec<Chunk>)>,
    timeout: Duration,
}

impl Copies {
    /// `operands` are plain buffers.
    pub(super) fn new<T: Sample>(
        group: &Group,
        case: Case,
        operands: &Operands<T>,
        timeout: Duration,
    ) -> Result<Self> {
        let (inputs, outputs) = (
            gpu::locations(&operands.inputs)?,
            gpu::locations(&operands.outputs)?,
        );
        let mut ranks = Vec::new();
        for (rank, moves) in group.ranks().iter().zip(moves(case)) {
            let slots = |label, usage| -> Result<Vec<_>> {
                let bytes = CHUNK_BYTES.min(case.part_bytes());
                (0..SLOTS)
                    .map(|_| gpu::buffer(rank, label, bytes, usage))
                    .collect()
            };
            let downloads = slots("download slot", Usage::MAP_READ | Usage::COPY_DST)?;
            let uploads = slots("upload slot", Usage::MAP_WRITE | Usage::COPY_SRC)?;
            let (mut downloads, mut uploads) = (downloads.iter().cycle(), uploads.iter().cycle());
            let slot = |buffer: Option<&wgpu::Buffer>| Location {
                buffer: buffer.expect("a cycle has no end").clone(),
                offset_bytes: 0,
            };
            let mut chunks = Vec::new();
            for start in (0..case.part_bytes()).step_by(CHUNK_BYTES as usize) {
                let at = |locations: &[Option<Location>], offset_bytes: u64| {
                    let mut location = locations[rank.index()].clone().expect("a move uses it");
                    location.offset_bytes += offset_bytes + start;
                    location
                };
                for &each in &moves {
                    let (from, to) = match each {
                        Move::Download { from } => (at(&inputs, from), slot(downloads.next())),
                        Move::Upload { to } => (slot(uploads.next()), at(&outputs, to)),
                        Move::Local { from, to } => (at(&inputs, from), at(&outputs, to)),
                    };
                    chunks.push((from, to, CHUNK_BYTES.min(case.part_bytes() - start)));
                }
            }
            ranks.push((Gpu::of(rank)?, chunks));
        }
        Ok(Self { ranks, timeout })
    }

    pub(super) fn run(&self) -> Result<()> {
        for (gpu, chunks) in &self.ranks {
            gpu.submit(|encoder| {
                for (from, to, bytes) in chunks {
                    let (source, target) = (from.offset_bytes, to.offset_bytes);
                    encoder.copy_buffer_to_buffer(&from.buffer, source, &to.buffer, target, *bytes);
                }
            });
        }
        (self.ranks.iter()).try_for_each(|(gpu, _)| gpu.wait(self.timeout))
    }
}

/// The least that each rank must copy.
fn moves(case: Case) -> Vec<BTreeSet<Move>> {
    let mut moves = vec![BTreeSet::new(); case.ranks];
    for rank in 0..case.ranks {
        for (index, part) in (0..).zip(case.output(rank)) {
            let source = part.rank.expect("nothing is folded");
            let from = part.first as u64 * case.element_type.bytes();
            let to = index * case.part_bytes();
            if source != rank {
                moves[source].insert(Move::Download { from });
                moves[rank].insert(Move::Upload { to });
            } else if !case.in_place {
                moves[rank].insert(Move::Local { from, to });
            }
        }
    }
    moves
}

#[cfg(test)]
mod tests {
    use super::Move::{Download, Local, Upload};
    use super::*;
    use crate::base::collective::Collective;

    #[test]
    fn a_byte_leaves_its_device_once_and_enters_each_other_once() {
        let of_rank_0 = |collective, in_place| {
            let case = Case {
                collective,
                element_type: allfold_plan::DType::F32,
                op: allfold::Op::Sum,
                root: 0,
                ranks: 3,
                count: 2,
                in_place,
                wire: None,
            };
            Vec::from_iter(moves(case).remove(0))
        };
        let down = |from| Download { from };
        let (first, second) = (Upload { to: 8 }, Upload { to: 16 });
        let local = Local { from: 0, to: 0 };
        assert_eq!(of_rank_0(Collective::Broadcast, true), [down(0)]);
        assert_eq!(
            of_rank_0(Collective::AllGather, true),
            [down(0), first, second]
        );
        assert_eq!(
            of_rank_0(Collective::AllToAll, false),
            [down(8), down(16), first, second, local]
        );
    }
}
