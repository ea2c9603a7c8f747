//! What `rocprofv3 --output-format json` writes. Each GPU that did something is a rank.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read};

use foldhash::HashMap;
use serde::Deserialize;

use super::{BYTE_ORDER_MARK, Spans};
use crate::read::categories::{COPY, HOST, KERNEL, LAUNCH, SCOPE};
use crate::read::file::Format;

#[derive(Deserialize)]
struct Document {
    #[serde(rename = "rocprofiler-sdk-tool")]
    processes: Vec<Process>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Process {
    metadata: Metadata,
    agents: Vec<Agent>,
    strings: Strings,
    kernel_symbols: Vec<Symbol>,
    buffer_records: Records,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    pid: u64,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Handle {
    handle: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Agent {
    id: Handle,
    product_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Strings {
    /// Indexed by a record's `kind`.
    buffer_records: Vec<Operations>,
    marker_api: Vec<Message>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Operations {
    operations: Vec<String>,
}

/// The text of the ROCTx range whose correlation id is `key`.
#[derive(Deserialize)]
struct Message {
    key: u64,
    value: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Symbol {
    kernel_id: u64,
    kernel_name: String,
    formatted_kernel_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Records {
    kernel_dispatch: Vec<Record>,
    memory_copy: Vec<Record>,
    hip_api: Vec<Record>,
    rccl_api: Vec<Record>,
    marker_api: Vec<Record>,
}

/// The members of all kinds of record. Those of other kinds are 0.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Record {
    kind: usize,
    operation: usize,
    thread_id: u64,
    correlation_id: Correlation,
    start_timestamp: i64,
    end_timestamp: i64,
    stream_id: Handle,
    dispatch_info: Dispatch,
    src_agent_id: Handle,
    dst_agent_id: Handle,
    bytes: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Correlation {
    internal: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Dispatch {
    agent_id: Handle,
    queue_id: Handle,
    kernel_id: u64,
}

pub(super) fn read(source: &mut dyn Read, spans: &mut Spans<'_>) -> Result<(), String> {
    let mut source = BufReader::new(source);
    if (source.fill_buf()).is_ok_and(|start| start.starts_with(BYTE_ORDER_MARK)) {
        source.consume(BYTE_ORDER_MARK.len());
    }
    let document: Document = serde_json::from_reader(source)
        .map_err(|error| format!("this is rocprofv3's JSON, but it can't be read: {error}"))?;
    spans.file().format = Format::Rocprof;
    let mut processes = (0..).zip(&document.processes);
    processes.try_for_each(|(index, process)| process.add_to(spans, index))
}

impl Process {
    fn add_to(&self, spans: &mut Spans<'_>, index: u64) -> Result<(), String> {
        let records = &self.buffer_records;
        let kernels = records.kernel_dispatch.iter();
        let agents = (kernels.map(|record| record.dispatch_info.agent_id))
            .chain(records.memory_copy.iter().map(|record| self.copy(record).1));
        let add_device = |id: Handle| {
            let agent = self.agents.iter().find(|agent| agent.id == id);
            (
                id,
                spans.add_device(agent.map_or("", |it| &it.product_name)),
            )
        };
        let devices = BTreeMap::from_iter(BTreeSet::from_iter(agents).into_iter().map(add_device));
        let host = match devices.first_key_value() {
            Some((_, pid)) if devices.len() == 1 => pid.clone(),
            _ => self.metadata.pid.to_string(),
        };
        let mut add = |record: &Record, (pid, tid): (&str, String), name: &str, class| {
            let track = match class {
                KERNEL if record.stream_id.handle != 0 => spans.stream(pid, tid),
                _ => spans.track(pid, tid),
            };
            // Each process numbers its own.
            let correlation = record.correlation_id.internal ^ (index << 48);
            let args = [("correlation", Some(correlation)), ("bytes", record.bytes)];
            let time_ns = record.start_timestamp..record.end_timestamp;
            spans.add(track, name, class, time_ns, &args)
        };

        let symbols = HashMap::from_iter(self.kernel_symbols.iter().map(|it| (it.kernel_id, it)));
        for record in &records.kernel_dispatch {
            let dispatch = &record.dispatch_info;
            let name = match symbols.get(&dispatch.kernel_id) {
                Some(symbol) if symbol.formatted_kernel_name.is_empty() => &symbol.kernel_name,
                Some(symbol) => &symbol.formatted_kernel_name,
                None => "unnamed kernel",
            };
            // Streams are known only if HIP's calls were traced.
            let tid = match record.stream_id.handle {
                0 => format!("queue {}", dispatch.queue_id.handle),
                stream => stream.to_string(),
            };
            add(record, (&devices[&dispatch.agent_id], tid), name, KERNEL)?;
        }
        for record in &records.memory_copy {
            let (name, agent) = self.copy(record);
            add(record, (&devices[&agent], "copies".into()), name, COPY)?;
        }
        let messages = self.strings.marker_api.iter();
        let messages = HashMap::from_iter(messages.map(|it| (it.key, it.value.as_str())));
        for (records, class) in [
            (&records.hip_api, LAUNCH),
            (&records.rccl_api, HOST),
            (&records.marker_api, SCOPE),
        ] {
            for record in records {
                let message = messages.get(&record.correlation_id.internal);
                let name = message.filter(|_| class == SCOPE).copied();
                let name = name.unwrap_or_else(|| self.operation(record));
                add(record, (&host, record.thread_id.to_string()), name, class)?;
            }
        }
        Ok(())
    }

    fn operation(&self, record: &Record) -> &str {
        let kind = self.strings.buffer_records.get(record.kind);
        let name = kind.and_then(|kind| kind.operations.get(record.operation));
        name.map_or("unnamed call", String::as_str)
    }

    /// A copy's name as PyTorch would give it, and the GPU that it counts for.
    fn copy(&self, record: &Record) -> (&'static str, Handle) {
        let (from, to) = (record.src_agent_id, record.dst_agent_id);
        match self.operation(record).trim_start_matches("MEMORY_COPY_") {
            "HOST_TO_DEVICE" => ("Memcpy HtoD", to),
            "DEVICE_TO_HOST" => ("Memcpy DtoH", from),
            "DEVICE_TO_DEVICE" if from == to => ("Memcpy DtoD", from),
            "DEVICE_TO_DEVICE" => ("Memcpy PtoP", from),
            _ => ("Memcpy", from),
        }
    }
}
