//! A batch of matched calls as one request, with the memory behind the request's buffers.
//!
//! Tensors that are reduced together, as a list or by fusion, are the *segments* of one logical
//! buffer on each rank. The planner sees only the logical buffers.

use std::ops::Range;

use allfold_plan::{Call, Endpoint, Kernel, Ports, Reduction, Request, Turn, UserBuffer, flows};
use smallvec::SmallVec;

use crate::device::backend::{Ticket, UserCommands};
use crate::memory::storage::View;
use crate::memory::work::Work;

type Views<'a> = Vec<&'a View>;

pub(super) struct Job<'a> {
    pub(super) request: Request,
    /// The segments of each of the request's buffers. Those of other processes have none.
    buffers: Vec<Views<'a>>,
    /// Where the segments lie in every logical buffer, if there are several. Each starts on a
    /// kernel's unit, so that a copy's padding never reaches the next.
    segments: Vec<Range<u64>>,
    batch: &'a [Turn<Work>],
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
    pub(super) fn new(batch: &'a [Turn<Work>]) -> Self {
        let first = &batch[0];
        let mut job = Self {
            request: Request::default(),
            buffers: Vec::new(),
            segments: Vec::new(),
            batch,
        };
        let mut ports = SmallVec::<[Ports; 8]>::new();
        for (party, post) in first.posts.iter().enumerate() {
            let works = || batch.iter().map(|turn| &turn.posts[party].token);
            let inputs = works().flat_map(|work| &work.inputs).collect();
            let outputs = works().flat_map(|work| &work.outputs).collect();
            ports.push(match post.token.is_here() {
                true => job.add_party(&post.call, inputs, outputs),
                false => job.add_distant_party(&post.call, first.ranks[party]),
            });
        }
        let calls: SmallVec<[&Call; 8]> = first.posts.iter().map(|post| &post.call).collect();
        job.request.reduction = calls[0]
            .dtype
            .zip(calls[0].op)
            .map(|(dtype, op)| Reduction {
                dtype,
                op,
                ranks: calls.len() as u32,
            });
        job.request.flows = match job.buffers.iter().find(|views| !views.is_empty()) {
            Some(views) if views.len() > 1 || batch.len() > 1 => {
                let mut end: u64 = 0;
                for view in views {
                    let start = end.next_multiple_of(Kernel::UNIT_BYTES);
                    end = start + view.bytes;
                    job.segments.push(start..end);
                }
                let whole = Call {
                    input: calls[0].dtype.map(|dtype| end / dtype.bytes()),
                    dtype: calls[0].dtype,
                    ..Call::new(calls[0].collective)
                };
                flows(&[&whole], &ports)
            }
            _ => flows(&calls, &ports),
        };
        job
    }

    /// The batch's number in a trace, which is the same in every process.
    pub(super) fn id(&self) -> u64 {
        self.batch[0].serial
    }

    fn add_party(&mut self, call: &Call, inputs: Views<'a>, outputs: Views<'a>) -> Ports {
        let Some(after_bytes) = call.overlap_bytes else {
            // wgpu lets no dispatch bind one buffer both to read and to write.
            let apart = inputs.iter().zip(&outputs).all(|(a, b)| !a.same_memory(b));
            return Ports {
                input: self.add_buffer(inputs, apart),
                output: self.add_buffer(outputs, true),
            };
        };
        // The sequencer lets ranges overlap only when one holds the other.
        let both = self.add_buffer(
            if call.input > call.output {
                inputs
            } else {
                outputs
            },
            true,
        );
        Ports {
            input: both.map(|at| at.advanced(after_bytes.max(0) as u64)),
            output: both.map(|at| at.advanced((-after_bytes).max(0) as u64)),
        }
    }

    /// No step of this process touches another's buffers, so it is enough that they exist.
    fn add_distant_party(&mut self, call: &Call, rank: u32) -> Ports {
        let mut add = |_| {
            self.request.buffers.push(UserBuffer {
                rank,
                host: true,
                bind: false,
                concurrent: false,
            });
            self.buffers.push(Vec::new());
            Endpoint {
                buffer: self.buffers.len() as u32 - 1,
                offset_bytes: 0,
            }
        };
        Ports {
            input: call.input.map(&mut add),
            output: call.output.map(add),
        }
    }

    fn add_buffer(&mut self, views: Views<'a>, may_bind: bool) -> Option<Endpoint> {
        self.request.buffers.push(UserBuffer {
            rank: views.first()?.storage.member.rank,
            host: views.iter().all(|view| view.host_data().is_some()),
            bind: may_bind && views.len() == 1 && views[0].can_bind(),
            // The planner sees where steps end, but not where segments do.
            concurrent: (views.iter())
                .all(|view| view.is_concurrent() && (views.len() == 1 || !view.is_ragged())),
        });
        self.buffers.push(views);
        Some(Endpoint {
            buffer: self.buffers.len() as u32 - 1,
            offset_bytes: 0,
        })
    }

    fn works_of(&self, rank: u32) -> impl Iterator<Item = &'a Work> {
        let posts = (self.batch.iter()).flat_map(|turn| turn.ranks.iter().zip(&turn.posts));
        posts.filter_map(move |(&other, post)| (other == rank).then_some(&post.token))
    }

    /// The marker that stands for all of `rank`'s calls, if each submitted one when it started.
    pub(super) fn early_marker(&self, rank: u32) -> Option<Ticket> {
        (self.works_of(rank)).try_fold(0, |last, work| Some(work.marker?.max(last)))
    }

    /// What the user has left to the first submit on `rank`'s queue.
    pub(super) fn user_commands(&self, rank: u32) -> impl Iterator<Item = &'a dyn UserCommands> {
        (self
            .works_of(rank)
            .filter_map(|work| work.user_commands.as_deref()))
        .filter(|user_commands| !user_commands.is_submitted())
    }

    pub(super) fn views(&self, buffer: u32) -> &[&'a View] {
        &self.buffers[buffer as usize]
    }

    /// Cuts a step's `bytes` of elements at the segments' ends. `user` is any of its places in the
    /// user's memory: with several segments the call is an all-reduce, so all have one offset.
    pub(super) fn pieces(&self, user: Option<Endpoint>, bytes: u64) -> SmallVec<[Piece; 1]> {
        let Some(start) = user
            .filter(|_| !self.segments.is_empty())
            .map(|at| at.offset_bytes)
        else {
            return smallvec::smallvec![Piece {
                segment: 0,
                skipped_bytes: 0,
                bytes
            }];
        };
        let first = self
            .segments
            .partition_point(|segment| segment.end <= start);
        (self.segments.iter().enumerate().skip(first))
            .take_while(|(_, range)| range.start < start + bytes)
            .filter(|(_, range)| !range.is_empty())
            .map(|(segment, range)| Piece {
                segment,
                skipped_bytes: range.start.saturating_sub(start),
                bytes: range.end.min(start + bytes) - range.start.max(start),
            })
            .collect()
    }

    /// The view that holds `piece` of a range that starts `at`, and the piece's offset in it.
    pub(super) fn locate(&self, at: Endpoint, piece: Piece) -> (&'a View, u64) {
        let view = self.views(at.buffer)[piece.segment];
        let segment_start = self
            .segments
            .get(piece.segment)
            .map_or(0, |range| range.start);
        let offset_bytes = at.offset_bytes + piece.skipped_bytes - segment_start;
        assert!(
            offset_bytes + piece.bytes <= view.bytes,
            "a step leaves its buffer"
        );
        (view, offset_bytes)
    }
}
