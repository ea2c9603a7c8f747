//! Typed, reference-counted ranges of a rank's memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use crate::memory::storage::View;
use crate::{Element, Error, ErrorKind, Result};

/// A range of elements on one rank. Clones and slices refer to the same memory, which lives for as
/// long as any of them, or any call that uses it.
///
/// [`read`](Self::read), [`write`](Self::write) and [`to_vec`](Self::to_vec) still work after the
/// group has ended, so that you can save your data. They have the group's deadline, but their
/// timeout does not end the group, and an abort does not stop them.
///
/// If a started call failed to fill the buffer and you have not yet received its error, the next
/// read returns that error in place of stale data.
///
/// ```
/// # let group = allfold::Group::builder().ranks(1).build()?;
/// # let rank = &group.ranks()[0];
/// let x = rank.zeros::<u8>(5)?;
/// x.slice(1..4)?.write(&[7, 8, 9])?;
/// assert_eq!(x.to_vec()?, [0, 7, 8, 9, 0]);
/// # Ok::<(), allfold::Error>(())
/// ```
#[derive(Clone)]
pub struct Buffer<T: Element> {
    pub(crate) view: View,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    pub(crate) fn new(view: View) -> Self {
        let element = PhantomData;
        Self { view, element }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        (self.view.bytes / T::DTYPE.bytes()) as usize
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.view.bytes == 0
    }

    /// The given elements, as a buffer on the same memory. The range may start and end at any
    /// element.
    pub fn slice(&self, elements: impl RangeBounds<usize>) -> Result<Self> {
        let bytes = byte_range::<T>(&elements, self.len())?;
        Ok(Self::new(self.view.slice(bytes)))
    }

    /// The same bytes, as elements of another type. It is [`Invalid`](ErrorKind::Invalid) unless
    /// they are a whole number of those, and are aligned for one.
    ///
    /// ```
    /// # let group = allfold::Group::builder().ranks(1).build()?;
    /// let bytes = group.ranks()[0].upload(&[1.0f32, 2.0])?.cast::<u8>()?;
    /// assert_eq!(bytes.slice(4..)?.cast::<u32>()?.to_vec()?, [2.0f32.to_bits()]);
    /// assert!(bytes.slice(1..5)?.cast::<u32>().is_err());
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn cast<U: Element>(&self) -> Result<Buffer<U>> {
        let View {
            offset_bytes,
            bytes,
            ..
        } = self.view;
        let start = (self.view.host_data()).map_or(offset_bytes, |data| data.addr() as u64);
        if bytes > 0 && !(start | bytes).is_multiple_of(U::DTYPE.bytes()) {
            return Err(Error::invalid(format_args!(
                "{bytes} bytes at {start:#x} are not whole and aligned elements of {}",
                U::DTYPE
            )));
        }
        Ok(Buffer::new(self.view.clone()))
    }

    /// Replaces the elements, after all work that was submitted to the rank's queue.
    pub fn write(&self, data: &[T]) -> Result<()> {
        self.check_len(data.len())?;
        self.view.write(bytemuck::cast_slice(data))
    }

    /// Copies the elements into `data`, after all work that was submitted to the rank's queue.
    pub fn read(&self, data: &mut [T]) -> Result<()> {
        self.check_len(data.len())?;
        self.view.read(bytemuck::cast_slice_mut(data))
    }

    /// The elements, after all work that was submitted to the rank's queue.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut data = bytemuck::try_zeroed_vec(self.len()).map_err(|()| {
            let message = format_args!("could not allocate {} bytes on the host", self.view.bytes);
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        self.read(&mut data)?;
        Ok(data)
    }

    /// As [`to_vec`](Self::to_vec), but it can avoid the copy on a CPU rank. It does so if this is
    /// the whole buffer, and no clone or slice of it is left.
    pub fn into_vec(mut self) -> Result<Vec<T>> {
        self.view.check_reported()?;
        self.view.take_vec().map_or_else(|| self.to_vec(), Ok)
    }

    fn check_len(&self, len: usize) -> Result<()> {
        if len == self.len() {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "the buffer has {} elements, but the slice has {len}",
            self.len()
        )))
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.view.storage.member.rank;
        write!(f, "Buffer({} {} on rank {rank})", self.len(), T::DTYPE)
    }
}

/// The bytes of `elements`, which must lie within `len` elements.
pub(crate) fn byte_range<T: Element>(
    elements: &impl RangeBounds<usize>,
    len: usize,
) -> Result<Range<u64>> {
    let start = match elements.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match elements.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Err(Error::invalid(format_args!(
            "elements {start}..{end} are not a range within a buffer of {len} {}",
            T::DTYPE
        )));
    }
    Ok(start as u64 * T::DTYPE.bytes()..end as u64 * T::DTYPE.bytes())
}
