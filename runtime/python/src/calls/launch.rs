//! Starts a call whose arguments have been read. It needs no GIL, and nor does the call's end.

use std::sync::Arc;

use allfold::{Buffer, Element, Group, Pending, Rank, Result, Start};
use allfold_plan::DType;
use smallvec::SmallVec;

use super::request::{Access, Kind, Operand, Request};
use super::{Mode, Target};
use crate::array::{Array, Claim, Place, Use};
use crate::dtype::with_type;

/// One rank's operands as its buffers.
struct Buffers<T: Element> {
    x: SmallVec<[Buffer<T>; 1]>,
    out: Option<Buffer<T>>,
}

/// What is left to do for the program's arrays once a call has succeeded.
#[derive(Default)]
struct Epilogue {
    /// The arrays that the call could not write in place, each with its stand-in.
    downloads: Vec<(Arc<Array>, Buffer<u8>, Rank)>,
    claim: Option<Claim>,
    /// DLPack has no way to make the program's streams wait for these ranks', so the host waits.
    cuda_ranks: Vec<Rank>,
}

impl Epilogue {
    fn stage(&mut self, operand: &Operand, rank: &Rank) -> Result<Buffer<u8>> {
        let (array, access) = match operand {
            Operand::Buffer(buffer) => return Ok(buffer.clone()),
            Operand::Array(array, access) => (array, *access),
        };
        // A rank without an index is ordered with a stream that the program has given it.
        if array.place == Place::Cuda && rank.info().index().is_some() {
            self.cuda_ranks.push(rank.clone());
        }
        if let Some(wrapped) = array.wrap(rank) {
            return wrapped;
        }
        let copy = match access {
            Access::Write => {
                with_type!(array.dtype, T => rank.zeros::<T>(array.layout.len())?.cast())
            }
            Access::Read | Access::Update => array.upload(rank),
        }?;
        if access != Access::Read {
            (self.downloads).push((array.clone(), copy.clone(), rank.clone()));
        }
        Ok(copy)
    }

    fn is_empty(&self) -> bool {
        self.claim.is_none() && self.cuda_ranks.is_empty()
    }

    fn run(&self) -> Result<()> {
        for (array, copy, rank) in &self.downloads {
            array.download(copy, rank)?;
        }
        self.cuda_ranks
            .iter()
            .try_for_each(allfold::internal::wait_for_queue)
    }
}

impl Request<'_> {
    /// A call that can't start takes its turn all the same, and so fails on every rank.
    /// `used` is shown each of its buffers.
    pub(super) fn launch(&self, mode: &Mode, used: &mut dyn FnMut(Buffer<u8>)) -> Result<Pending> {
        with_type!(self.dtype.unwrap_or(DType::U8), T => self.launch_as::<T>(mode, used))
    }

    /// Takes the call's turn, to fail it on every rank.
    pub(super) fn refuse(&self, mode: &Mode, why: &str) -> Result<Pending> {
        let nothing = |rank: &Rank| {
            let empty = rank.zeros::<u8>(0)?;
            Ok(Buffers {
                x: [empty.clone()].into(),
                out: Some(empty),
            })
        };
        let buffers: Result<Vec<_>> = self.target.ranks().iter().map(nothing).collect();
        self.post(&buffers?, mode, Epilogue::default(), Some(why))
    }

    fn launch_as<T: Element>(
        &self,
        mode: &Mode,
        used: &mut dyn FnMut(Buffer<u8>),
    ) -> Result<Pending> {
        let (mut epilogue, mut uses) = (Epilogue::default(), Vec::new());
        let staged = (self.parts.iter().zip(self.target.ranks())).map(|(part, rank)| {
            let mut stage = |operand: &Operand| {
                if let Operand::Array(array, access) = operand {
                    let (writes, is_copied) = (*access != Access::Read, !array.suits(rank));
                    // An input's copy is made now, and no call follows a blocking one too soon.
                    if (is_copied && writes) || !(is_copied || matches!(mode, Mode::Blocking)) {
                        uses.push(Use::new(array, writes, is_copied));
                    }
                }
                let bytes = epilogue.stage(operand, rank)?;
                bytes.cast::<T>().inspect(|_| used(bytes))
            };
            Ok(Buffers {
                x: part.x.iter().map(&mut stage).collect::<Result<_>>()?,
                out: part.out.as_ref().map(stage).transpose()?,
            })
        });
        let buffers = (staged.collect::<Result<SmallVec<[_; 1]>>>())
            .inspect_err(|error| drop(self.refuse(mode, &error.to_string())))?;
        if uses.is_empty() {
            return self.post(&buffers, mode, epilogue, None);
        }
        let claim = Arc::downgrade(epilogue.claim.insert(Claim::default()));
        // A call that is refused keeps its epilogue until the peers come, but claims nothing.
        let pending = self.post(&buffers, mode, epilogue, None)?;
        self.claims.add(uses, &claim);
        Ok(pending)
    }

    fn post<T: Element>(
        &self,
        buffers: &[Buffers<T>],
        mode: &Mode,
        epilogue: Epilogue,
        refusal: Option<&str>,
    ) -> Result<Pending> {
        let weights = self.weights.as_deref();
        match self.target {
            Target::Rank(rank) => {
                let start = self.prepare(rank.start(), mode, epilogue, refusal);
                let start = weights.into_iter().fold(start, |it, own| it.weight(own[0]));
                self.on_rank(start, &buffers[0])
            }
            Target::Group(group) => {
                let start = self.prepare(group.start(), mode, epilogue, refusal);
                self.on_group(weights.into_iter().fold(start, Start::weights), buffers)
            }
        }
    }

    fn prepare<'a, S>(
        &self,
        start: Start<'a, S>,
        mode: &Mode,
        epilogue: Epilogue,
        refusal: Option<&str>,
    ) -> Start<'a, S> {
        let mut start = match mode {
            Mode::Blocking => start.will_wait(),
            Mode::Started(Some(key)) => start.key(key),
            Mode::Started(None) => start,
        };
        if let Some(shape) = &self.shape {
            start = start.shape(shape);
        }
        if let Some(wire) = self.wire {
            start = start.wire(wire);
        }
        if let Some(why) = refusal {
            start = start.refuse(why);
        }
        match epilogue.is_empty() {
            true => start,
            false => start.then(move |outcome| outcome.clone().and_then(|_| epilogue.run())),
        }
    }

    fn on_rank<T: Element>(&self, start: Start<'_, Rank>, own: &Buffers<T>) -> Result<Pending> {
        let (op, root, part) = (self.op, self.root, &self.parts[0]);
        let [to, source] = [part.to, part.source].map(peer);
        match (self.kind, &own.x[..], own.out.as_ref()) {
            (Kind::AllReduce, [x], None) => start.all_reduce(x, op),
            (Kind::AllReduce, [x], Some(out)) => start.all_reduce_into(x, out, op),
            (Kind::AllReduceList, xs, _) => start.all_reduce_list(xs, op),
            (Kind::Reduce, [x], None) => start.reduce(x, op, root),
            (Kind::Reduce, [x], out) => start.reduce_into(x, out, op, root),
            (Kind::Broadcast, [x], _) => start.broadcast(x, root),
            (Kind::AllGather, [x], Some(out)) => match self.rows {
                Some(rows) => start.all_gather_columns(x, out, rows),
                None => start.all_gather(x, out),
            },
            (Kind::Gather, [x], out) => start.gather(x, out, root),
            (Kind::ReduceScatter, [x], Some(out)) => start.reduce_scatter(x, out, op),
            (Kind::Scatter, x, Some(out)) => start.scatter(x.first(), out, root),
            (Kind::AllToAll, [x], Some(out)) => match &part.receive {
                Some(receive) => start.all_to_all_uneven(x, &part.send, out, receive),
                None => start.all_to_all_dynamic(x, &part.send, out),
            },
            (Kind::Barrier, ..) => start.barrier(),
            (Kind::Send, [x], _) => start.send(x, to),
            (Kind::Receive, _, Some(out)) => start.receive(out, source),
            (Kind::SendReceive, [x], Some(out)) => start.send_receive(x, to, out, source),
            _ => unreachable!("each kind of call reads the arrays that it needs"),
        }
    }

    fn on_group<T: Element>(&self, start: Start<'_, Group>, all: &[Buffers<T>]) -> Result<Pending> {
        let (op, root, parts) = (self.op, self.root, || self.parts.iter());
        // Where only the root has an array, these have that one alone.
        let x = Vec::from_iter(all.iter().filter_map(|own| own.x.first()));
        let out = Vec::from_iter(all.iter().filter_map(|own| own.out.as_ref()));
        match (self.kind, out.first().copied()) {
            (Kind::AllReduce, None) => start.all_reduce(&x, op),
            (Kind::AllReduce, Some(_)) => start.all_reduce_into(&x, &out, op),
            (Kind::AllReduceList, _) => {
                start.all_reduce_list(&Vec::from_iter(all.iter().map(|own| &own.x[..])), op)
            }
            (Kind::Reduce, None) => start.reduce(&x, op, root),
            (Kind::Reduce, out) => start.reduce_into(&x, out, op, root),
            (Kind::Broadcast, _) => start.broadcast(&x, root),
            (Kind::AllGather, _) => match self.rows {
                Some(rows) => start.all_gather_columns(&x, &out, rows),
                None => start.all_gather(&x, &out),
            },
            (Kind::Gather, out) => start.gather(&x, out, root),
            (Kind::ReduceScatter, _) => start.reduce_scatter(&x, &out, op),
            (Kind::Scatter, _) => start.scatter(x.first().copied(), &out, root),
            (Kind::AllToAll, _) => {
                let send = Vec::from_iter(parts().map(|part| &part.send[..]));
                match Option::<Vec<_>>::from_iter(parts().map(|part| part.receive.as_deref())) {
                    Some(receive) => start.all_to_all_uneven(&x, &send, &out, &receive),
                    None => start.all_to_all_dynamic(&x, &send, &out),
                }
            }
            (Kind::Barrier, _) => start.barrier(),
            (Kind::SendReceive, _) => {
                let (to, source): (Vec<_>, Vec<_>) = parts()
                    .map(|part| (peer(part.to), peer(part.source)))
                    .unzip();
                start.send_receive(&x, &to, &out, &source)
            }
            (Kind::Send | Kind::Receive, _) => unreachable!("only a rank has these"),
        }
    }
}

/// A peer that could not be read is no rank, so no other call waits for this one.
fn peer(number: Option<usize>) -> usize {
    number.unwrap_or(usize::MAX)
}
