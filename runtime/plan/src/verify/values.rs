//! Runs a plan on symbols, and compares what it leaves behind with what the request asks for.

use std::fmt;
use std::rc::Rc;

use super::Flaw;
use super::ranges::RangeMap;
use super::reach::is_here;
use crate::{Action, Algorithm, Chunk, Endpoint, Machine, Place, Plan, Reduce, Request, Subtree};

/// What a range holds, as seen from one position in it.
#[derive(Clone, PartialEq)]
enum Expr {
    /// The bytes that a buffer held at the start, from this offset on.
    Input(u32, i128),
    Combine(Rc<Expr>, Rc<Expr>),
    Finish(Rc<Expr>),
    /// Times the weight of this source.
    Weighted(u32, Rc<Expr>),
    /// From f32 to the wire's type, in half the bytes, and back.
    Narrow(Rc<Expr>),
    Widen(Rc<Expr>),
}

impl Expr {
    fn input(at: Endpoint) -> Self {
        Self::Input(at.buffer, at.offset_bytes.into())
    }

    fn combine(left: Self, right: Self) -> Self {
        Self::Combine(left.into(), right.into())
    }

    fn tree(operands: &[Self]) -> Self {
        match operands {
            [only] => only.clone(),
            _ => {
                let (left, right) = operands.split_at(operands.len().next_power_of_two() / 2);
                Self::combine(Self::tree(left), Self::tree(right))
            }
        }
    }

    /// The same data, seen from `bytes` further on.
    fn shifted(&self, bytes: i128) -> Self {
        match self {
            Self::Input(buffer, offset) => Self::Input(*buffer, offset + bytes),
            Self::Combine(a, b) => Self::combine(a.shifted(bytes), b.shifted(bytes)),
            Self::Finish(inner) => Self::Finish(inner.shifted(bytes).into()),
            Self::Weighted(source, inner) => Self::Weighted(*source, inner.shifted(bytes).into()),
            Self::Narrow(inner) => Self::Narrow(inner.shifted(bytes * 2).into()),
            Self::Widen(inner) => Self::Widen(inner.shifted(bytes / 2).into()),
        }
    }

    fn leaves(&self) -> u32 {
        match self {
            Self::Input(..) => 1,
            Self::Combine(left, right) => left.leaves() + right.leaves(),
            Self::Finish(inner)
            | Self::Weighted(_, inner)
            | Self::Narrow(inner)
            | Self::Widen(inner) => inner.leaves(),
        }
    }
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input(buffer, offset) => write!(f, "b{buffer}[{offset}]"),
            Self::Combine(left, right) => write!(f, "({left} . {right})"),
            Self::Finish(inner) => write!(f, "finish {inner}"),
            Self::Weighted(source, inner) => write!(f, "w{source} {inner}"),
            Self::Narrow(inner) => write!(f, "narrow {inner}"),
            Self::Widen(inner) => write!(f, "widen {inner}"),
        }
    }
}

/// Buffers hold expressions as seen from their byte 0, so that a range can be cut anywhere.
#[derive(Clone)]
struct Memory {
    buffers: Vec<RangeMap<Expr>>,
    slots: Vec<Option<(Expr, u64)>>,
}

impl Memory {
    fn read(&mut self, place: Place, bytes: u64) -> Option<Expr> {
        match place {
            Place::Slot(slot) => {
                let (expr, written) = self.slots[slot as usize].as_ref()?;
                (*written == bytes).then(|| expr.clone())
            }
            Place::User(at) => {
                let buffer = &mut self.buffers[at.buffer as usize];
                let mut pieces = buffer.cut(at.offset_bytes..at.offset_bytes + bytes);
                let (_, first) = pieces.next()?;
                (pieces.all(|(_, piece)| piece == first))
                    .then(|| first.shifted(at.offset_bytes.into()))
            }
        }
    }

    fn write(&mut self, place: Place, bytes: u64, expr: &Expr) {
        match place {
            Place::Slot(slot) => self.slots[slot as usize] = Some((expr.clone(), bytes)),
            Place::User(at) => {
                let expr = expr.shifted(-i128::from(at.offset_bytes));
                let buffer = &mut self.buffers[at.buffer as usize];
                for (_, piece) in buffer.cut(at.offset_bytes..at.offset_bytes + bytes) {
                    *piece = expr.clone();
                }
            }
        }
    }

    /// The first byte at which `self` holds something else than `wanted`.
    fn compare(&mut self, wanted: &mut Self) -> Result<(), Flaw> {
        for (buffer, (found, wanted)) in
            self.buffers.iter_mut().zip(&mut wanted.buffers).enumerate()
        {
            let mut starts: Vec<u64> = found.iter().chain(wanted.iter()).map(|e| *e.0).collect();
            starts.sort_unstable();
            for start in starts {
                let pieces = found
                    .cut(start..start + 1)
                    .zip(wanted.cut(start..start + 1));
                for ((_, found), (_, wanted)) in pieces {
                    if found != wanted {
                        return Err(Flaw::Result {
                            buffer: buffer as u32,
                            offset_bytes: start,
                            found: found.shifted(start.into()).to_string(),
                            expected: wanted.shifted(start.into()).to_string(),
                        });
                    }
                }
            }
        }
        Ok(())
    }
}

pub(super) fn check(
    machine: &Machine,
    request: &Request,
    plan: &Plan,
    order: &[u32],
) -> Result<(), Flaw> {
    let untouched = |buffer| RangeMap::new(Expr::Input(buffer as u32, 0));
    let mut memory = Memory {
        buffers: (0..request.buffers.len()).map(untouched).collect(),
        slots: vec![None; plan.slots.len()],
    };
    let mut wanted = memory.clone();
    for &id in order {
        let step = &plan.steps[id as usize];
        let action = &step.action;
        let named = |subtree| expected(request, plan, &plan.chunks[step.chunk as usize], subtree);
        let accesses = action.accesses(request.reduction);
        let (reads, writes) = accesses.split_at(accesses.partition_point(|a| !a.writes));
        let operands = (reads.iter().map(|read| memory.read(read.place, read.bytes)))
            .collect::<Option<Vec<_>>>()
            .ok_or(Flaw::Step(id, "reads bytes that no one step wrote"))?;
        let result = match action {
            Action::Marker { .. } => continue,
            Action::Send(message) if operands == [named(message.subtree)] => continue,
            Action::Send(_) => return Err(Flaw::Step(id, "sends something else than it names")),
            Action::Release(message) => {
                if let Place::Slot(slot) = message.place {
                    memory.slots[slot as usize] = None;
                }
                continue;
            }
            Action::Receive(message) => named(message.subtree),
            Action::Copy { .. } | Action::Write { .. } => Expr::tree(&operands),
            Action::Reduce(fold) => {
                folded(request, fold, &operands).map_err(|why| Flaw::Step(id, why))?
            }
        };
        for write in writes {
            if let (Expr::Combine(..), Some(reduction)) = (&result, request.reduction)
                && !matches!(write.place, Place::Slot(slot)
                    if reduction.room_bytes(write.bytes) <= plan.slots[slot as usize].bytes)
            {
                return Err(Flaw::Step(id, "has no room for its partial results"));
            }
            memory.write(write.place, write.bytes, &result);
        }
    }
    for chunk in &plan.chunks {
        let flow = &request.flows[chunk.flow as usize];
        let (start, bytes) = (chunk.bytes.start, chunk.bytes.end - chunk.bytes.start);
        let (first, count) = (0, flow.sources.len() as u32);
        let result = expected(request, plan, chunk, Subtree { first, count });
        let (result, bytes) = match request.wire {
            Some(_) => (Expr::Widen(result.into()), 2 * bytes),
            None => (result, bytes),
        };
        for to in &flow.destinations {
            if is_here(machine, request.rank_of(*to)) {
                wanted.write(Place::User(in_buffer(request, *to, start)), bytes, &result);
            }
        }
    }
    memory.compare(&mut wanted)
}

/// Where byte `start` of a flow's range lies in the user's memory.
fn in_buffer(request: &Request, range: Endpoint, start: u64) -> Endpoint {
    let at = range.advanced(start);
    at.advanced(request.wire.map_or(0, |_| at.offset_bytes))
}

/// What the sources in `subtree` fold to, for `chunk`. All of them give the finished result.
fn expected(request: &Request, plan: &Plan, chunk: &Chunk, subtree: Subtree) -> Expr {
    let flow = &request.flows[chunk.flow as usize];
    let is_result = request.reduction.is_some() && subtree.count as usize == flow.sources.len();
    let is_ring = request.reduction.is_some() && plan.choice.algorithm == Algorithm::Ring;
    let first = match is_ring && is_result {
        true => request.ring_end(flow, chunk.bytes.end - 1) + 1,
        false => subtree.first as usize,
    };
    // A lone source travels as it is, and gets its weight where it is folded.
    let is_weighted = is_weighted(request) && (is_result || subtree.count > 1);
    let sources = (0..flow.sources.len()).cycle().skip(first);
    let sources = sources.take(subtree.count as usize).map(|source| {
        let mut leaf = Expr::input(in_buffer(request, flow.sources[source], chunk.bytes.start));
        if request.wire.is_some() {
            leaf = Expr::Narrow(leaf.into());
        }
        if is_weighted {
            leaf = Expr::Weighted(source as u32, leaf.into());
        }
        leaf
    });
    let fold = match is_ring {
        true => sources.reduce(Expr::combine).expect("a flow has a source"),
        false => Expr::tree(&Vec::from_iter(sources)),
    };
    match is_result {
        true => Expr::Finish(fold.into()),
        false => fold,
    }
}

fn is_weighted(request: &Request) -> bool {
    request.reduction.is_some_and(|it| it.is_weighted)
}

fn folded(request: &Request, fold: &Reduce, operands: &[Expr]) -> Result<Expr, &'static str> {
    if fold.conversion.is_some() {
        return match (&fold.inputs[..], operands) {
            _ if fold.conversion != request.wire => Err("converts to another type than the wire's"),
            ([input], [wide]) if input.partial && fold.finish => {
                Ok(Expr::Narrow(wide.clone().into()))
            }
            ([input], [narrow]) if !input.partial && !fold.finish => {
                Ok(Expr::Widen(narrow.clone().into()))
            }
            _ => Err("neither narrows nor widens one operand"),
        };
    }
    let mut operands = operands.to_vec();
    for (input, operand) in fold.inputs.iter().zip(&mut operands) {
        if input.partial != matches!(operand, Expr::Combine(..)) {
            return Err("mistakes elements for partial results, or the reverse");
        }
        if is_weighted(request) && !input.partial {
            *operand = Expr::Weighted(input.source, operand.clone().into());
        }
    }
    let result = Expr::tree(&operands);
    if result.leaves() != fold.subtree.count {
        return Err("folds another number of ranks than its subtree has");
    }
    Ok(if fold.finish {
        Expr::Finish(result.into())
    } else {
        result
    })
}
