//! Bytes and bandwidth between places.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Intervals;
use crate::model::args::Key;
use crate::{Kind, Place, Span, SpanId, Timing, Trace};

impl Place {
    fn host(process: u32) -> Self {
        match process {
            0 => Self::Host,
            _ => Self::HostOf(process),
        }
    }

    pub(super) fn is_host(self) -> bool {
        !matches!(self, Self::Rank(_))
    }
}

/// The copies from one place to another by one means. A cell of the matrix can have several.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    /// The source.
    pub from: Place,
    /// The destination; the source again for copies within a device.
    pub to: Place,
    /// Such as `host-import` or `pinned`; may be empty.
    pub name: String,
    /// Whether the host's threads made the copies, not a device.
    pub by_host: bool,
    /// How many copies.
    pub copies: u64,
    /// Their total size.
    pub bytes: u64,
    /// The size of those that were measured.
    pub measured_bytes: u64,
    /// The time during which any of them ran.
    pub busy_ns: i64,
    /// The longest.
    pub longest: SpanId,
}

impl Link {
    /// The bytes a second while it was busy, if anything was measured.
    pub fn bandwidth(&self) -> Option<f64> {
        (self.busy_ns > 0 && self.measured_bytes > 0)
            .then(|| self.measured_bytes as f64 * 1e9 / self.busy_ns as f64)
    }
}

/// Of the copies that lie wholly in `time_ns`.
pub(super) fn links(trace: &Trace, spans: &[SpanId], time_ns: &Range<i64>) -> Vec<Link> {
    let mut routes = BTreeMap::<_, Vec<SpanId>>::new();
    let counts = |span: &Span| span.kind == Kind::Copy && span.clipped(time_ns) == span.time_ns();
    for &id in spans.iter().filter(|&&id| counts(trace.span(id))) {
        if let Some(route) = route(trace, id) {
            routes
                .entry((route, trace.owner(id).is_host))
                .or_default()
                .push(id);
        }
    }
    let link = |(((from, to, name), by_host), ids): (((_, _, &str), _), Vec<SpanId>)| {
        let (mut bytes, mut measured_bytes) = (0_u64, 0_u64);
        for &id in &ids {
            let size = trace.bytes(id).unwrap_or(0);
            bytes = bytes.saturating_add(size);
            if trace.span(id).timing != Timing::Unmeasured {
                measured_bytes = measured_bytes.saturating_add(size);
            }
        }
        let times = ids.iter().map(|&id| under_way_ns(trace, id));
        let longest = ids
            .iter()
            .max_by_key(|&&id| (trace.span(id).duration_ns(), id));
        Link {
            from,
            to,
            name: name.to_owned(),
            by_host,
            copies: ids.len() as u64,
            bytes,
            measured_bytes,
            busy_ns: Intervals::new(times.collect()).covered_ns(time_ns.clone()),
            longest: *longest.expect("a route has a copy"),
        }
    };
    routes.into_iter().map(link).collect()
}

/// Messages from several processes move at once, so each counts from when both its ends were posted.
/// Within a machine its receive only tells where the bytes are, so it counts until they were read.
fn under_way_ns(trace: &Trace, id: SpanId) -> Range<i64> {
    let span = trace.span(id);
    let posted_ns =
        (trace.other_end(id)).and_then(|other| trace.submit_ns(other).max(trace.submit_ns(id)));
    let end_ns = (trace.releases_ns.get(&id)).map_or(span.end_ns, |&ns| ns.max(span.end_ns));
    posted_ns.map_or(span.start_ns, |ns| ns.min(span.start_ns))..end_ns
}

/// A copy's source, destination and means.
pub(super) fn route(trace: &Trace, id: SpanId) -> Option<(Place, Place, &str)> {
    let owner = trace.owner(id);
    if let Some((from, to)) = trace.route(id) {
        // A message counts once: as its receive, if that was recorded.
        let counts = !trace.is_send(id) || trace.other_end(id).is_none();
        return counts.then_some((Place::host(from), Place::host(to), trace.link_of(id)));
    }
    if owner.recording.is_some() {
        let place = |key| {
            trace
                .number(id, key)
                .map_or(Place::host(owner.process), |rank| Place::Rank(rank as u32))
        };
        let name = trace.text(id, Key::Link).unwrap_or_default();
        return Some((place(Key::From), place(Key::To), name));
    }
    // PyTorch's names are like `Memcpy HtoD (Pinned -> Device)`.
    let (name, device) = (trace.name(id), Place::Rank(owner.rank.unwrap_or(0)));
    let memory = [("Pinned", "pinned"), ("Pageable", "pageable")];
    let memory = memory.iter().find(|(word, _)| name.contains(word));
    let memory = memory.map_or("", |(_, memory)| memory);
    // JAX's are like `MemcpyH2D`.
    let direction = name
        .trim_start_matches("Memcpy")
        .split(' ')
        .find(|word| word.contains("to") || word.contains('2'))?;
    match direction {
        "HtoD" | "HtoA" | "H2D" => Some((Place::Host, device, memory)),
        "DtoH" | "AtoH" | "D2H" => Some((device, Place::Host, memory)),
        "HtoH" => Some((Place::Host, Place::Host, memory)),
        "DtoD" | "D2D" | "AtoD" | "DtoA" | "AtoA" => Some((device, device, "")),
        // The trace does not say which rank has the other device.
        "PtoP" | "P2P" => Some((device, device, "to or from a peer")),
        _ => None,
    }
}
