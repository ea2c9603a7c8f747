//! One call as the Python half describes it, and how that becomes a call of the library's.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::time::Duration;

use allfold::cuda::RankExt;
use allfold::{Buffer, Element, Op, Pending, Rank, Result, Start};
use allfold_plan::DType;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::dtype::with_type;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Collective {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    Gather,
    ReduceScatter,
    Scatter,
    AllToAll,
    Barrier,
    Send,
    Receive,
}

impl Collective {
    pub(super) fn is_transfer(self) -> bool {
        matches!(self, Self::Send | Self::Receive)
    }
}

/// All of a call but its memory.
#[derive(FromPyObject)]
pub(super) struct Request {
    #[pyo3(from_py_with = collective)]
    pub(super) name: Collective,
    #[pyo3(from_py_with = dtype)]
    dtype: DType,
    #[pyo3(from_py_with = op)]
    op: Op,
    /// The root, or the other end of a transfer.
    peer: usize,
    shape: Option<Vec<usize>>,
    key: Option<String>,
    pub(super) timeout: Option<Duration>,
    refusal: Option<String>,
}

/// An address and a number of bytes.
type Memory = (usize, usize);

/// A call's input and output, an all-to-all's bytes to and from each rank, the stream on which a CUDA
/// rank's memory is used, and what keeps that memory alive.
#[derive(FromPyObject)]
pub(super) struct Operands(
    Option<Memory>,
    Option<Memory>,
    Option<[Vec<usize>; 2]>,
    Option<usize>,
    Py<PyAny>,
);

/// The addresses that a call reads, and those that it writes.
pub(super) struct Footprint([Range<usize>; 2]);

impl Footprint {
    /// Whether one of two calls writes what the other uses.
    pub(super) fn clashes_with(&self, other: &Self) -> bool {
        let meet = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
        let ([reads, writes], [other_reads, other_writes]) = (&self.0, &other.0);
        meet(writes, other_writes) || meet(writes, other_reads) || meet(reads, other_writes)
    }
}

impl Operands {
    pub(super) fn footprint(&self) -> Footprint {
        let range = |(address, bytes): Memory| address..address.saturating_add(bytes);
        let [reads, mut writes] = [self.0, self.1].map(|side| side.map(range).unwrap_or_default());
        // In a call in place, the library claims the longer side as written.
        if reads.start.max(writes.start) < reads.end.min(writes.end) {
            writes = reads.start.min(writes.start)..reads.end.max(writes.end);
        }
        Footprint([reads, writes])
    }

    pub(super) fn stream(&self) -> Option<usize> {
        self.3
    }
}

impl Request {
    /// Makes the call. Whatever is wrong with it here, it takes its turn and fails on every rank.
    pub(super) fn post(
        &self,
        rank: &Rank,
        mut start: Start<'_, Rank>,
        operands: Operands,
    ) -> Result<Pending> {
        if let Some(shape) = &self.shape {
            start = start.shape(shape);
        }
        if let Some(key) = &self.key {
            start = start.key(key);
        }
        if let Some(why) = &self.refusal {
            start = start.refuse(why);
        }
        with_type!(self.dtype, T => self.post_as::<T>(rank, start, operands))
    }

    fn post_as<T: Element>(
        &self,
        rank: &Rank,
        mut start: Start<'_, Rank>,
        Operands(input, output, splits, stream, owner): Operands,
    ) -> Result<Pending> {
        let (owner, is_cuda) = (Arc::new(owner), stream.is_some());
        let wrap = |memory: Option<Memory>| {
            let (address, bytes) = memory.unwrap_or_default();
            let (len, owner) = (bytes / size_of::<T>(), owner.clone());
            // SAFETY: the owner holds the tensors, and PyTorch forbids their use until the call has
            // been waited for. Their stream is ordered with the rank's below, and by that wait.
            unsafe {
                match is_cuda {
                    true => rank.wrap_device_ptr::<T>(address as u64, len, owner),
                    false => {
                        rank.wrap_host_ptr_mut(with_exposed_provenance_mut(address), len, owner)
                    }
                }
            }
        };
        let prepare = || -> Result<[Buffer<T>; 2]> {
            if let Some(stream) = stream {
                // SAFETY: PyTorch's streams last as long as the process.
                unsafe { rank.wait_for_stream(with_exposed_provenance_mut(stream)) }?;
            }
            let first = wrap(input.or(output))?;
            match input.zip(output).filter(|(input, output)| input != output) {
                Some(_) => Ok([first, wrap(output)?]),
                None => Ok([first.clone(), first]),
            }
        };
        // A call with one side has that as both, and ignores the other.
        let [input, output] = &match prepare() {
            Ok(buffers) => buffers,
            Err(error) => {
                start = start.refuse(error);
                [wrap(None)?, wrap(None)?]
            }
        };
        let (op, peer) = (self.op, self.peer);
        match self.name {
            Collective::AllReduce => start.all_reduce_into(input, output, op),
            Collective::Reduce => start.reduce_into(input, Some(output), op, peer),
            Collective::Broadcast => start.broadcast(input, peer),
            Collective::AllGather => start.all_gather(input, output),
            Collective::Gather => start.gather(input, Some(output), peer),
            Collective::ReduceScatter => start.reduce_scatter(input, output, op),
            Collective::Scatter => start.scatter(Some(input), output, peer),
            Collective::AllToAll => {
                let mut counts = splits.unwrap_or_default();
                (counts.iter_mut().flatten()).for_each(|count| *count /= size_of::<T>());
                start.all_to_all_uneven(input, &counts[0], output, &counts[1])
            }
            Collective::Barrier => start.barrier(),
            Collective::Send => start.send(input, peer),
            Collective::Receive => start.receive(output, peer),
        }
    }
}

fn collective(name: &Bound<'_, PyAny>) -> PyResult<Collective> {
    Ok(match name.extract::<&str>()? {
        "all_reduce" => Collective::AllReduce,
        "reduce" => Collective::Reduce,
        "broadcast" => Collective::Broadcast,
        "all_gather" => Collective::AllGather,
        "gather" => Collective::Gather,
        "reduce_scatter" => Collective::ReduceScatter,
        "scatter" => Collective::Scatter,
        "all_to_all" => Collective::AllToAll,
        "barrier" => Collective::Barrier,
        "send" => Collective::Send,
        "recv" => Collective::Receive,
        other => return Err(PyValueError::new_err(format!("{other} is no collective"))),
    })
}

fn dtype(name: &Bound<'_, PyAny>) -> PyResult<DType> {
    let name = name.extract::<&str>()?;
    let dtype = DType::ALL.into_iter().find(|dtype| dtype.name() == name);
    dtype.ok_or_else(|| PyValueError::new_err(format!("{name} is no element type")))
}

fn op(name: &Bound<'_, PyAny>) -> PyResult<Op> {
    let op = name.extract::<&str>()?.parse();
    op.map_err(|error: allfold::Error| PyValueError::new_err(error.to_string()))
}
