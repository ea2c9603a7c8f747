//! Other libraries' collectives, which a trace shows only as a kernel on each rank.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;

use super::Collective;
use crate::model::args::Key;
use crate::{GroupId, Kind, SpanId, Trace};

/// The ranks of a process group run its collectives of one operation in one order. Other operations
/// don't count, since a pipeline's stages send and receive different numbers of times.
pub(super) fn all(trace: &Trace) -> Vec<Collective> {
    let is_kernel = |&id: &SpanId| trace.span(id).kind == Kind::Comm && !trace.is_step(id);
    let mut kernels: Vec<_> = trace.iter().map(|(id, _)| id).filter(is_kernel).collect();
    kernels.sort_by_key(|&id| trace.span(id).start_ns);
    let (mut counts, mut numbers) = (HashMap::<_, u64>::default(), HashMap::default());
    let mut series = HashMap::<_, BTreeMap<GroupId, VecDeque<SpanId>>>::default();
    for id in kernels {
        let group = [Key::ProcessGroup, Key::ProcessGroupRanks].map(|key| trace.text(id, key));
        let sequence = trace.number(id, Key::Sequence);
        let count = counts.entry((trace.group_of(id), group)).or_default();
        numbers.insert(id, sequence.unwrap_or(*count));
        *count += 1;
        let ranks = series
            .entry((group, operation(trace, id), sequence))
            .or_default();
        ranks.entry(trace.group_of(id)).or_default().push_back(id);
    }
    let mut all = Vec::new();
    for ((_, operation, sequence), ranks) in series {
        let queues = Vec::from_iter(ranks.into_values());
        let is_even = queues.iter().all(|queue| queue.len() == queues[0].len());
        let sets = match &*operation.to_lowercase() {
            // Those of two ranks need not be the two ends of one message. An all-to-all is also made
            // of `SendRecv`, and then all ranks have as many.
            "send" | "recv" => alone(queues),
            "sendrecv" if !is_even => alone(queues),
            _ if sequence.is_some() && is_even && queues[0].len() == 1 => {
                vec![queues.into_iter().flatten().collect()]
            }
            _ => by_time(trace, queues),
        };
        for spans in sets {
            let name = format!("{operation} #{}", numbers[&spans[0]]);
            let size = spans
                .iter()
                .find_map(|&id| trace.number(id, Key::GroupSize));
            let mut collective = Collective::gather(trace, spans, operation.into(), name);
            collective.split.transfer_ns = collective.duration_ns() - collective.split.waiting_ns;
            collective.size = size
                .and_then(|size| size.try_into().ok())
                .or(collective.size);
            all.push(collective);
        }
    }
    all
}

fn alone(queues: Vec<VecDeque<SpanId>>) -> Vec<Vec<SpanId>> {
    queues.into_iter().flatten().map(|id| vec![id]).collect()
}

/// Matches the ranks' next kernels that ran at one moment. The others were not waiting for each
/// other: the traces began at different collectives, or the clocks disagree.
fn by_time(trace: &Trace, mut queues: Vec<VecDeque<SpanId>>) -> Vec<Vec<SpanId>> {
    let mut sets = Vec::new();
    loop {
        let heads = queues.iter().filter_map(|queue| queue.front());
        let Some(first) = heads.copied().min_by_key(|&id| trace.span(id).end_ns) else {
            return sets;
        };
        let had_begun = |id: &mut SpanId| trace.span(*id).start_ns <= trace.span(first).end_ns;
        let members = queues
            .iter_mut()
            .filter_map(|queue| queue.pop_front_if(had_begun));
        sets.push(members.collect());
    }
}

/// `AllReduce` for `ncclKernel_AllReduce_RING_LL_Sum_float(...)`, unless the arguments say.
fn operation(trace: &Trace, id: SpanId) -> &str {
    if let Some(operation) = trace.text(id, Key::Collective) {
        return operation;
    }
    let name = trace.name(id);
    if let Some(("gloo" | "mpi", operation)) = name.split_once(':') {
        return operation;
    }
    let from_nccl = || name.split_once("Kernel_")?.1.split(['_', '(', '<']).next();
    let words = || name.split(|c: char| !c.is_alphanumeric() && c != '_');
    let function = || name.split(['<', '(']).next()?.rsplit([' ', ':']).next();
    from_nccl()
        .or_else(|| words().find(|word| word.contains("reduce") || word.contains("ccl")))
        .or_else(|| function().filter(|function| !function.is_empty()))
        .unwrap_or(name)
}

/// From the arguments that PyTorch gives a kernel, or the shapes that it records for Gloo.
pub(super) fn message_bytes(trace: &Trace, id: SpanId) -> Option<u64> {
    let first = |list: &'_ str| -> String {
        let item = list
            .trim_start_matches(['[', ' ', '"'])
            .split([']', '"'])
            .next();
        item.unwrap_or_default().to_owned()
    };
    let (dtype, elements) = match trace.text(id, Key::DType) {
        Some(dtype) => {
            let [input, output] =
                [Key::ElementsIn, Key::ElementsOut].map(|key| trace.number(id, key));
            (dtype.to_owned(), input.max(output)?)
        }
        // These are of the input, which for a gather is only one rank's part.
        None if trace.name(id).contains("gather") => return None,
        None => {
            let dims = first(trace.text(id, Key::Dims)?);
            let mut dims = dims.split(',').map(|dim| dim.trim().parse::<u64>().ok());
            let elements = dims.try_fold(1, |product: u64, dim| product.checked_mul(dim?))?;
            (first(trace.text(id, Key::Types)?), elements)
        }
    };
    let element_bytes = match dtype.trim_start_matches("c10::") {
        "Byte" | "Char" | "Bool" | "unsigned char" | "signed char" | "bool" => 1,
        small if small.starts_with("Float8") => 1,
        "Half" | "BFloat16" | "Short" | "short int" => 2,
        "Float" | "Int" | "float" | "int" => 4,
        "Double" | "Long" | "ComplexFloat" | "double" | "long int" => 8,
        "ComplexDouble" => 16,
        _ => return None,
    };
    elements.checked_mul(element_bytes)
}
