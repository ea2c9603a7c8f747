//! Where an array's elements lie. Their order is always that of C, whatever their order in memory.

use std::ops::Range;

use pyo3::PyResult;
use smallvec::SmallVec;

use crate::error::InvalidError;

pub(crate) type Shape = SmallVec<[usize; 4]>;

/// An array as *runs*: equal pieces, each of which is contiguous.
#[derive(Clone)]
pub(crate) struct Layout {
    pub(crate) shape: Shape,
    /// Those of all elements.
    pub(crate) bytes: usize,
    pub(super) run_bytes: usize,
    /// The lengths and byte strides of the axes that step from run to run, the slowest first.
    axes: SmallVec<[(usize, isize); 2]>,
}

impl Layout {
    /// Without strides, the array is contiguous.
    pub(super) fn new(
        shape: Shape,
        stride_bytes: Option<&[isize]>,
        element_bytes: usize,
    ) -> PyResult<Self> {
        let bytes = (shape.iter()).try_fold(element_bytes, |bytes, &len| bytes.checked_mul(len));
        let Some(bytes) = bytes.filter(|&bytes| isize::try_from(bytes).is_ok()) else {
            let why = format!("an array of shape {shape:?} is more than memory can hold");
            return Err(InvalidError::new_err(why));
        };
        let (mut run_bytes, mut axes) = (bytes, SmallVec::new());
        if let Some(strides) = stride_bytes.filter(|_| bytes > 0) {
            run_bytes = element_bytes;
            let all = shape.iter().zip(strides).rev();
            for (&len, &stride) in all.filter(|(len, _)| **len > 1) {
                match axes.is_empty() && stride == run_bytes as isize {
                    true => run_bytes *= len,
                    false => axes.insert(0, (len, stride)),
                }
            }
        }
        Ok(Self {
            shape,
            bytes,
            run_bytes,
            axes,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(super) fn is_contiguous(&self) -> bool {
        self.axes.is_empty()
    }

    /// The offsets of all its bytes, and of those in between.
    pub(super) fn span(&self) -> Range<isize> {
        let reaches = (self.axes.iter()).map(|&(len, stride)| (len as isize - 1) * stride);
        reaches.fold(0..self.run_bytes as isize, |span, reach| {
            span.start + reach.min(0)..span.end + reach.max(0)
        })
    }

    /// Whether two elements may share bytes. That is so of a broadcast array or a sliding window,
    /// and of no slice or transpose of an array that is free of it.
    pub(super) fn overlaps_itself(&self) -> bool {
        let mut axes = self.axes.clone();
        axes.sort_unstable_by_key(|(_, stride)| stride.unsigned_abs());
        let mut covered = self.run_bytes;
        axes.into_iter().any(|(len, stride)| {
            let overlaps = stride.unsigned_abs() < covered;
            covered += (len - 1) * stride.unsigned_abs();
            overlaps
        })
    }

    /// Whether it shares a byte with `other`, which starts `offset` bytes later.
    pub(super) fn meets(&self, other: &Self, offset: isize) -> bool {
        let (own, theirs) = (self.span(), other.span());
        if own.start.max(theirs.start + offset) >= own.end.min(theirs.end + offset) {
            return false;
        }
        // Interleaved views, and blocks of a matrix's columns, differ within each period.
        let strides = (self.axes.iter().chain(&other.axes)).map(|(_, it)| it.unsigned_abs());
        if let period @ 1.. = strides.fold(0, common_divisor) {
            let lag = offset.rem_euclid(period as isize) as usize;
            if self.run_bytes <= lag && lag + other.run_bytes <= period {
                return false;
            }
        }
        let (mut starts, mut meets) = (Vec::new(), false);
        self.for_each_run(|start, _| starts.push(start));
        starts.sort_unstable();
        other.for_each_run(|start, _| {
            let start = start + offset;
            let first = starts.partition_point(|it| it + self.run_bytes as isize <= start);
            meets |= (starts.get(first)).is_some_and(|&it| it < start + other.run_bytes as isize);
        });
        meets
    }

    /// Gives `visit` each run's offset in the array, and its offset if the runs were packed.
    pub(super) fn for_each_run(&self, mut visit: impl FnMut(isize, usize)) {
        fn walk(axes: &[(usize, isize)], start: isize, visit: &mut impl FnMut(isize)) {
            match *axes {
                [] => visit(start),
                [(len, stride)] => (0..len as isize).for_each(|i| visit(start + i * stride)),
                [(len, stride), ref inner @ ..] => {
                    (0..len as isize).for_each(|i| walk(inner, start + i * stride, visit));
                }
            }
        }
        let mut packed = 0;
        walk(&self.axes, 0, &mut |offset| {
            visit(offset, packed);
            packed += self.run_bytes;
        });
    }
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}
