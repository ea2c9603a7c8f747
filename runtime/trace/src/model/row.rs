//! Spans that do not overlap, under a tree of summaries.
//!
//! A query descends only until a node is narrower than a pixel, so it costs a few nodes a pixel
//! however many spans there are.

use std::ops::Range;

use super::{Kind, Span, SpanId};

const LEAF_SPANS: usize = 8;
const FAN_OUT: usize = 4;

/// One rectangle: a span, or a run of spans too small to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// The start of its first span.
    pub start_ns: i64,
    /// The end of its last.
    pub end_ns: i64,
    /// How much of that its spans cover.
    pub busy_ns: i64,
    /// How many spans it stands for.
    pub count: u32,
    /// The span, or for a run one of its dominant kind.
    pub span: SpanId,
    /// That span's kind, so that drawing need not fetch it.
    pub kind: Kind,
    /// Likewise the [id of its name](super::Trace::name_id).
    pub name_id: u32,
}

impl Block {
    pub(crate) fn of(id: SpanId, span: &Span) -> Self {
        Self {
            start_ns: span.start_ns,
            end_ns: span.end_ns,
            busy_ns: span.duration_ns(),
            count: 1,
            span: id,
            kind: span.kind,
            name_id: span.name,
        }
    }

    fn join(self, next: Self) -> Self {
        Self {
            start_ns: self.start_ns,
            end_ns: self.end_ns.max(next.end_ns),
            busy_ns: self.busy_ns.saturating_add(next.busy_ns),
            count: self.count + next.count,
            ..match next.busy_ns > self.busy_ns {
                true => next,
                false => self,
            }
        }
    }

    fn summarise(blocks: &[Self]) -> Self {
        let mut kinds = [(0_i64, None); Kind::ALL.len()];
        let tally = |block: &Self| {
            let (busy_ns, span) = &mut kinds[block.kind as usize];
            *busy_ns = busy_ns.saturating_add(block.busy_ns);
            span.get_or_insert((block.span, block.kind, block.name_id));
        };
        let all = blocks.iter().copied().inspect(tally).reduce(Self::join);
        let all = all.expect("a chunk is never empty");
        let span = kinds.into_iter().max().and_then(|(_, span)| span);
        let (span, kind, name_id) = span.unwrap_or((all.span, all.kind, all.name_id));
        Self {
            span,
            kind,
            name_id,
            ..all
        }
    }
}

/// One line of a track.
#[derive(Clone, Debug)]
pub struct Row {
    ids: Vec<SpanId>,
    /// The leaves first. The last level has one node.
    levels: Vec<Vec<Block>>,
}

impl Row {
    /// From a block for each span.
    pub(crate) fn new(spans: Vec<Block>) -> Self {
        let ids = spans.iter().map(|block| block.span).collect();
        let mut levels = vec![Vec::from_iter(
            spans.chunks(LEAF_SPANS).map(Block::summarise),
        )];
        while let Some(level) = levels.last().filter(|level| level.len() > 1) {
            levels.push(level.chunks(FAN_OUT).map(Block::summarise).collect());
        }
        Self { ids, levels }
    }

    /// Its spans, in order of time.
    pub fn spans(&self) -> &[SpanId] {
        &self.ids
    }

    pub(super) fn touching(&self, spans: &[Span], time_ns: &Range<i64>) -> &[SpanId] {
        let span = |id: &SpanId| &spans[id.0 as usize];
        let rest = &self.ids[(self.ids).partition_point(|id| span(id).end_ns < time_ns.start)..];
        &rest[..rest.partition_point(|id| span(id).start_ns <= time_ns.end)]
    }

    pub(super) fn blocks(
        &self,
        spans: &[Span],
        time_ns: Range<i64>,
        resolution_ns: i64,
        visit: impl FnMut(Block),
    ) {
        let mut query = Query {
            row: self,
            spans,
            time_ns,
            resolution_ns,
            run: None,
            visit,
        };
        query.descend(self.levels.len() - 1, 0);
        query.run.map(query.visit);
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let levels = self.levels.iter().map(|level| size_of_val(&level[..]));
        size_of_val(&self.ids[..]) + levels.sum::<usize>()
    }
}

struct Query<'a, F> {
    row: &'a Row,
    spans: &'a [Span],
    time_ns: Range<i64>,
    resolution_ns: i64,
    run: Option<Block>,
    visit: F,
}

impl<F: FnMut(Block)> Query<'_, F> {
    fn descend(&mut self, level: usize, first: usize) {
        let row = self.row;
        for (index, &node) in row.levels[level]
            .iter()
            .enumerate()
            .skip(first)
            .take(FAN_OUT)
        {
            if !self.shows(node) {
                continue;
            }
            if node.end_ns - node.start_ns <= self.resolution_ns {
                self.add(node);
            } else if level > 0 {
                self.descend(level - 1, index * FAN_OUT);
            } else {
                for &id in row.ids[index * LEAF_SPANS..].iter().take(LEAF_SPANS) {
                    let block = Block::of(id, &self.spans[id.0 as usize]);
                    if self.shows(block) {
                        self.add(block);
                    }
                }
            }
        }
    }

    fn shows(&self, block: Block) -> bool {
        block.end_ns >= self.time_ns.start && block.start_ns <= self.time_ns.end
    }

    fn add(&mut self, block: Block) {
        match &mut self.run {
            Some(run) if block.end_ns - run.start_ns <= self.resolution_ns => {
                *run = run.join(block);
            }
            run => _ = run.replace(block).map(&mut self.visit),
        }
    }
}
