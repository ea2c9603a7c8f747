//! What a plan must achieve. Every collective is a set of flows, so algorithms know no collective.

use smallvec::SmallVec;

use crate::{DType, Reduction};

/// Kernels bind buffers at multiples of this offset, the strictest that wgpu allows a device.
pub const BIND_ALIGNMENT: u64 = 256;

/// wgpu's queue rewrites a whole word to change a part of it. A copy queue, which runs beside it,
/// therefore never gets a range that shares a word with a neighbour.
pub const WORD_BYTES: u64 = 4;

/// A range of the user's memory that takes part in a request. Two never overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UserBuffer {
    /// Its owner.
    pub rank: u32,
    /// Whether the host can read and write it at full speed.
    pub host: bool,
    /// Whether its rank's kernels can bind it, from its start and each [`BIND_ALIGNMENT`] on.
    pub bind: bool,
    /// Whether its rank has copy queues that can reach it, and it starts on a word.
    pub concurrent: bool,
}

/// A position in one of [`Request::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    /// The buffer's index.
    pub buffer: u32,
    /// The position in it.
    pub offset_bytes: u64,
}

impl Endpoint {
    /// The position `bytes` further on.
    pub fn advanced(self, bytes: u64) -> Self {
        Self {
            offset_bytes: self.offset_bytes + bytes,
            ..self
        }
    }
}

/// Equal ranges that become one, which several ranges receive.
///
/// A destination is either exactly a source of the same flow or apart from every other range of
/// the request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    /// The operands in tree order, or the one range to copy when there is no reduction.
    pub sources: SmallVec<[Endpoint; 4]>,
    /// Where the result goes.
    pub destinations: SmallVec<[Endpoint; 4]>,
    /// The length of each range.
    pub bytes: u64,
}

/// The input of the planner.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Request {
    /// The memory that the flows refer to.
    pub buffers: SmallVec<[UserBuffer; 8]>,
    /// What must move.
    pub flows: Vec<Flow>,
    /// The arithmetic of every flow, or `None` for plain copies.
    pub reduction: Option<Reduction>,
    /// The type of the flows' elements, if the buffers hold them as f32. The flows measure in this
    /// type, so each of their ranges stands for one of the user's that is twice as far in and as long.
    pub wire: Option<DType>,
    /// If the outputs are [`Columns`](crate::Columns), the least width. A step that writes one is a
    /// copy for each row.
    pub column_bytes: Option<u64>,
    /// The ranks whose kernels are known to get this reduction wrong.
    pub inexact_ranks: Vec<u32>,
    /// The ranks whose calls came with commands of the user's, which their markers are to submit.
    pub ranks_with_commands: Vec<u32>,
}

/// The most rows in a chunk, which bounds the commands of a submit.
const CHUNK_ROWS: u64 = 4096;

impl Request {
    /// How many of the user's bytes a byte of a flow stands for.
    pub const fn widening(wire: Option<DType>) -> u64 {
        match wire {
            Some(wire) => DType::F32.bytes() / wire.bytes(),
            None => 1,
        }
    }

    /// Where an endpoint of a flow lies in the user's memory.
    pub(crate) fn in_buffer(&self, at: Endpoint) -> Endpoint {
        Endpoint {
            offset_bytes: at.offset_bytes * Self::widening(self.wire),
            ..at
        }
    }

    /// A kernel touches whole multiples of this in the user's memory.
    pub(crate) fn user_unit_bytes(&self) -> u64 {
        crate::Kernel::UNIT_BYTES * Self::widening(self.wire)
    }

    /// The longest chunk that its outputs allow.
    pub(crate) fn most_chunk_bytes(&self) -> u64 {
        (self.column_bytes).map_or(u64::MAX, |bytes| bytes.saturating_mul(CHUNK_ROWS))
    }

    pub(crate) fn rank_of(&self, endpoint: Endpoint) -> u32 {
        self.buffers[endpoint.buffer as usize].rank
    }

    /// The length of each of the `shares` that a flow is cut into, one for each folding rank.
    pub(crate) fn share_bytes(flow: &Flow, shares: usize) -> u64 {
        let bytes = flow.bytes.div_ceil(shares as u64);
        bytes.next_multiple_of(BIND_ALIGNMENT)
    }

    /// The source at which the ring's chain ends for the byte at `offset_bytes` of `flow`. It
    /// depends on nothing that tuning changes, which keeps ring results equal between runs.
    pub(crate) fn ring_end(&self, flow: &Flow, offset_bytes: u64) -> usize {
        match flow.destinations[..] {
            [only] => (flow.sources.iter())
                .position(|&source| self.rank_of(source) == self.rank_of(only))
                .unwrap_or(0),
            _ => (offset_bytes / Self::share_bytes(flow, flow.sources.len())) as usize,
        }
    }
}
