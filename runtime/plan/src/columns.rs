//! The output of an all-gather that joins along the last axis.
//!
//! Its flows are those of any all-gather, into a logical buffer that holds one rank's input after
//! another. Whoever runs them looks up here where each row of that lies in the real output.

use std::ops::Range;

use crate::{Call, Detail};

/// Which columns each party fills.
#[derive(Clone, Debug)]
pub struct Columns {
    rows: u64,
    /// Where each party's columns start in a row, and then the row's length.
    starts_bytes: Vec<u64>,
}

impl Columns {
    /// Those of `calls`, which agree. One row needs none, since it lies as the logical buffer does.
    pub fn of<'a>(mut calls: impl Iterator<Item = &'a Call>) -> Option<Self> {
        let first = calls.next()?;
        let (Detail::Rows(rows @ 2..), Some(dtype)) = (&first.detail, first.dtype) else {
            return None;
        };
        let ends = [first].into_iter().chain(calls).scan(0, |end, call| {
            *end += call.input.unwrap_or(0) / rows * dtype.bytes();
            Some(*end)
        });
        Some(Self {
            rows: *rows,
            starts_bytes: [0].into_iter().chain(ends).collect(),
        })
    }

    /// The width of each party that has any columns.
    pub fn widths_bytes(&self) -> impl Iterator<Item = u64> {
        let widths = self.starts_bytes.windows(2).map(|pair| pair[1] - pair[0]);
        widths.filter(|&width| width > 0)
    }

    /// The real bytes from the logical `offset_bytes` to the end of that party's part of the row.
    pub fn locate(&self, offset_bytes: u64) -> Range<u64> {
        let starts = &self.starts_bytes;
        let party = starts.partition_point(|start| start * self.rows <= offset_bytes) - 1;
        let (start, width) = (starts[party], starts[party + 1] - starts[party]);
        let within = offset_bytes - start * self.rows;
        let first = within / width * starts[starts.len() - 1] + start;
        first + within % width..first + width
    }

    /// Cuts logical `bytes` into ranges that each lie together in the real output.
    pub fn cut(&self, mut bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        std::iter::from_fn(move || {
            let real = (!bytes.is_empty()).then(|| self.locate(bytes.start))?;
            let end = bytes.end.min(bytes.start + (real.end - real.start));
            Some(std::mem::replace(&mut bytes.start, end)..end)
        })
    }
}
