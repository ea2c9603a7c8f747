//! The tree of one batch, a level at a time: up for a fold, and down again for a scan.

use allfold_plan::{DType, HALVES, LineFold, last_shares};

use super::convert::{self, is_value};
use super::passes::{self, Passes, Shape, Spacing};
use super::{Room, Tile};
use crate::host::simd::{self, LINE_BYTES};

/// Which way the lines of a tile run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lines {
    /// Its rows, which have no gaps between them.
    Rows,
    /// Its columns, from this position on. It has a power of two of rows.
    Columns(u64),
}

/// One thread's room for the levels of its batches.
pub(super) struct Levels {
    fold: LineFold,
    passes: Box<dyn Passes>,
    values: Room,
    /// The leaves, and the levels above them.
    levels: Vec<Room>,
    shapes: Vec<Shape>,
}

impl Levels {
    pub(super) fn new(fold: LineFold) -> Self {
        Self {
            fold,
            passes: passes::of(fold),
            values: Room::default(),
            levels: vec![Room::default()],
            shapes: Vec::new(),
        }
    }

    /// The partial result of each line.
    pub(super) fn fold(&mut self, tile: Tile<'_>, lines: Lines) -> &[u8] {
        self.climb(tile, lines, false)
    }

    /// The sum of each line, on the way to [`scan`](Self::scan).
    pub(super) fn prepare_scan(&mut self, tile: Tile<'_>, lines: Lines) -> &[u8] {
        self.climb(tile, lines, true)
    }

    fn climb(&mut self, tile: Tile<'_>, lines: Lines, keeps_leaves: bool) -> &[u8] {
        let Tile { rows, width, .. } = tile;
        let partial_bytes = self.fold.partial_bytes() as usize;
        let (mut shape, position, spacing) = match lines {
            Lines::Rows => {
                let shape = Shape {
                    groups: rows,
                    positions: width,
                    width: 1,
                    stride: 1,
                };
                (
                    shape,
                    0,
                    Spacing {
                        width: 1,
                        period: width,
                    },
                )
            }
            Lines::Columns(position) => {
                let shape = Shape {
                    groups: 1,
                    positions: rows,
                    width,
                    stride: width,
                };
                (shape, position, Spacing { width, period: 0 })
            }
        };
        if tile.stride == width {
            // The next batch then arrives during the passes over this one.
            let next = tile.bytes.as_ptr_range().end;
            (0..tile.bytes.len())
                .step_by(LINE_BYTES)
                .for_each(|at| simd::prefetch(next.wrapping_add(at)));
        }
        let is_plain = self.fold.statistic.is_plain();
        let are_leaves = is_plain && is_value(tile.dtype, self.fold.value);
        let reads_in_place = are_leaves && !keeps_leaves && shape.positions > 1;
        if !reads_in_place {
            let leaves = self.levels[0].resized(shape.count() * partial_bytes);
            if is_plain {
                widen(tile, self.fold.value, leaves);
            } else if tile.stride == width && is_value(tile.dtype, self.fold.value) {
                self.passes.leaves(tile.bytes, position, spacing, leaves);
            } else {
                let values = self
                    .values
                    .resized(shape.count() * self.fold.value.bytes() as usize);
                widen(tile, self.fold.value, values);
                self.passes.leaves(values, position, spacing, leaves);
            }
        } else if lines != Lines::Rows {
            shape.stride = tile.stride;
        }

        let (len, is_weighted) = (shape.positions as u64, self.fold.statistic.is_weighted());
        self.shapes.clear();
        while shape.positions > 1 {
            let level = self.shapes.len();
            self.levels
                .resize_with(self.levels.len().max(level + 2), Room::default);
            let (below, above) = self.levels.split_at_mut(level + 1);
            let from = if reads_in_place && level == 0 {
                tile.bytes
            } else {
                &below[level]
            };
            let shares = if is_weighted {
                last_shares(len, 1 << level)
            } else {
                HALVES
            };
            let to = above[0].resized(shape.halved().count() * partial_bytes);
            self.passes.halve(from, shape, shares, to);
            self.shapes.push(shape);
            shape = shape.halved();
        }
        self.shapes.push(shape);
        &self.levels[self.shapes.len() - 1]
    }

    /// The prefix sums of the batch that was prepared, in the order of its elements. `before` has
    /// those before its columns, or a zero for rows, and `after` those after the columns.
    pub(super) fn scan(
        &mut self,
        before: &[u8],
        after: Option<&[u8]>,
        is_exclusive: bool,
    ) -> &[u8] {
        let (value, top) = (self.fold.value, self.shapes.len() - 1);
        match after {
            Some(after) => self.levels[top].copy_from_slice(after),
            // With one position, a level takes nothing from above.
            None => {
                let unused = self.values.resized(self.levels[top].len());
                passes::descend(
                    value,
                    &mut self.levels[top],
                    self.shapes[top],
                    unused,
                    before,
                );
            }
        }
        for level in (0..top).rev() {
            let (below, above) = self.levels.split_at_mut(level + 1);
            passes::descend(
                value,
                &mut below[level],
                self.shapes[level],
                &above[0],
                before,
            );
        }
        let sums = &mut self.levels[0];
        if is_exclusive {
            let kept_bytes = sums.len() - before.len();
            sums.copy_within(..kept_bytes, before.len());
            for group in sums.chunks_mut(self.shapes[0].positions * before.len()) {
                group[..before.len()].copy_from_slice(before);
            }
        }
        sums
    }
}

/// The values of a tile, with no gaps.
fn widen(tile: Tile<'_>, value: DType, mut to: &mut [u8]) {
    for from in tile.slices() {
        let bytes = from.len() / tile.dtype.bytes() as usize * value.bytes() as usize;
        let to = to.split_off_mut(..bytes).expect("it has room for all");
        convert::widen(tile.dtype, from, value, to);
    }
}
