//! One call of any collective as data: what it must give, and how to make it in each form.

use std::ops::Range;

use allfold::{Algorithm, Buffer, Group, Op, Rank, Report, Result, Start, Wire, bf16, f16};

use super::buffers::{Kind, Placed};
use super::job::{entry, here, position};
use super::reference::{Scalar, columns, ring, tree, weighted};
use super::values::Random;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collective {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    Gather,
    ReduceScatter,
    Scatter,
    AllToAll,
    AllToAllUneven,
    /// From the root to the next rank.
    Send,
    /// Each rank sends to the one `root` places on.
    SendReceive,
    Barrier,
}

use Collective::*;

impl Collective {
    pub(crate) const FOLDING: [Self; 3] = [AllReduce, Reduce, ReduceScatter];
    pub(crate) const ALL: [Self; 12] = [
        AllReduce,
        Reduce,
        Broadcast,
        AllGather,
        Gather,
        ReduceScatter,
        Scatter,
        AllToAll,
        AllToAllUneven,
        Send,
        SendReceive,
        Barrier,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Ranks,
    RanksStarted,
    OneThread,
    OneThreadStarted,
}

impl Form {
    pub(crate) const ALL: [Self; 4] = [
        Self::Ranks,
        Self::RanksStarted,
        Self::OneThread,
        Self::OneThreadStarted,
    ];
}

#[derive(Clone, Debug)]
pub(crate) struct Case {
    pub(crate) collective: Collective,
    /// Each rank's share. Collectives without shares work on the total.
    pub(crate) counts: Vec<usize>,
    pub(crate) op: Op,
    pub(crate) root: usize,
    /// It is ignored where the collective has no choice.
    pub(crate) in_place: bool,
    pub(crate) form: Form,
    /// These two are dealt over the ranks in turn. An output takes the next rank's offset.
    pub(crate) kinds: Vec<Kind>,
    pub(crate) offsets: Vec<usize>,
    pub(crate) seed: u64,
    /// One for each rank.
    pub(crate) weights: Option<Vec<f64>>,
    pub(crate) wire: Option<Wire>,
}

impl Case {
    /// A sum in place, on allfold's buffers, from one thread.
    pub(crate) fn new(collective: Collective, counts: &[usize]) -> Self {
        Self {
            collective,
            counts: counts.to_vec(),
            op: Op::Sum,
            root: 0,
            in_place: true,
            form: Form::OneThread,
            kinds: vec![Kind::Own],
            offsets: vec![0],
            seed: counts.iter().sum::<usize>() as u64,
            weights: None,
            wire: None,
        }
    }

    pub(crate) fn all_reduce(group: &Group, len: usize) -> Self {
        let mut counts = vec![0; group.size()];
        counts[0] = len;
        Self::new(AllReduce, &counts)
    }

    /// Makes the call on seeded inputs, and checks every buffer against the reference.
    pub(crate) fn check<T: Scalar>(&self, group: &Group) -> Result<Report> {
        let mut random = Random(self.seed);
        let input = |rank| random.values::<T>(self.input_len(rank));
        let inputs: Vec<_> = (0..group.size()).map(input).collect();
        self.check_on(group, &inputs, |report| {
            self.expected(&inputs, report.algorithm() == Some(Algorithm::Ring))
        })
    }

    /// The same for a call with a wire, which must give what it does on buffers of the wire's type.
    pub(crate) fn check_wire(&self, group: &Group) -> Result<Report> {
        let mut random = Random(self.seed);
        let input = |rank| random.values(self.input_len(rank));
        self.check_wire_on(group, &Vec::from_iter((0..group.size()).map(input)))
    }

    pub(crate) fn check_wire_on(&self, group: &Group, inputs: &[Vec<f32>]) -> Result<Report> {
        self.check_on(group, inputs, |report| match self.wire {
            Some(Wire::F16) => self.expected_in::<f16>(inputs, report),
            _ => self.expected_in::<bf16>(inputs, report),
        })
    }

    fn expected_in<W: Scalar<Accumulator = f32>>(
        &self,
        inputs: &[Vec<f32>],
        report: Report,
    ) -> Vec<Option<Vec<f32>>> {
        let narrow = |all: &Vec<f32>| Vec::from_iter(all.iter().map(|&x| W::finish(Op::Sum, x, 1)));
        let inputs = Vec::from_iter(inputs.iter().map(narrow));
        let outputs = self.expected(&inputs, report.algorithm() == Some(Algorithm::Ring));
        let widen = |all: Vec<W>| all.into_iter().map(W::widen).collect();
        outputs.into_iter().map(|it| it.map(widen)).collect()
    }

    /// Makes the call on `inputs`. `expected` gives each rank's output, if it has one.
    pub(crate) fn check_on<T: Scalar>(
        &self,
        group: &Group,
        inputs: &[Vec<T>],
        expected: impl FnOnce(Report) -> Vec<Option<Vec<T>>>,
    ) -> Result<Report> {
        let mut random = Random(!self.seed);
        let (mut memories, mut ins, mut outs) = (Vec::new(), Vec::new(), Vec::new());
        for (r, rank) in here(group).zip(group.ranks()) {
            let mut add = |side: usize, contents: Vec<T>| {
                let offset = self.offsets[(r + side) % self.offsets.len()];
                let kind = self.kinds[r % self.kinds.len()];
                let placed = Placed::new(rank, kind, offset, &contents)?;
                let buffer = placed.buffer.clone();
                memories.push((placed, contents));
                Ok((buffer, memories.len() - 1))
            };
            if let Some([input, output]) = self.shared_ranges(r) {
                let mut contents = random.values(input.end.max(output.end));
                contents[input.clone()].copy_from_slice(&inputs[r]);
                let (both, memory) = add(0, contents)?;
                ins.push(both.slice(input)?);
                outs.push((both.slice(output.clone())?, (memory, output)));
            } else {
                let len = self.output_len(r);
                ins.push(add(0, inputs[r].clone())?.0);
                let (output, memory) = add(1, random.values(len))?;
                outs.push((output, (memory, 0..len)));
            }
        }
        let (outs, targets): (Vec<_>, Vec<_>) = outs.into_iter().unzip();
        let report = (self.call(group, &ins, &outs))
            .unwrap_or_else(|error| panic!("{self:?} on {group:?}: {error:?}"));
        let outputs = expected(report).into_iter().skip(here(group).start);
        for ((memory, range), output) in targets.into_iter().zip(outputs) {
            if let Some(output) = output {
                memories[memory].1[range].copy_from_slice(&output);
            }
        }
        for (placed, contents) in &memories {
            placed.expect(contents, format_args!("{self:?}, {report:?}"))?;
        }
        Ok(report)
    }

    fn size(&self) -> usize {
        self.counts.len()
    }

    fn total(&self) -> usize {
        self.counts.iter().sum()
    }

    fn share(&self, rank: usize) -> Range<usize> {
        let start = self.counts[..rank].iter().sum();
        start..start + self.counts[rank]
    }

    /// The elements that go from one rank to another in an all-to-all.
    fn carried(&self, from: usize, to: usize) -> usize {
        let (size, total) = (self.size(), self.total());
        match self.collective {
            AllToAll => total / size + usize::from(to < total % size),
            _ => self.counts[(2 * from + to) % size],
        }
    }

    pub(crate) fn sends(&self, from: usize) -> Vec<usize> {
        (0..self.size()).map(|to| self.carried(from, to)).collect()
    }

    pub(crate) fn receives(&self, to: usize) -> Vec<usize> {
        let from = 0..self.size();
        from.map(|from| self.carried(from, to)).collect()
    }

    pub(crate) fn next(&self, rank: usize) -> usize {
        let hops = if self.collective == Send {
            1
        } else {
            self.root
        };
        (rank + hops) % self.size()
    }

    pub(crate) fn previous(&self, rank: usize) -> usize {
        (0..self.size()).find(|&r| self.next(r) == rank).unwrap()
    }

    pub(crate) fn input_len(&self, rank: usize) -> usize {
        match self.collective {
            AllGather | Gather | SendReceive => self.counts[rank],
            AllToAllUneven => self.sends(rank).iter().sum(),
            _ => self.total(),
        }
    }

    pub(crate) fn output_len(&self, rank: usize) -> usize {
        match self.collective {
            ReduceScatter | Scatter => self.counts[rank],
            SendReceive => self.counts[self.previous(rank)],
            AllToAll | AllToAllUneven => self.receives(rank).iter().sum(),
            _ => self.total(),
        }
    }

    /// Where the input and the output lie, if they are in one buffer. Those that can't overlap
    /// are neighbours.
    pub(crate) fn shared_ranges(&self, rank: usize) -> Option<[Range<usize>; 2]> {
        let (all, input) = (0..self.total(), self.input_len(rank));
        Some(match self.collective {
            Broadcast => [all.clone(), all],
            _ if !self.in_place => return None,
            AllReduce | Reduce => [all.clone(), all],
            AllGather | Gather => [self.share(rank), all],
            ReduceScatter | Scatter => [all, self.share(rank)],
            _ => [0..input, input..input + self.output_len(rank)],
        })
    }

    /// Each rank's output, or `None` where it must stay as it was.
    pub(crate) fn expected<T: Scalar>(
        &self,
        inputs: &[Vec<T>],
        is_ring: bool,
    ) -> Vec<Option<Vec<T>>> {
        let (size, root) = (self.size(), self.root);
        let ring_share_bytes = (self.total() * size_of::<T>())
            .div_ceil(size)
            .next_multiple_of(256);
        let fold = |index: usize, column: &[T]| {
            let last = is_ring.then(|| match self.collective {
                AllReduce => index * size_of::<T>() / ring_share_bytes,
                Reduce => root,
                _ => (0..size).find(|&r| index < self.share(r).end).unwrap(),
            });
            match (&self.weights, last) {
                (Some(weights), _) => weighted(self.op, weights, column, last),
                (None, Some(last)) => ring(self.op, column, last),
                (None, None) => tree(self.op, column),
            }
        };
        let whole = match self.collective {
            AllReduce | Reduce | ReduceScatter => columns(inputs, fold),
            AllGather | Gather => inputs.concat(),
            _ => inputs[root].clone(),
        };
        let output = |rank: usize| match self.collective {
            AllReduce | AllGather | Broadcast => Some(whole.clone()),
            Reduce | Gather => (rank == root).then(|| whole.clone()),
            ReduceScatter | Scatter => Some(whole[self.share(rank)].to_vec()),
            Send => (rank == self.next(root)).then(|| whole.clone()),
            SendReceive => Some(inputs[self.previous(rank)].clone()),
            AllToAll | AllToAllUneven => {
                let part = |from: usize| {
                    let start: usize = self.sends(from)[..rank].iter().sum();
                    &inputs[from][start..][..self.carried(from, rank)]
                };
                Some((0..size).flat_map(part).copied().collect())
            }
            Barrier => None,
        };
        (0..size).map(output).collect()
    }

    fn call<T: Scalar>(
        &self,
        group: &Group,
        inputs: &[Buffer<T>],
        outputs: &[Buffer<T>],
    ) -> Result<Report> {
        if matches!(self.form, Form::OneThread | Form::OneThreadStarted) {
            return self.call_group(group, inputs, outputs);
        }
        let call = |rank: &Rank| {
            self.call_rank(
                rank,
                entry(group, inputs, rank),
                entry(group, outputs, rank),
            )
        };
        let reports = group.run(call)?;
        if !matches!(self.collective, Send | SendReceive) {
            assert!(reports.iter().all(|r| *r == reports[0]), "{reports:?}");
        }
        Ok(reports[position(group, self.root).unwrap_or(0)])
    }
}

/// A rank or a group.
trait Caller: Sized {
    /// A start with its own of all ranks' `weights`.
    fn weighing(&self, weights: Option<&[f64]>) -> Start<'_, Self>;
}

impl Caller for Rank {
    fn weighing(&self, weights: Option<&[f64]>) -> Start<'_, Self> {
        (weights.map(|all| all[self.index()]).into_iter()).fold(self.start(), Start::weight)
    }
}

impl Caller for Group {
    fn weighing(&self, weights: Option<&[f64]>) -> Start<'_, Self> {
        (weights.map(|all| &all[here(self)]).into_iter()).fold(self.start(), Start::weights)
    }
}

/// Calls a collective on `$on`, blocking or started as the case's form says.
macro_rules! call {
    ($case:ident, $on:ident.$name:ident($($argument:expr),*)) => {
        match $case.form {
            Form::Ranks | Form::OneThread if $case.weights.is_none() && $case.wire.is_none() => {
                $on.$name($($argument),*)
            }
            _ => {
                let start = $on.weighing($case.weights.as_deref());
                let start = $case.wire.into_iter().fold(start, Start::wire);
                start.$name($($argument),*)?.wait()
            }
        }
    };
}

impl Case {
    pub(crate) fn call_rank<T: Scalar>(
        &self,
        rank: &Rank,
        x: &Buffer<T>,
        y: &Buffer<T>,
    ) -> Result<Report> {
        let (r, op, root) = (rank.index(), self.op, self.root);
        let at_root = |buffer| (r == root).then_some(buffer);
        let (to, from) = (self.next(r), self.previous(r));
        match self.collective {
            AllReduce if self.in_place => call!(self, rank.all_reduce(x, op)),
            AllReduce => call!(self, rank.all_reduce_into(x, y, op)),
            Reduce if self.in_place => call!(self, rank.reduce(x, op, root)),
            Reduce => call!(self, rank.reduce_into(x, at_root(y), op, root)),
            Broadcast => call!(self, rank.broadcast(x, root)),
            AllGather => call!(self, rank.all_gather(x, y)),
            Gather => call!(self, rank.gather(x, at_root(y), root)),
            ReduceScatter => call!(self, rank.reduce_scatter(x, y, op)),
            Scatter => call!(self, rank.scatter(at_root(x), y, root)),
            AllToAll => call!(self, rank.all_to_all(x, y)),
            AllToAllUneven => {
                let (send, receive) = (self.sends(r), self.receives(r));
                call!(self, rank.all_to_all_uneven(x, &send, y, &receive))
            }
            Send if r == root && r != to => call!(self, rank.send(x, to)),
            Send if r != root && from == root => call!(self, rank.receive(y, from)),
            Send if r != root => Ok(Report::default()),
            Send | SendReceive => call!(self, rank.send_receive(x, to, y, from)),
            Barrier => call!(self, rank.barrier()),
        }
    }

    pub(crate) fn call_group<T: Scalar>(
        &self,
        group: &Group,
        x: &[Buffer<T>],
        y: &[Buffer<T>],
    ) -> Result<Report> {
        let (op, root, ranks) = (self.op, self.root, || here(group));
        let at_root = position(group, root);
        let [root_x, root_y] = [x, y].map(|buffers| at_root.map(|at| &buffers[at]));
        match self.collective {
            AllReduce if self.in_place => call!(self, group.all_reduce(x, op)),
            AllReduce => call!(self, group.all_reduce_into(x, y, op)),
            Reduce if self.in_place => call!(self, group.reduce(x, op, root)),
            Reduce => call!(self, group.reduce_into(x, root_y, op, root)),
            Broadcast => call!(self, group.broadcast(x, root)),
            AllGather => call!(self, group.all_gather(x, y)),
            Gather => call!(self, group.gather(x, root_y, root)),
            ReduceScatter => call!(self, group.reduce_scatter(x, y, op)),
            Scatter => call!(self, group.scatter(root_x, y, root)),
            AllToAll => call!(self, group.all_to_all(x, y)),
            AllToAllUneven => {
                let send: Vec<_> = ranks().map(|r| self.sends(r)).collect();
                let receive: Vec<_> = ranks().map(|r| self.receives(r)).collect();
                call!(self, group.all_to_all_uneven(x, &send, y, &receive))
            }
            Send => {
                let to = self.next(root);
                // The buffer for a rank of another process is ignored.
                let [sender, receiver] = [root, to].map(|r| position(group, r).unwrap_or(0));
                call!(self, group.send(root, &x[sender], to, &y[receiver]))
            }
            SendReceive => {
                let to: Vec<_> = ranks().map(|r| self.next(r)).collect();
                let from: Vec<_> = ranks().map(|r| self.previous(r)).collect();
                call!(self, group.send_receive(x, &to, y, &from))
            }
            Barrier => call!(self, group.barrier()),
        }
    }
}
