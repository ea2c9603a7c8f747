//! Decides which spans are work, and which of those are communication, where a category does not say.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::model::Role;
use crate::read::Options;
use crate::read::categories::on_a_stream;
use crate::read::collect::{Collector, Source};
use crate::read::file::Format;
use crate::{Kind, Span, Timing, Trace, TrackId};

/// In the names of the kernels of collective libraries.
const LIBRARIES: [&str; 11] = [
    "nccl",
    "rccl",
    "xccl",
    "hccl",
    "cncl",
    "oneccl",
    "msccl",
    "nvshmem",
    "rocshmem",
    // DeepEP's exchange of tokens between experts.
    "::internode",
    "::intranode",
];
/// In the names of others' kernels, once those are in lower case and have no `_` or `-`.
const OPERATIONS: [&str; 8] = [
    "allreduce",
    "allgather",
    "reducescatter",
    "alltoall",
    "crossdevicereduce",
    "collectivepermute",
    "epdispatch",
    "epcombine",
];

/// Returns for each file whether its work ran on the CPU.
pub(super) fn classify(trace: &mut Trace, collector: &Collector, options: &Options) -> Vec<bool> {
    find_streams(trace, collector);
    let is_cpu = find_operators(trace, collector);
    let mut known = vec![[None; 2]; trace.args.strings.len()];
    for span in (trace.spans.iter_mut()).filter(|span| span.kind == Kind::Compute) {
        let file = collector.sources[span.track.0 as usize].file;
        // The names in allfold's traces, and a CPU's operators, are no library's kernels.
        let is_kernel = collector.files[file].recording.is_none() && !is_cpu[file];
        let is_comm = known[span.name as usize][usize::from(is_kernel)].get_or_insert_with(|| {
            let name = trace.args.string(span.name);
            let mut patterns = options.communication.iter();
            (is_kernel && is_comm_kernel(name)) || patterns.any(|pattern| pattern.matches(name))
        });
        if *is_comm {
            span.kind = Kind::Comm;
        }
    }
    is_cpu
}

fn is_comm_kernel(name: &str) -> bool {
    // A compiler names a kernel after the operators around it, and the layout is local arithmetic.
    if name.starts_with("triton_") || name.contains("get_dispatch_layout") {
        return false;
    }
    // Template arguments name other things than the kernel, as in cub's `WarpAllReduce`.
    let plain = name.split('<').next().unwrap_or(name);
    let plain = plain.to_lowercase().replace(['_', '-'], "");
    LIBRARIES.iter().any(|word| name.contains(word))
        || OPERATIONS.iter().any(|word| plain.contains(word))
}

/// In JAX's traces a track's name says what it holds. A device's other tracks repeat its streams
/// by operator, module or line of source. A TPU has no streams, and its operators are its work.
fn find_streams(trace: &mut Trace, collector: &Collector) {
    if collector.files.iter().all(|file| file.devices.is_empty()) {
        return;
    }
    let sources = &collector.sources;
    let is_named =
        |index: usize, start| (sources[index].name.iter()).any(|it| it.starts_with(start));
    let mut has_streams = vec![false; collector.files.len()];
    for (index, source) in sources.iter().enumerate() {
        has_streams[source.file] |= is_named(index, "Stream #");
    }
    let is_work = |(index, source): (usize, &Source)| {
        let file = &collector.files[source.file];
        let start = if has_streams[source.file] {
            "Stream #"
        } else {
            "XLA Ops"
        };
        (file.format == Format::Jax && file.devices.contains_key(&source.pid))
            .then(|| is_named(index, start))
    };
    let is_work = Vec::from_iter(sources.iter().enumerate().map(is_work));
    for span in &mut trace.spans {
        (span.kind, span.timing) = match is_work[span.track.0 as usize] {
            Some(true) => (
                on_a_stream(trace.args.string(span.name).as_bytes()).0,
                Timing::Device,
            ),
            Some(false) => (Kind::Annotation, Timing::Device),
            None => continue,
        };
    }
}

/// Where PyTorch used no device, its outermost operators are the compute.
fn find_operators(trace: &mut Trace, collector: &Collector) -> Vec<bool> {
    let file_of = |track: TrackId| collector.sources[track.0 as usize].file;
    let mut is_cpu = Vec::from_iter(collector.files.iter().map(|file| file.recording.is_none()));
    for span in &trace.spans {
        if span.kind == Kind::Launch || (span.kind.is_work() && span.timing == Timing::Device) {
            is_cpu[file_of(span.track)] = false;
        }
    }
    let is_operator = |span: &Span| {
        is_cpu[file_of(span.track)]
            && span.kind == Kind::Host
            && trace.args.role(span.args) == Role::Operator
    };
    let operators = trace.iter().filter(|(_, span)| is_operator(span));
    let mut operators = Vec::from_iter(
        operators.map(|(id, span)| (span.track, span.start_ns, Reverse(span.end_ns), id)),
    );
    operators.sort_unstable();
    let hosts = operators
        .iter()
        .map(|it| &collector.sources[it.0.0 as usize]);
    warn_of_other_processes(
        trace,
        collector,
        &hosts.map(|it| (it.file, &*it.pid)).collect(),
    );
    let mut outer = None;
    for (track, start_ns, Reverse(end_ns), id) in operators {
        if outer.is_some_and(|(its, free_ns)| its == track && start_ns < free_ns) {
            continue;
        }
        outer = Some((track, end_ns));
        // These start a collective or wait for one.
        let name = trace.name(id);
        if !name.contains("c10d") && name != "record_param_comms" {
            trace.spans[id.0 as usize].kind = Kind::Compute;
        }
    }
    is_cpu
}

/// PyTorch gives each device a process. One whose events are not known would pass for no device at all.
/// `hosts` are the files and pids whose operators count as compute.
fn warn_of_other_processes(
    trace: &mut Trace,
    collector: &Collector,
    hosts: &BTreeSet<(usize, &str)>,
) {
    let files = BTreeSet::from_iter(hosts.iter().map(|host| host.0));
    let others = trace
        .spans
        .iter()
        .filter(|span| !files.is_empty() && span.kind == Kind::Host);
    let others = others.map(|span| &collector.sources[span.track.0 as usize]);
    let others =
        others.filter(|it| files.contains(&it.file) && !hosts.contains(&(it.file, &it.pid)));
    for (file, pid) in BTreeMap::from_iter(others.map(|it| (it.file, &it.pid))) {
        let file = &collector.files[file];
        let name = file.process_names.get(pid).unwrap_or(pid);
        trace.warnings.push(file.warning(&format!(
            "PyTorch's events of process \"{name}\" are of no known device, so the figures are the CPU's alone"
        )));
    }
}
