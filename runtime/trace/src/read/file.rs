//! What a file says about itself, and what its categories mean.

use std::path::PathBuf;

use foldhash::{HashMap, HashSet};

use super::event::Event;
use super::json::member;
use super::scalar::{text, unquoted, unsigned};
use crate::{FORMAT_VERSION, Kind, Timing, TrackId};

#[derive(Debug, Default)]
pub(super) struct File {
    pub(super) path: PathBuf,
    /// The group that recorded it, if allfold did.
    pub(super) recording: Option<u64>,
    /// Which process of that group.
    pub(super) process: u32,
    /// The first process on its machine, if it says.
    pub(super) machine: Option<u32>,
    /// The wall-clock time of its time 0.
    pub(super) origin_ns: u64,
    pub(super) rank: Option<u32>,
    pub(super) device: String,
    /// By pid.
    pub(super) process_names: HashMap<String, String>,
    /// Of allfold's CPU ranks.
    pub(super) cpu_pids: HashSet<String>,
    /// By pid and tid, packed.
    pub(super) threads: HashMap<Box<[u8]>, TrackId>,
    pub(super) events: u64,
    /// Objects with no phase, and spans with no usable time.
    pub(super) skipped: u64,
    pub(super) dropped: u64,
    pub(super) is_cut_off: bool,
    /// It was found in a folder and is no trace.
    pub(super) is_left_out: bool,
    /// A warning about the file as a whole.
    pub(super) remark: Option<String>,
}

impl File {
    /// Takes a member of the outermost object.
    pub(super) fn member(&mut self, key: &[u8], value: &[u8]) {
        match key {
            b"baseTimeNanoseconds" => self.origin_ns = unsigned(unquoted(value)).unwrap_or(0),
            b"distributedInfo" => {
                let rank = member(value, "rank").and_then(unsigned);
                self.rank = rank.and_then(|rank| rank.try_into().ok());
            }
            b"deviceProperties" => {
                self.device = text(unquoted(member(value, "name").unwrap_or_default()));
            }
            _ => {}
        }
    }

    /// Takes allfold's first event.
    pub(super) fn header(&mut self, event: &Event<'_>) -> Result<(), String> {
        if !matches!(unsigned(event.arg("version")), Some(1..=FORMAT_VERSION)) {
            return Err(format!(
                "the trace has format version `{}` and this allfold reads up to version \
                 {FORMAT_VERSION}: open it with the allfold that wrote it",
                text(event.arg("version")),
            ));
        }
        self.recording = Some(u64::from_str_radix(&text(event.arg("group")), 16).unwrap_or(0));
        self.process = unsigned(event.arg("process")).unwrap_or(0) as u32;
        self.machine = unsigned(event.arg("machine")).map(|machine| machine as u32);
        self.origin_ns = unsigned(event.arg("origin_unix_ns")).unwrap_or(0);
        Ok(())
    }

    /// Takes a `process_name` event.
    pub(super) fn name_process(&mut self, event: &Event<'_>) {
        let name = match (self.recording, event.arg("device")) {
            (None, _) => text(event.arg("name")),
            (Some(_), []) => String::new(),
            (Some(_), device) => format!("{} ({})", text(device), text(event.arg("backend"))),
        };
        if event.arg("backend") == b"cpu" {
            self.cpu_pids.insert(text(event.pid));
        }
        self.process_names.insert(text(event.pid), name);
    }

    /// `is_comm` says whether the event's name is that of a collective's kernel.
    pub(super) fn classify(
        &self,
        event: &Event<'_>,
        is_comm: impl FnOnce() -> bool,
    ) -> (Kind, Timing) {
        if self.recording.is_some() {
            let kind = match event.category {
                b"copy" | b"message" => Kind::Copy,
                b"reduce" => Kind::Comm,
                b"marker" => Kind::Marker,
                b"call" => Kind::Call,
                b"batch" => Kind::Batch,
                b"relay" => Kind::Relay,
                b"kernel" | b"scope" => Kind::Compute,
                b"host" => Kind::Host,
                _ => Kind::Annotation,
            };
            let timing = match event.arg("timing") {
                b"device" => Timing::Device,
                b"unmeasured" => Timing::Unmeasured,
                _ => Timing::Host,
            };
            return (kind, timing);
        }
        match event.category {
            b"kernel" | b"Kernel" => match is_comm() {
                true => (Kind::Comm, Timing::Device),
                false => (Kind::Compute, Timing::Device),
            },
            b"gpu_memcpy" | b"Memcpy" => (Kind::Copy, Timing::Device),
            b"gpu_memset" | b"Memset" => (Kind::Fill, Timing::Device),
            b"gpu_user_annotation" | b"cuda_sync" => (Kind::Annotation, Timing::Device),
            b"cuda_runtime" | b"cuda_driver" | b"Runtime" => (Kind::Launch, Timing::Host),
            b"user_annotation" | b"Trace" => (Kind::Annotation, Timing::Host),
            _ => (Kind::Host, Timing::Host),
        }
    }

    /// A warning that names the file.
    pub(super) fn warning(&self, what: &str) -> String {
        format!("{}: {what}", self.path.display())
    }
}

/// Whether a kernel belongs to a collective.
pub(super) fn is_comm_kernel(name: &str) -> bool {
    let words = ["nccl", "rccl", "multimem_all_reduce", "cross_device_reduce"];
    words.iter().any(|word| name.contains(word))
}
