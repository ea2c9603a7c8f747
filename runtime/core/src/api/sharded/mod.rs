//! Arrays that are spread over the ranks: their layout here, the user's own kernels in [`kernel`],
//! their reductions to one value in [`reduce`], and all that works along [`lines`].
//!
//! None is a plan. Ranks exchange no elements, so each works by itself, on [`pieces`] of its
//! shard that one launch can take.

mod across;
mod arguments;
mod download;
mod kernel;
mod levels;
mod lines;
mod operands;
mod pieces;
mod reduce;
mod shard_fold;
mod submit;

use std::borrow::Borrow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use allfold_plan::even_split;

pub use self::arguments::Arguments;
pub use self::kernel::Kernel;
pub use self::lines::{Axis, Columns, Histogram, Rows, Summary, Top, Values, Whole};
pub use self::reduce::{OnDevices, Scalar};
use crate::memory::storage::View;
use crate::{Buffer, Element, Error, ErrorKind, Group, Rank, Result};

/// One array, with a contiguous *shard* on each rank of a group, in rank order. A clone refers to
/// the same memory.
///
/// [`Kernel`]s run over it, and it reduces to one value with the same bits on every device and
/// engine, however it is sharded. One thread drives all ranks. Under MPI, every process makes the
/// same reductions and [`join`](Group::join)s, in their order with its collectives.
///
/// ```
/// use allfold::Group;
///
/// let group = Group::builder().ranks(2).build()?;
/// # if group.ranks()[0].info().kind() == allfold::DeviceKind::Cpu { return Ok(()); }
/// // 136 MiB on each rank, which is more than some devices can bind.
/// let samples = vec![3.0f32; 68 << 20];
/// let x = group.shard(&samples)?;
///
/// let energy = group.kernel(
///     "fn each(speed: f32, mass: f32) -> f32 {
///         return 0.5 * mass * speed * speed;
///     }",
/// )?;
/// energy.run((&x, 2.0f32))?;
///
/// assert_eq!(x.sum()?, 9.0 * samples.len() as f32);
/// # Ok::<(), allfold::Error>(())
/// ```
#[derive(Clone)]
pub struct Sharded<T: Element> {
    layout: Layout,
    shards: Arc<[Buffer<T>]>,
}

/// Which rank has which elements.
#[derive(Clone)]
struct Layout {
    group: Group,
    /// Where each shard starts, also those of other processes, and then the length.
    offsets: Arc<[u64]>,
    /// The elements in a row, if it has rows. Every offset is a multiple of it.
    row_len: Option<u64>,
}

/// Kernels count the columns in 32 bits.
const MAX_ROW_LEN: u64 = 1 << 31;

impl Group {
    /// A copy of `data`, spread evenly. If the ranks do not divide it, the first have an element more.
    ///
    /// Under MPI, every process passes the whole array, and takes its own ranks' parts.
    pub fn shard<T: Element>(&self, data: &[T]) -> Result<Sharded<T>> {
        Layout::new(self, even_split(data.len(), self.size())).upload(data)
    }

    /// A copy of `data`, spread in proportion to a weight for each rank, such as its card's speed.
    /// A weight may be zero.
    pub fn shard_weighted<T: Element>(&self, data: &[T], weights: &[f64]) -> Result<Sharded<T>> {
        Layout::new(self, self.weighted_split(data.len(), weights)?).upload(data)
    }

    /// As [`shard`](Self::shard), for an array with rows of `row_len` elements. No row is cut.
    ///
    /// ```
    /// # let group = allfold::Group::builder().ranks(2).build()?;
    /// let x = group.shard_rows(&[1.0f32, 2.0, 3.0, 4.0, 8.0, 9.0], 2)?;
    /// assert_eq!(x.offsets(), [0, 4, 6]);
    /// assert_eq!(x.each_column().mean()?, [4.0, 5.0]);
    /// assert_eq!(x.each_row().sum()?.to_vec()?, [3.0, 7.0, 17.0]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn shard_rows<T: Element>(&self, data: &[T], row_len: usize) -> Result<Sharded<T>> {
        let rows = even_split(count_rows(data.len() as u64, row_len)?, self.size());
        Layout::new(self, rows).times(row_len as u64).upload(data)
    }

    /// As [`shard_weighted`](Self::shard_weighted), for an array with rows. No row is cut.
    pub fn shard_rows_weighted<T: Element>(
        &self,
        data: &[T],
        row_len: usize,
        weights: &[f64],
    ) -> Result<Sharded<T>> {
        let rows = self.weighted_split(count_rows(data.len() as u64, row_len)?, weights)?;
        Layout::new(self, rows).times(row_len as u64).upload(data)
    }

    /// How many of `len` things each rank gets.
    fn weighted_split(&self, len: usize, weights: &[f64]) -> Result<Vec<usize>> {
        let is_valid = weights.len() == self.size()
            && weights.iter().all(|w| w.is_finite() && *w >= 0.0)
            && weights.iter().any(|w| *w > 0.0);
        if !is_valid {
            return Err(Error::invalid(format_args!(
                "the weights are {weights:?}, but each of the {} ranks needs one that is finite \
                 and not negative, and not all may be zero",
                self.size()
            )));
        }
        // Scaled, so that their sum is finite.
        let greatest = weights.iter().copied().fold(0.0, f64::max);
        let scaled = || weights.iter().map(|weight| weight / greatest);
        let (total, mut so_far, mut start) = (scaled().sum::<f64>(), 0.0, 0);
        let lengths = scaled().map(|weight| {
            so_far += weight;
            let end = (so_far / total * len as f64).round() as usize;
            end - std::mem::replace(&mut start, end)
        });
        Ok(lengths.collect())
    }

    /// The array that these buffers make, one for each of the group's [`ranks`](Self::ranks), in
    /// order. Nothing is copied. They may have any alignment and any length, zero included.
    pub fn join<T: Element>(&self, shards: &[impl Borrow<Buffer<T>>]) -> Result<Sharded<T>> {
        let shards: Arc<[Buffer<T>]> = shards.iter().map(|it| it.borrow().clone()).collect();
        let owned = self.check_owns(shards.iter().map(|shard| &shard.view));
        let mut lengths = owned.map(|()| shards.iter().map(Buffer::len).collect());
        if self.spans_processes() {
            lengths = across::lengths(self, T::DTYPE, lengths).map_err(|e| e.context("join"));
        }
        Ok(Sharded {
            layout: Layout::new(self, lengths?),
            shards,
        })
    }

    /// Requires a view for each rank of this process, in order.
    fn check_owns<'a>(&self, views: impl ExactSizeIterator<Item = &'a View>) -> Result<()> {
        if views.len() != self.ranks().len() {
            return Err(Error::invalid(format_args!(
                "there are {} buffers, not one for each of the {} ranks",
                views.len(),
                self.ranks().len()
            )));
        }
        for (rank, view) in self.ranks().iter().zip(views) {
            let (owner, peers) = (&view.storage.member, &rank.handle.runtime.members);
            if !Arc::ptr_eq(owner, rank.member()) {
                let is_peer = peers.iter().any(|peer| Arc::ptr_eq(peer, owner));
                return Err(Error::invalid(format_args!(
                    "the buffer for rank {} belongs to rank {}{}",
                    rank.member().rank,
                    owner.rank,
                    if is_peer { "" } else { " of another group" }
                )));
            }
        }
        Ok(())
    }

    /// Has the owners of adopted devices submit their work, unless the group has ended.
    fn begin_sharded(&self) -> Result<()> {
        self.ranks()[0].handle.runtime.check()?;
        for member in self.ranks().iter().map(Rank::member) {
            member.flush().map_err(|error| member.blame(error))?;
        }
        Ok(())
    }
}

/// The rows in `len` elements.
fn count_rows(len: u64, row_len: usize) -> Result<usize> {
    if !(1..=MAX_ROW_LEN).contains(&(row_len as u64)) {
        return Err(Error::invalid(format_args!(
            "a row has 1 to 2^31 elements, not {row_len}"
        )));
    }
    if !len.is_multiple_of(row_len as u64) {
        return Err(Error::invalid(format_args!(
            "{len} elements are not whole rows of {row_len}"
        )));
    }
    Ok((len / row_len as u64) as usize)
}

impl Layout {
    fn new(group: &Group, lengths: impl IntoIterator<Item = usize>) -> Self {
        let ends = lengths.into_iter().scan(0, |end, length| {
            *end += length as u64;
            Some(*end)
        });
        Self {
            group: group.clone(),
            offsets: [0].into_iter().chain(ends).collect(),
            row_len: None,
        }
    }

    /// With a row of `row_len` for each of its elements.
    fn times(&self, row_len: u64) -> Self {
        Self {
            group: self.group.clone(),
            offsets: self.offsets.iter().map(|offset| offset * row_len).collect(),
            row_len: Some(row_len),
        }
    }

    /// With an element for each of its rows.
    fn of_rows(&self) -> Self {
        let row_len = self.row_len.unwrap_or(1);
        Self {
            group: self.group.clone(),
            offsets: self.offsets.iter().map(|offset| offset / row_len).collect(),
            row_len: None,
        }
    }

    fn len(&self) -> u64 {
        self.offsets[self.group.size()]
    }

    /// Each rank of this process, with its global indices.
    fn ranks(&self) -> impl Iterator<Item = (&Rank, Range<u64>)> {
        let indices = |rank: &Rank| self.offsets[rank.index()]..self.offsets[rank.index() + 1];
        (self.group.ranks().iter()).map(move |rank| (rank, indices(rank)))
    }

    fn fill<T: Element>(
        &self,
        shard: impl Fn(&Rank, Range<usize>) -> Result<Buffer<T>>,
    ) -> Result<Sharded<T>> {
        let shards =
            (self.ranks()).map(|(rank, at)| shard(rank, at.start as usize..at.end as usize));
        Ok(Sharded {
            shards: shards.collect::<Result<_>>()?,
            layout: self.clone(),
        })
    }

    fn upload<T: Element>(&self, data: &[T]) -> Result<Sharded<T>> {
        self.fill(|rank, indices| rank.upload(&data[indices]))
    }

    /// `error`, as that of the call `name`. Probes and mappings keep their own deadlines, so their
    /// timeouts end the group here.
    fn failure(&self, error: Error, name: impl fmt::Display) -> Error {
        if error.kind() == ErrorKind::Timeout {
            self.group.ranks()[0].handle.runtime.end_with(&error);
        }
        error.context(name)
    }

    /// Requires that shards of the two arrays pair up, given that their ranks do.
    fn check_matches(&self, other: &Self) -> Result<()> {
        if self.offsets == other.offsets {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "the arrays are not sharded alike: one has the offsets {:?}, and another {:?}",
            self.offsets, other.offsets
        )))
    }
}

impl<T: Element> Sharded<T> {
    /// The number of elements, on all ranks together.
    pub fn len(&self) -> u64 {
        self.layout.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The shard of each of the group's [`ranks`](Group::ranks), for collectives or your own work.
    pub fn shards(&self) -> &[Buffer<T>] {
        &self.shards
    }

    /// Where each rank's shard starts, and then the length: rank `r` has the global indices
    /// `offsets[r]..offsets[r + 1]`.
    pub fn offsets(&self) -> &[u64] {
        &self.layout.offsets
    }

    /// The elements in a row, if it has rows.
    pub fn row_len(&self) -> Option<usize> {
        self.layout.row_len.map(|len| len as usize)
    }

    /// The same memory, with rows of `row_len` elements. Each shard must have whole ones.
    pub fn with_rows(&self, row_len: usize) -> Result<Self> {
        for (rank, [start, end]) in self.offsets().array_windows().enumerate() {
            let rows = count_rows(end - start, row_len);
            rows.map_err(|error| error.context(format_args!("the shard of rank {rank}")))?;
        }
        let mut array = self.clone();
        array.layout.row_len = Some(row_len as u64);
        Ok(array)
    }

    /// An array of zeros of any type that is sharded alike, and has the same rows.
    pub fn zeros_like<U: Element>(&self) -> Result<Sharded<U>> {
        self.layout.fill(|rank, indices| rank.zeros(indices.len()))
    }

    /// The elements of this process's [`shards`](Self::shards), after all work on their ranks' queues.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let len = self.shards.iter().map(Buffer::len).sum();
        let mut data = bytemuck::try_zeroed_vec(len).map_err(|()| {
            let message = format_args!("could not allocate {len} {} on the host", T::DTYPE);
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        let mut start = 0;
        for shard in self.shards.iter() {
            shard.read(&mut data[start..][..shard.len()])?;
            start += shard.len();
        }
        Ok(data)
    }
}

impl<T: Element> fmt::Debug for Sharded<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sharded({} at {:?})", T::DTYPE, self.offsets())
    }
}
