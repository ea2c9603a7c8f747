//! What a rank asks for, and whether the ranks' calls fit together.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DType, Op, Reduction, weights};

/// The kinds of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "`allfold::Rank` documents them")]
pub enum Collective {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    /// A send, which is party 0, and its receive.
    Transfer,
    Barrier,
    Split,
    /// What each process found in its part of a sharded array.
    Sharded,
}

impl Collective {
    /// Its name in messages and traces.
    pub const fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::Reduce => "reduce",
            Self::Broadcast => "broadcast",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::Transfer => "send/receive",
            Self::Barrier => "barrier",
            Self::Split => "split",
            Self::Sharded => "sharded",
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What only some calls carry.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detail {
    /// Nothing.
    #[default]
    None,
    /// The lengths of a list of tensors that are reduced together.
    Tensors(Vec<u64>),
    /// An all-to-all's elements for each peer.
    Counts {
        /// How many go to each.
        send: Vec<u64>,
        /// How many come from each.
        receive: Vec<u64>,
    },
    /// The sub-group that a rank joins.
    Color(Option<u64>),
    /// A few bytes for every other party.
    Note(Vec<u8>),
    /// An all-to-all's elements to each peer, where its output is only room for what comes.
    Sends(Vec<u64>),
    /// The rows of an all-gather that joins each row by itself.
    Rows(u64),
}

impl Detail {
    /// An all-to-all's elements to each peer.
    pub fn sends(&self) -> Option<&[u64]> {
        match self {
            Self::Counts { send, .. } | Self::Sends(send) => Some(send),
            _ => None,
        }
    }
}

/// One rank's part in a collective, without its memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// Its kind.
    pub collective: Collective,
    /// The type of its buffers, if it has any.
    pub dtype: Option<DType>,
    /// Its operation, if it reduces.
    pub op: Option<Op>,
    /// Its root, if it has one.
    pub root: Option<u32>,
    /// The elements that it reads.
    pub input: Option<u64>,
    /// The elements that it writes.
    pub output: Option<u64>,
    /// If the two share bytes, how many bytes after the output's start the input starts.
    pub overlap_bytes: Option<i64>,
    /// The shape of the caller's array, if it gave one.
    pub shape: Option<Vec<u64>>,
    /// The f64 that this rank's elements count for.
    pub weight_bits: Option<u64>,
    /// The narrower type that its f32 elements travel in.
    pub wire: Option<DType>,
    /// The rest.
    pub detail: Detail,
    /// Why the call can't run and which rank is at fault, if that is known before matching.
    pub invalid: Option<String>,
}

impl Call {
    /// A call with no arguments.
    pub fn new(collective: Collective) -> Self {
        Self {
            collective,
            dtype: None,
            op: None,
            root: None,
            input: None,
            output: None,
            overlap_bytes: None,
            shape: None,
            weight_bits: None,
            wire: None,
            detail: Detail::None,
            invalid: None,
        }
    }

    /// What is wrong with its weight or its wire, if anything is.
    pub fn check_options(&self) -> Result<(), String> {
        match (self.wire, self.dtype) {
            (None, _) | (Some(DType::F16 | DType::Bf16), Some(DType::F32)) => self.check_weight(),
            (Some(wire), Some(dtype)) => Err(format!("a {wire} wire is for f32, not for {dtype}")),
            (Some(wire), None) => Err(format!("it moves no data, so it has no {wire} wire")),
        }
    }

    /// Its arithmetic among so many `ranks`, which is in the wire's type if it has one.
    pub fn reduction(&self, ranks: usize) -> Option<Reduction> {
        let plain = Reduction::new(self.wire.or(self.dtype)?, self.op?, ranks as u32);
        Some(self.weight_bits.map_or(plain, |_| plain.weighted()))
    }

    /// Whether `party` could have made it among so many `parties`. Another process's may be damaged.
    pub fn is_well_formed(&self, party: usize, parties: usize) -> bool {
        use Collective::*;
        let is_root = self.root == Some(party as u32);
        // Whether it has an input, an output, an operation and a root.
        let shape = match self.collective {
            AllReduce | ReduceScatter => [true, true, true, false],
            AllGather | AllToAll => [true, true, false, false],
            Reduce => [true, is_root, true, true],
            Gather => [true, is_root, false, true],
            Scatter => [is_root, true, false, true],
            Broadcast => [is_root, !is_root || self.wire.is_some(), false, true],
            Transfer => [party == 0, party == 1, false, false],
            Barrier | Split | Sharded => [false; 4],
        };
        let is_sum_of = |whole: Option<u64>, parts: &[u64]| {
            whole.map(u128::from) == Some(parts.iter().map(|&part| u128::from(part)).sum())
        };
        let has_its_detail = match (self.collective, &self.detail) {
            (AllToAll, Detail::Counts { send, receive }) => {
                [send.len(), receive.len()] == [parties; 2]
                    && is_sum_of(self.input, send)
                    && is_sum_of(self.output, receive)
            }
            (AllToAll, Detail::Sends(send)) => send.len() == parties && is_sum_of(self.input, send),
            (AllGather, &Detail::Rows(rows)) => {
                self.input.is_some_and(|it| it.is_multiple_of(rows))
            }
            (AllReduce, Detail::Tensors(lengths)) => is_sum_of(self.input, lengths),
            (Split, Detail::Color(_)) | (Sharded, Detail::Note(_)) => true,
            (AllToAll | Split | Sharded, _) => false,
            (_, detail) => *detail == Detail::None,
        };
        let is_sound = shape
            == [
                self.input.is_some(),
                self.output.is_some(),
                self.op.is_some(),
                self.root.is_some(),
            ]
            && has_its_detail
            && self.check_options().is_ok()
            && self.dtype.is_some() != matches!(self.collective, Barrier | Split)
            && self.root.is_none_or(|root| (root as usize) < parties)
            && (self.input.iter().chain(&self.output)).all(|&length| length <= 1 << 48)
            && (!matches!(self.collective, AllReduce | Reduce | Broadcast)
                || self
                    .input
                    .zip(self.output)
                    .is_none_or(|(input, output)| input == output))
            && (self.op.zip(self.dtype)).is_none_or(|(op, dtype)| op.accepts(dtype));
        is_sound || self.invalid.is_some()
    }

    /// The length of the buffer that every rank must agree on, where there is one.
    fn common_length(&self) -> Option<u64> {
        use Collective::*;
        match self.collective {
            AllReduce | Reduce | ReduceScatter | Broadcast | Transfer => self.input.or(self.output),
            AllGather => self.output,
            AllToAll | Gather | Scatter | Barrier | Split | Sharded => None,
        }
    }

    fn describe_data(&self) -> String {
        let dtype = self.dtype.map(|d| d.to_string()).unwrap_or_default();
        match (&self.detail, self.common_length()) {
            (Detail::Tensors(lengths), _) => format!("a list of {} {dtype} tensors", lengths.len()),
            (_, Some(length)) => match self.collective {
                Collective::AllGather => format!("an output of {length} {dtype}"),
                Collective::ReduceScatter => format!("an input of {length} {dtype}"),
                _ => format!("{length} {dtype}"),
            },
            (_, None) => dtype,
        }
    }
}

/// Why a set of calls does not run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    /// One rank's call is wrong by itself.
    Invalid(String),
    /// The calls disagree.
    Mismatch(String),
}

/// Checks that `calls`, made by `ranks` in that order, are one collective.
pub(crate) fn agree(calls: &[&Call], ranks: &[u32]) -> Result<(), Refusal> {
    if let Some(why) = calls.iter().find_map(|call| call.invalid.clone()) {
        return Err(Refusal::Invalid(why));
    }
    for (call, rank) in calls.iter().zip(ranks).skip(1) {
        if let Some([first, other]) = difference(calls[0], call) {
            let text = format!("rank {} {first}, rank {rank} {other}", ranks[0]);
            return Err(Refusal::Mismatch(text));
        }
    }
    check_lengths(calls, ranks).map_err(Refusal::Mismatch)?;
    weights::check_total(calls).map_err(Refusal::Invalid)?;
    check_overlaps(calls, ranks).map_err(Refusal::Invalid)
}

/// What each of two calls says about the first thing on which they differ.
fn difference(a: &Call, b: &Call) -> Option<[String; 2]> {
    fn tensors(call: &Call) -> Option<&[u64]> {
        match &call.detail {
            Detail::Tensors(lengths) => Some(lengths),
            _ => None,
        }
    }
    fn rows(call: &Call) -> Option<u64> {
        match call.detail {
            Detail::Rows(rows) => Some(rows),
            _ => None,
        }
    }
    let both = |say: &dyn Fn(&Call) -> String| Some([say(a), say(b)]);
    if a.collective != b.collective {
        return both(&|call| format!("called {}", call.collective));
    }
    if let (Some(x), Some(y), Some(x_type), Some(y_type)) = (&a.shape, &b.shape, a.dtype, b.dtype)
        && (x, x_type) != (y, y_type)
    {
        let sides = [(x_type, x), (y_type, y)];
        return Some(sides.map(|(dtype, shape)| format!("passed {dtype} of shape {shape:?}")));
    }
    if let (Some(x), Some(y)) = (tensors(a), tensors(b))
        && let Some(i) = x.iter().zip(y).position(|(x, y)| x != y)
    {
        return Some([x[i], y[i]].map(|length| format!("passed {length} elements in tensor {i}")));
    }
    if (a.dtype, a.common_length(), tensors(a)) != (b.dtype, b.common_length(), tensors(b)) {
        return both(&|call| format!("passed {}", call.describe_data()));
    }
    if rows(a) != rows(b) {
        return both(&|call| match rows(call) {
            Some(rows) => format!("joins the columns of {rows} rows"),
            None => "joins whole inputs".to_owned(),
        });
    }
    if a.wire != b.wire {
        return both(&|call| {
            format!(
                "asked for {} wire",
                call.wire.map_or("no".to_owned(), |it| format!("a {it}"))
            )
        });
    }
    if a.weight_bits.is_some() != b.weight_bits.is_some() {
        return both(&|call| format!("gave {} weight", call.weight_bits.map_or("no", |_| "a")));
    }
    match (a.op, b.op, a.root, b.root) {
        (Some(x), Some(y), ..) if x != y => Some([x, y].map(|op| format!("asked for {op}"))),
        (.., Some(x), Some(y)) if x != y => Some([x, y].map(|root| format!("named root {root}"))),
        _ => None,
    }
}

/// Checks the lengths that depend on every rank's.
fn check_lengths(calls: &[&Call], ranks: &[u32]) -> Result<(), String> {
    let root = calls[0].root.unwrap_or(0) as usize;
    let (whole, side, parts, other_side): (_, _, fn(&Call) -> _, _) = match calls[0].collective {
        Collective::AllGather | Collective::Gather => {
            (calls[root].output, "output", |c| c.input, "inputs")
        }
        Collective::ReduceScatter | Collective::Scatter => {
            (calls[root].input, "input", |c| c.output, "outputs")
        }
        Collective::AllToAll => return check_counts(calls, ranks),
        _ => return Ok(()),
    };
    let parts: Vec<u64> = calls.iter().map(|call| parts(call).unwrap_or(0)).collect();
    let (whole, total) = (whole.unwrap_or(0), parts.iter().sum::<u64>());
    if whole == total {
        return Ok(());
    }
    Err(format!(
        "the {side} of rank {} has {whole} elements, but the {other_side} have {total}: {parts:?}",
        ranks[root]
    ))
}

fn check_counts(calls: &[&Call], ranks: &[u32]) -> Result<(), String> {
    for (from, sender) in calls.iter().enumerate() {
        for (to, receiver) in calls.iter().enumerate() {
            if let (Some(send), Detail::Counts { receive, .. }) =
                (sender.detail.sends(), &receiver.detail)
                && send[to] != receive[from]
            {
                let (sent, expected) = (send[to], receive[from]);
                let (from, to) = (ranks[from], ranks[to]);
                return Err(format!(
                    "rank {from} sends {sent} elements to rank {to}, which expects {expected}"
                ));
            }
        }
    }
    for (to, receiver) in calls.iter().enumerate() {
        let sent = || (calls.iter()).filter_map(|call| Some(call.detail.sends()?[to]));
        let (total, room) = (sent().sum::<u64>(), receiver.output.unwrap_or(0));
        if total > room {
            return Err(format!(
                "the output of rank {} has room for {room} elements, but it is sent {total}: {:?}",
                ranks[to],
                Vec::from_iter(sent())
            ));
        }
    }
    Ok(())
}

/// An input and an output may share bytes only where the collective puts that very input.
fn check_overlaps(calls: &[&Call], ranks: &[u32]) -> Result<(), String> {
    let (mut inputs_before, mut outputs_before) = (0, 0);
    for (call, rank) in calls.iter().zip(ranks) {
        let element_bytes = call.dtype.map_or(0, DType::bytes) as i64;
        let (in_place, allowed) = match call.collective {
            _ if matches!(call.detail, Detail::Rows(_)) => (None, "apart"),
            Collective::AllGather | Collective::Gather => (
                Some(inputs_before),
                "apart, or the input its own part of the output",
            ),
            Collective::ReduceScatter | Collective::Scatter => (
                Some(-outputs_before),
                "apart, or the output its own part of the input",
            ),
            Collective::AllToAll => (None, "apart"),
            _ => (Some(0), "the same range or apart"),
        };
        if call.overlap_bytes.is_some() && call.overlap_bytes != in_place.map(|n| n * element_bytes)
        {
            return Err(format!(
                "rank {rank}: its input and output overlap; they must be {allowed}"
            ));
        }
        inputs_before += call.input.unwrap_or(0) as i64;
        outputs_before += call.output.unwrap_or(0) as i64;
    }
    Ok(())
}
