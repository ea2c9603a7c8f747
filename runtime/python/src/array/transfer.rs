//! An array as a rank's buffer: its own memory where the rank can use that, and else a copy.
//!
//! Nothing here needs the GIL. As with NumPy's own functions, it is up to the program not to change an
//! array on one thread while another works on it.
#![expect(unsafe_code, reason = "reads and writes borrowed memory")]

use std::borrow::Cow;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::Arc;

use allfold::cuda::RankExt;
use allfold::{Buffer, Error, Rank, Result};

use super::{Array, Layout, Place};
use crate::dtype::{elements, with_type};
use crate::error::NoRoom;

impl Array {
    /// The array's own memory as a buffer, if `rank` can work on that.
    pub(crate) fn wrap(self: &Arc<Self>, rank: &Rank) -> Option<Result<Buffer<u8>>> {
        let (data, bytes, owner) = (pointer(self.address), self.layout.bytes, self.clone());
        // SAFETY: the owner keeps these bytes, and the exporter has said whether they are writable.
        self.suits(rank).then(|| unsafe {
            match (self.place, self.is_writable) {
                (Place::Cuda, _) => self.wrap_span(rank),
                (Place::Host, true) => rank.wrap_host_ptr_mut(data, bytes, owner),
                (Place::Host, false) => rank.wrap_host_ptr(data, bytes, owner),
            }
        })
    }

    /// A new buffer with the elements. An array on a device must have been borrowed for `rank`.
    pub(crate) fn upload(self: &Arc<Self>, rank: &Rank) -> Result<Buffer<u8>> {
        let packed = match self.place {
            Place::Host => self.host_bytes()?,
            Place::Cuda => {
                let span = self.wrap_span(rank)?.to_vec()?;
                let first = span.as_ptr().wrapping_offset(-self.layout.span().start);
                // SAFETY: the copy has all the runs, at the same distances.
                Cow::Owned(unsafe { pack(&self.layout, first) }?)
            }
        };
        with_type!(self.dtype, T => rank.upload(&elements::<T>(&packed))?.cast())
    }

    /// Fills a writable array from a buffer of `rank`, and touches nothing between its elements.
    pub(crate) fn download(self: &Arc<Self>, buffer: &Buffer<u8>, rank: &Rank) -> Result<()> {
        if self.place == Place::Host {
            return self.fill_host(|bytes| buffer.read(bytes));
        }
        let (packed, span, mut outcome) = (buffer.to_vec()?, self.wrap_span(rank)?, Ok(()));
        let (lowest, run_bytes) = (self.layout.span().start, self.layout.run_bytes);
        self.layout.for_each_run(|offset, at| {
            let start = offset.abs_diff(lowest);
            let write =
                || (span.slice(start..start + run_bytes)?).write(&packed[at..][..run_bytes]);
            outcome = outcome.clone().and_then(|()| write());
        });
        outcome
    }

    /// The elements of an array on the host, in order.
    pub(crate) fn host_bytes(&self) -> Result<Cow<'_, [u8]>> {
        assert!(self.place == Place::Host);
        let (first, bytes) = (pointer(self.address), self.layout.bytes);
        // SAFETY: `self` keeps the runs. An empty array may have any address.
        Ok(unsafe {
            match self.layout.is_contiguous() {
                _ if bytes == 0 => Cow::Borrowed(&[]),
                true => Cow::Borrowed(std::slice::from_raw_parts(first, bytes)),
                false => Cow::Owned(pack(&self.layout, first)?),
            }
        })
    }

    /// Has `fill` give the elements of a writable array on the host, in order.
    pub(crate) fn fill_host(&self, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        assert!(self.place == Place::Host && self.is_writable);
        let (first, layout) = (pointer::<u8>(self.address), &self.layout);
        if layout.bytes == 0 {
            return fill(&mut []);
        }
        if layout.is_contiguous() {
            // SAFETY: `self` keeps these bytes, and they are writable.
            return fill(unsafe { std::slice::from_raw_parts_mut(first, layout.bytes) });
        }
        let mut packed = zeros(layout.bytes)?;
        fill(&mut packed)?;
        let from = packed.as_ptr();
        layout.for_each_run(|offset, at| {
            // SAFETY: likewise for each run, and `packed` is as long as all of them.
            unsafe { copy_run(from.add(at), first.offset(offset), layout.run_bytes) };
        });
        Ok(())
    }

    /// All of a CUDA array's bytes, with those in between.
    fn wrap_span(self: &Arc<Self>, rank: &Rank) -> Result<Buffer<u8>> {
        let span = self.layout.span();
        let lowest = self.address.wrapping_add_signed(span.start) as u64;
        match span.len() {
            0 => rank.zeros(0),
            // SAFETY: the owner keeps the memory, and DLPack has ordered it with the rank's stream.
            bytes => unsafe { rank.wrap_device_ptr(lowest, bytes, self.clone()) },
        }
    }
}

/// A broadcast array can be far larger than the memory that it takes.
fn zeros(bytes: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(bytes).map_err(|()| Error::other(NoRoom(bytes)))
}

/// The runs of `layout`, one after another.
///
/// # Safety
/// Each must be readable, at its offset from `first`.
unsafe fn pack(layout: &Layout, first: *const u8) -> Result<Vec<u8>> {
    let mut packed = zeros(layout.bytes)?;
    let to = packed.as_mut_ptr();
    layout.for_each_run(|offset, at| {
        // SAFETY: as the caller promises, and `packed` is as long as all runs.
        unsafe { copy_run(first.offset(offset), to.add(at), layout.run_bytes) };
    });
    Ok(packed)
}

/// Most runs are one element, which is not worth a call of `memcpy`.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy_run(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: as the caller promises.
    unsafe {
        match bytes {
            1 => from.copy_to_nonoverlapping(to, 1),
            2 => from.copy_to_nonoverlapping(to, 2),
            4 => from.copy_to_nonoverlapping(to, 4),
            8 => from.copy_to_nonoverlapping(to, 8),
            _ => from.copy_to_nonoverlapping(to, bytes),
        }
    }
}
