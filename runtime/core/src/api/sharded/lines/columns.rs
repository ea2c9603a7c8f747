//! Folds the lines that go on from one piece to the next, and from rank to rank: columns, a whole
//! array, or one long row.
//!
//! Runs are aligned on the positions of the whole line, so each is a subtree. A launch folds the whole
//! runs of a level, and what lies before and after those is a level of its own, with shorter runs.
//! The host gets what is too little for another launch, which is a few partial results for each line.

use std::ops::Range;

use allfold_plan::{Grid, Job, LineFold, LineKernel, Strides};

use super::super::across;
use super::call::Call;
use super::device::{Download, Scratch, Step, Work};
use super::shard::{Rect, Shard};
use crate::Result;
use crate::host::lines::{Parts, Room, Stack};

/// So many positions, in so many bytes, cost the host less than another launch would.
const FEW: [u64; 2] = [128, 16 << 10];

/// The bytes of partial results in a row of a band. Wider arrays take several passes, each over its
/// own columns, which bounds the memory of one.
const BAND_BYTES: u64 = 256 << 10;

/// The columns of each band.
pub(super) fn bands(row_len: u64, partial_bytes: u64) -> impl Iterator<Item = Range<u64>> {
    let width = 1 << (BAND_BYTES / partial_bytes).ilog2();
    (0..row_len)
        .step_by(width as usize)
        .map(move |start| start..row_len.min(start + width))
}

/// An invocation reads at most 64 elements, and has up to four columns.
fn longest_run(rect: &Rect) -> u64 {
    u64::from(Grid::MAX_RUN) >> u32::from(rect.width > 1)
}

/// Some positions of a piece, or of the partial results in its scratch.
#[derive(Clone)]
pub(super) struct Level {
    is_source: bool,
    /// Where its first position is, and how far the next.
    pub(super) start: u64,
    step: u64,
    /// In units of `weight`.
    pub(super) positions: Range<u64>,
    /// How many elements of a line each stands for.
    pub(super) weight: u64,
}

impl Level {
    fn part(&self, positions: Range<u64>) -> Self {
        let start = self.start + (positions.start - self.positions.start) * self.step;
        Self {
            start,
            positions,
            ..*self
        }
    }

    /// The positions in a line of each of its subtrees.
    pub(super) fn subtrees(&self) -> impl Iterator<Item = Range<u64>> {
        (self.positions.clone()).map(|at| at * self.weight..(at + 1) * self.weight)
    }

    fn strides(&self) -> Strides {
        Strides {
            start: self.start as u32,
            line_step: 1,
            position_step: self.step as u32,
        }
    }
}

/// The launches that fold one piece.
pub(super) struct Climb {
    kernel: LineKernel,
    rect: Rect,
    pub(super) steps: Vec<Step>,
    /// What each step writes. A scan has a place for the prefix sums before each.
    pub(super) uppers: Vec<Level>,
    /// What the host gets, in order.
    pub(super) tops: Vec<Level>,
    /// The partial results in the scratch.
    count: u64,
}

impl Climb {
    fn new(kernel: LineKernel, rect: Rect) -> Self {
        let mut climb = Self {
            kernel,
            rect,
            steps: Vec::new(),
            uppers: Vec::new(),
            tops: Vec::new(),
            count: 0,
        };
        climb.add(Level {
            is_source: true,
            start: 0,
            step: rect.stride,
            positions: rect.first..rect.first + rect.rows,
            weight: 1,
        });
        climb
    }

    fn add(&mut self, level: Level) {
        let (Range { start, end }, width) = (level.positions.clone(), self.rect.width);
        if start == end {
            return;
        }
        let bytes = (end - start) * width * self.kernel.fold.partial_bytes();
        let mut run = if end - start <= FEW[0] && bytes <= FEW[1] {
            1
        } else {
            longest_run(&self.rect)
        };
        while start.div_ceil(run) >= end / run {
            run /= 2;
        }
        if run == 1 && !level.is_source {
            return self.tops.push(level);
        }
        let runs = start.div_ceil(run)..end / run;
        let body = level.part(runs.start * run..runs.end * run);
        self.add(level.part(start..body.positions.start));
        let upper = Level {
            is_source: false,
            start: self.count + width,
            step: width,
            positions: runs,
            weight: level.weight * run,
        };
        self.count = upper.start + (upper.positions.end - upper.positions.start) * width;
        self.steps.push(Step {
            kernel: LineKernel {
                input: self.kernel.input.filter(|_| level.is_source),
                ..self.kernel
            },
            grid: Grid {
                lines: width as u32,
                positions: (body.positions.end - body.positions.start) as u32,
                run: run as u32,
                input: body.strides(),
                upper: upper.strides(),
                first_position: body.positions.start,
                ..Grid::default()
            },
        });
        self.uppers.push(upper.clone());
        self.add(upper);
        self.add(level.part(body.positions.end..end));
    }
}

/// Its positions and its partial results, as they go to another process.
type Subtree = (Range<u64>, Vec<u8>);

/// A piece whose fold has been started.
enum Started<'a> {
    Device(Box<Climb>, Option<Scratch<'a>>, Download<'a>),
    Host,
}

/// What a scan takes up again of a folded piece.
pub(super) enum Kept<'a> {
    /// The scratch, and the bytes of the tops.
    Device(Box<Climb>, Scratch<'a>, Room),
    Host(Parts),
}

/// The fold of one shard's rect.
pub(super) struct Folded<'a> {
    pub(super) stack: Stack,
    pub(super) pieces: Vec<(Rect, Kept<'a>)>,
}

impl<'a> Shard<'a> {
    /// Some columns of all its rows.
    pub(super) fn band(&self, row_len: u64, columns: &Range<u64>) -> Rect {
        Rect {
            start: columns.start,
            width: columns.end - columns.start,
            ..self.rect(row_len)
        }
    }

    fn cut_columns(&self, fold: LineFold, rect: &Rect) -> Result<Vec<Rect>> {
        if !self.wants_device || !fold.statistic.has_kernel() {
            return Ok(vec![*rect]);
        }
        let runs = self.scratch_budget() / (rect.width * fold.partial_bytes());
        let most = (runs * longest_run(rect)).min(self.max_elements() / rect.width);
        let (most, rooms) = (1 << most.max(1).ilog2(), self.rooms()?);
        Ok(rect.cut(|rest| {
            let [input, output] = rooms(
                rest.start,
                if self.outputs.is_empty() {
                    0
                } else {
                    rest.start
                },
            );
            let fit = input
                .min(output)
                .checked_sub(rest.width)
                .map_or(1, |room| room / rest.stride + 1);
            // A piece that ends at such a multiple has few subtrees.
            fit.min(most - rest.first % most)
        }))
    }

    fn start_columns(
        &self,
        name: &str,
        fold: LineFold,
        rect: &Rect,
        keeps: bool,
    ) -> Result<Started<'a>> {
        if !self.wants_device || !fold.statistic.has_kernel() {
            return Ok(Started::Host);
        }
        let kernel = LineKernel {
            fold,
            job: Job::Fold,
            input: Some(self.source.dtype),
            output: None,
            block: None,
        };
        let (climb, size) = (Box::new(Climb::new(kernel, *rect)), fold.partial_bytes());
        let Some(scratch) = self.scratch(climb.count * size)? else {
            return Ok(Started::Host);
        };
        let bytes = |top: &Level| {
            top.start * size..top.part(top.positions.end..top.positions.end).start * size
        };
        let work = Work {
            name,
            piece: rect.span(),
            steps: &climb.steps,
            downloads: climb.tops.iter().map(bytes).collect(),
            ..Work::default()
        };
        Ok(match self.submit(&work, &scratch)? {
            Some(download) => Started::Device(climb, keeps.then_some(scratch), download),
            None => Started::Host,
        })
    }
}

impl<'a> Call<'a> {
    /// Folds the columns of each shard's rect, if it has one. For a scan it `keeps` its levels.
    pub(super) fn fold_rects(
        &self,
        fold: LineFold,
        rects: &[Option<Rect>],
        width: u64,
        keeps: bool,
    ) -> Result<Vec<Folded<'a>>> {
        let cut = |(shard, rect): (&Shard<'_>, &Option<Rect>)| {
            rect.map_or(Ok(Vec::new()), |rect| shard.cut_columns(fold, &rect))
        };
        let pieces: Vec<_> = self
            .shards
            .iter()
            .zip(rects)
            .map(cut)
            .collect::<Result<_>>()?;
        let empty = Stack::new(fold, width as usize);
        let folded = |_| Folded {
            stack: empty.emptied(),
            pieces: Vec::new(),
        };
        let mut all = Vec::from_iter(self.shards.iter().map(folded));
        let start = |shard: usize, rect: &Rect| {
            self.shards[shard].start_columns(self.name, fold, rect, keeps)
        };
        self.pipeline(&pieces, start, |shard, rect, started| {
            let (shard, Folded { stack, pieces }) = (&self.shards[shard], &mut all[shard]);
            let Started::Device(climb, scratch, download) = started else {
                let _span = shard.rank.scope(self.name);
                for rect in shard.cut_for_host(rect) {
                    let parts = shard.on_host(&rect, |tile| empty.parts_of(tile, rect.first))?;
                    parts.append_to(stack);
                    pieces.extend(keeps.then_some((rect, Kept::Host(parts))));
                }
                return Ok(());
            };
            shard.note_engine(true);
            let tops = shard.collect(download)?;
            let subtrees = climb.tops.iter().flat_map(Level::subtrees);
            (subtrees.zip(tops.chunks(stack.row_bytes())))
                .for_each(|(at, partials)| stack.push(at, partials));
            pieces.extend(scratch.map(|scratch| (*rect, Kept::Device(climb, scratch, tops))));
            Ok(())
        })?;
        Ok(all)
    }

    /// The stack of every rank of the group, given those of this process's shards.
    pub(super) fn all_stacks(&self, empty: &Stack, own: Result<Vec<&Stack>>) -> Result<Vec<Stack>> {
        let (layout, row_len) = (&self.request.source.layout, self.request.row_len());
        let subtrees =
            |stack: &Stack| Vec::from_iter(stack.subtrees().map(|(at, it)| (at, it.to_vec())));
        let all = self.gather("", own.map(|own| own.into_iter().map(subtrees).collect()))?;
        let stack = |(rank, subtrees): (usize, Vec<Subtree>)| {
            let whole = subtrees.iter().filter(|it| it.1.len() == empty.row_bytes());
            let lengths = whole
                .clone()
                .map(|(at, _)| (at.start, at.end.wrapping_sub(at.start)));
            let [start, end] = [rank, rank + 1].map(|at| layout.offsets[at] / row_len);
            across::check_cover(rank, lengths, start..end)?;
            let mut stack = empty.emptied();
            whole.for_each(|(at, partials)| stack.push(at.clone(), partials));
            Ok(stack)
        };
        all.into_iter().enumerate().map(stack).collect()
    }

    /// The partial results of some whole columns, unless the array is empty.
    pub(super) fn fold_band(&self, fold: LineFold, columns: &Range<u64>) -> Result<Option<Room>> {
        let (row_len, width) = (self.request.row_len(), columns.end - columns.start);
        let rects = Vec::from_iter(self.shards.iter().map(|it| Some(it.band(row_len, columns))));
        let (own, mut whole) = (
            self.fold_rects(fold, &rects, width, false),
            Stack::new(fold, width as usize),
        );
        let own = own
            .as_ref()
            .map(|own| own.iter().map(|it| &it.stack).collect());
        for stack in self.all_stacks(&whole, own.map_err(Clone::clone))? {
            whole.append(&stack);
        }
        Ok(whole.total())
    }
}
