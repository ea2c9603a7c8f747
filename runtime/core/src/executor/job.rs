//! A batch of matched calls as one request, with the memory behind the request's buffers.
//!
//! Tensors that are reduced together, as a list or by fusion, are the *segments* of one logical
//! buffer on each rank. The planner sees only the logical buffers. So it is with the [`Columns`] of
//! an all-gather.

use std::ops::Range;

use allfold_plan::{
    Call, Columns, Detail, Endpoint, Kernel, Operand, Ports, Request, Turn, UserBuffer, WORD_BYTES,
    flows,
};
use smallvec::SmallVec;

use crate::device::backend::{Ticket, UserCommands};
use crate::host;
use crate::memory::storage::View;
use crate::memory::work::Work;

pub(super) struct Job<'a> {
    batch: &'a [Turn<Box<Work>>],
    /// The request's buffers.
    buffers: SmallVec<[Buffer; 16]>,
    /// The segments of every logical buffer, if there are several.
    segments: Vec<Segment>,
    columns: Option<Columns>,
    /// Each party's, if they have weights.
    factors: Vec<f64>,
}

#[derive(Clone, Copy)]
struct Buffer {
    planned: UserBuffer,
    party: u32,
    /// Whether it is made of the party's outputs, and not its inputs.
    is_output: bool,
    /// Whether it also holds the other of the two.
    is_both: bool,
    has_commands: bool,
}

struct Segment {
    /// It starts on a kernel's unit, so that a copy's padding never reaches the next.
    bytes: Range<u64>,
    /// Its call, and its place in that call's list.
    turn: usize,
    view: usize,
}

/// The part of a step's range that lies in one segment.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    segment: usize,
    /// How far it starts after the step's range does.
    pub(super) skipped_bytes: u64,
    pub(super) bytes: u64,
}

impl<'a> Job<'a> {
    pub(super) fn new(batch: &'a [Turn<Box<Work>>]) -> Self {
        let calls = || batch[0].posts.iter().map(|post| &post.call);
        let mut job = Self {
            columns: Columns::of(calls()),
            factors: host::factors(calls()),
            batch,
            buffers: SmallVec::new(),
            segments: Vec::new(),
        };
        let posts = &batch[0].posts;
        for (party, post) in (0..).zip(posts) {
            match post.token.is_here() {
                true => job.add_party(party, &post.call),
                false => job.add_distant_party(party, &post.call),
            }
        }
        let here = posts.iter().position(|post| post.token.is_here());
        let party = here.expect("a process runs only its own batches");
        if batch.len() > 1 || posts[party].token.inputs.len() > 1 {
            let unit_bytes = Kernel::UNIT_BYTES * Request::widening(posts[party].call.wire);
            let mut end: u64 = 0;
            for (turn, calls) in batch.iter().enumerate() {
                for (view, tensor) in calls.posts[party].token.inputs.iter().enumerate() {
                    let start = end.next_multiple_of(unit_bytes);
                    end = start + tensor.bytes;
                    let bytes = start..end;
                    job.segments.push(Segment { bytes, turn, view });
                }
            }
        }
        job
    }

    /// The batch's number in a trace, which is the same in every process.
    pub(super) fn id(&self) -> u64 {
        self.batch[0].serial
    }

    /// Whether its calls have no buffers.
    pub(super) fn is_empty(&self) -> bool {
        self.buffers.is_empty()
    }

    fn add_party(&mut self, party: u32, call: &Call) {
        let mut users = (self.works(party)).filter_map(|work| work.user_commands.as_deref());
        let has_commands = users.any(|commands| !commands.is_submitted());
        if call.overlap_bytes.is_some() {
            // The sequencer lets ranges overlap only when one holds the other.
            let is_output = call.input <= call.output;
            return self.add_buffer(party, [is_output, true, has_commands], true);
        }
        // wgpu lets no dispatch bind one buffer both to read and to write.
        let are_apart = (self.side(party, false).zip(self.side(party, true)))
            .all(|(input, output)| !input.same_memory(output));
        self.add_buffer(party, [false, false, has_commands], are_apart);
        self.add_buffer(party, [true, false, false], true);
    }

    fn add_buffer(&mut self, party: u32, roles: [bool; 3], may_bind: bool) {
        let [is_output, is_both, has_commands] = roles;
        let mut views = self.side(party, is_output);
        let Some(first) = views.next() else { return };
        let mut planned = UserBuffer {
            rank: first.storage.member.rank,
            host: first.host_data().is_some(),
            bind: may_bind && first.can_bind(),
            concurrent: first.is_concurrent(),
        };
        for view in views {
            planned.host &= view.host_data().is_some();
            planned.bind = false;
            // The planner sees where steps end, but not where segments do.
            planned.concurrent &= view.is_concurrent() && !view.is_ragged() && !first.is_ragged();
        }
        if let Some(columns) = self.columns.as_ref().filter(|_| is_output) {
            planned.bind = false;
            planned.concurrent &= columns
                .widths_bytes()
                .all(|it| it.is_multiple_of(WORD_BYTES));
        }
        self.buffers.push(Buffer {
            planned,
            party,
            is_output,
            is_both,
            has_commands,
        });
    }

    /// No step of this process touches another's buffers, so it is enough that they exist.
    fn add_distant_party(&mut self, party: u32, call: &Call) {
        let planned = UserBuffer {
            rank: self.batch[0].ranks[party as usize],
            host: true,
            bind: false,
            concurrent: false,
        };
        for (elements, is_output) in [(call.input, false), (call.output, true)] {
            self.buffers.extend(elements.map(|_| Buffer {
                planned,
                party,
                is_output,
                is_both: false,
                has_commands: false,
            }));
        }
    }

    /// All that [`request`](Self::request) depends on, as the key of its plan. It takes no
    /// allocation for the calls of up to eight ranks, but for a large all-to-all.
    pub(super) fn shape(&self) -> SmallVec<[u64; 64]> {
        let (mut shape, posts) = (SmallVec::new(), &self.batch[0].posts);
        let word = |value: Option<u64>| value.map_or(0, |value| value.wrapping_mul(2) | 1);
        let call = &posts[0].call;
        let kinds = [
            call.collective as u64,
            word(call.dtype.map(|dtype| dtype as u64)) | word(call.wire.map(|it| it as u64)) << 8,
            word(call.op.map(|op| op as u64)) | word(call.weight_bits.map(|_| 0)) << 8,
            posts.len() as u64,
        ];
        shape.push(kinds.iter().fold(0, |all, kind| all << 16 | kind));
        shape.push(word(self.segments.last().map(|last| last.bytes.end)));
        shape.push(self.buffers.len() as u64);
        for buffer in &self.buffers {
            let UserBuffer {
                rank,
                host,
                bind,
                concurrent,
            } = buffer.planned;
            let (is_output, is_both) = (buffer.is_output, buffer.is_both);
            let flags = [
                host,
                bind,
                concurrent,
                is_output,
                is_both,
                buffer.has_commands,
            ];
            let owner = u64::from(rank) << 24 | u64::from(buffer.party);
            shape.push((flags.iter()).fold(owner, |all, &flag| all << 1 | u64::from(flag)));
        }
        for post in posts.iter().filter(|_| self.segments.is_empty()) {
            let overlap_bytes = post.call.overlap_bytes.map(|bytes| bytes as u64);
            shape.extend_from_slice(&[post.call.input, post.call.output, overlap_bytes].map(word));
            shape.extend_from_slice(post.call.detail.sends().unwrap_or_default());
        }
        if let Detail::Rows(rows) = call.detail {
            shape.push(rows);
        }
        shape
    }

    /// What the planner is asked for.
    pub(super) fn request(&self) -> Request {
        let calls = Vec::from_iter(self.batch[0].posts.iter().map(|post| &post.call));
        let mut ports = vec![Ports::default(); calls.len()];
        for (index, buffer) in (0..).zip(&self.buffers) {
            let party = buffer.party as usize;
            let after_bytes = calls[party].overlap_bytes.filter(|_| buffer.is_both);
            let at = |offset_bytes: i64| Endpoint {
                buffer: index,
                offset_bytes: offset_bytes.max(0) as u64,
            };
            if buffer.is_both || !buffer.is_output {
                ports[party].input = Some(at(after_bytes.unwrap_or(0)));
            }
            if buffer.is_both || buffer.is_output {
                ports[party].output = Some(at(-after_bytes.unwrap_or(0)));
            }
        }
        let (&Call { dtype, wire, .. }, reduction) = (calls[0], calls[0].reduction(calls.len()));
        let whole = self.segments.last().map(|last| Call {
            input: dtype.map(|dtype| last.bytes.end / dtype.bytes()),
            dtype,
            wire,
            ..Call::new(calls[0].collective)
        });
        let with_commands = self.buffers.iter().filter(|buffer| buffer.has_commands);
        Request {
            buffers: self.buffers.iter().map(|buffer| buffer.planned).collect(),
            flows: flows(&whole.as_ref().map_or(calls, |whole| vec![whole]), &ports),
            reduction,
            wire,
            column_bytes: (self.columns.as_ref()).and_then(|it| it.widths_bytes().min()),
            inexact_ranks: Vec::new(),
            ranks_with_commands: with_commands.map(|buffer| buffer.planned.rank).collect(),
        }
    }

    /// What a fold multiplies `operand` by.
    pub(super) fn weight(&self, operand: &Operand) -> f64 {
        let factor = self.factors.get(operand.source as usize);
        factor.copied().filter(|_| !operand.partial).unwrap_or(1.0)
    }

    /// The columns that the range `at` lies in, if any.
    fn columns_at(&self, at: Endpoint) -> Option<&Columns> {
        (self.columns.as_ref()).filter(|_| self.buffers[at.buffer as usize].is_output)
    }

    fn works(&self, party: u32) -> impl Iterator<Item = &'a Work> + use<'a> {
        (self.batch.iter()).map(move |turn| &*turn.posts[party as usize].token)
    }

    fn side(&self, party: u32, is_output: bool) -> impl Iterator<Item = &'a View> + use<'a> {
        self.works(party).flat_map(move |work| work.side(is_output))
    }

    /// A rank that sends to itself is two parties.
    fn works_of(&self, rank: u32) -> impl Iterator<Item = &'a Work> {
        let parties = (0..).zip(self.batch[0].ranks.iter());
        (parties.filter(move |&(_, &other)| other == rank)).flat_map(|(party, _)| self.works(party))
    }

    /// The marker that stands for all of `rank`'s calls, if each submitted one when it started.
    pub(super) fn early_marker(&self, rank: u32) -> Option<Ticket> {
        (self.works_of(rank)).try_fold(0, |last, work| Some(work.marker?.max(last)))
    }

    /// What the user has left to `rank`'s marker, and has not gone yet.
    pub(super) fn user_commands(&self, rank: u32) -> impl Iterator<Item = &'a dyn UserCommands> {
        let all = (self.works_of(rank)).filter_map(|work| work.user_commands.as_deref());
        all.filter(|commands| !commands.is_submitted())
    }

    /// The segments of one of the request's buffers.
    pub(super) fn views(&self, buffer: u32) -> impl Iterator<Item = &'a View> + use<'a> {
        let buffer = self.buffers[buffer as usize];
        self.side(buffer.party, buffer.is_output)
    }

    /// Cuts a step's `bytes` of elements at the ends of segments or rows. `user` is its last place in
    /// the user's memory. With several segments the call is an all-reduce, so all have one offset.
    pub(super) fn pieces(&self, user: Option<Endpoint>, bytes: u64) -> impl Iterator<Item = Piece> {
        let (start, segments) = match user {
            Some(at) => (at.offset_bytes, &self.segments[..]),
            None => (0, &[][..]),
        };
        let columns = user.and_then(|at| self.columns_at(at));
        let rows = (columns.into_iter()).flat_map(move |it| it.cut(start..start + bytes));
        let whole = (segments.is_empty() && columns.is_none()).then_some(start..start + bytes);
        let whole = whole.into_iter().chain(rows).map(move |range| Piece {
            segment: 0,
            skipped_bytes: range.start - start,
            bytes: range.end - range.start,
        });
        let first = segments.partition_point(|segment| segment.bytes.end <= start);
        let cut = ((first..).zip(segments[first..].iter().map(|segment| &segment.bytes)))
            .take_while(move |(_, range)| range.start < start + bytes)
            .filter(|(_, range)| !range.is_empty())
            .map(move |(segment, range)| Piece {
                segment,
                skipped_bytes: range.start.saturating_sub(start),
                bytes: range.end.min(start + bytes) - range.start.max(start),
            });
        whole.chain(cut)
    }

    /// The view that holds `piece` of a range that starts `at`, and the piece's offset in it.
    pub(super) fn locate(&self, at: Endpoint, piece: Piece) -> (&'a View, u64) {
        let (start, turn, view) = (self.segments.get(piece.segment))
            .map_or((0, 0, 0), |it| (it.bytes.start, it.turn, it.view));
        let buffer = self.buffers[at.buffer as usize];
        let work = &self.batch[turn].posts[buffer.party as usize].token;
        let view = &work.side(buffer.is_output)[view];
        let offset_bytes = at.offset_bytes + piece.skipped_bytes - start;
        let offset_bytes =
            (self.columns_at(at)).map_or(offset_bytes, |it| it.locate(offset_bytes).start);
        assert!(
            offset_bytes + piece.bytes <= view.bytes,
            "a step leaves its buffer"
        );
        (view, offset_bytes)
    }
}
