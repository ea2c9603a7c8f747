//! Scans a long run of events on all cores.
//!
//! Most events differ from an earlier one only in their numbers. A part's thread passes on the first
//! of each such family whole, and of the others only the numbers, so little is left to do in order.

use std::ops::Range;

use rayon::prelude::*;

use super::collect::{Collector, is_needless_flow};
use super::event::Event;
use super::families::Families;
use super::json::Scanner;

/// Long enough for most of its events to have a family, and short enough to stay in the cache.
pub(super) const PART_BYTES: usize = 1 << 20;
/// How allfold's arrows begin. They are a third of its bytes, and hold no brace.
const FLOWS: [&[u8; 38]; 2] = [
    br#"{"ph":"s","name":"after","cat":"flow","#,
    br#"{"ph":"f","name":"after","cat":"flow","#,
];

enum Item {
    /// The next of the part's events, and whether it is the first of a family.
    Whole { is_first: bool },
    /// One like the first of a family. Its values end at `values_end`, and start where the last ended.
    Like {
        family: u32,
        time_ns: Range<i64>,
        values_end: u32,
    },
}

struct Part<'a> {
    /// Where its first event starts, and where scanning stopped.
    bytes: Range<usize>,
    items: Vec<Item>,
    /// Each with where it starts.
    events: Vec<(usize, Event<'a>)>,
    values: Vec<u8>,
}

/// Hands the events from `start` on to `collector`, up to anything that is no whole event. Returns
/// where that is, or the place of a problem.
pub(super) fn collect(
    bytes: &[u8],
    start: usize,
    file: usize,
    collector: &mut Collector,
) -> Result<usize, (usize, String)> {
    let is_ours = collector.files[file].recording.is_some();
    let mut starts = vec![start];
    while let Some(next) = guess_start(bytes, starts[starts.len() - 1] + PART_BYTES) {
        starts.push(next);
    }
    starts.push(bytes.len());
    let parts = starts
        .par_windows(2)
        .map(|ends| scan(bytes, ends[0]..ends[1], is_ours));
    let mut position = start;
    // A guess was right if the part before it ended just there. If not, that one says where to go on.
    for part in parts.collect::<Vec<_>>() {
        if part.bytes.start == position {
            position = part.bytes.end;
            part.add_to(file, collector)?;
        }
    }
    Ok(position)
}

/// The next `{` after a `},`. It may be within an event, or within a string.
fn guess_start(bytes: &[u8], from: usize) -> Option<usize> {
    let follows_event = |&at: &usize| {
        let before = || bytes[..at].trim_ascii_end().strip_suffix(b",");
        bytes[at] == b'{' && before().is_some_and(|it| it.trim_ascii_end().ends_with(b"}"))
    };
    (from..bytes.len()).find(follows_event)
}

/// Scans the events that start in `range`.
fn scan(bytes: &[u8], range: Range<usize>, is_ours: bool) -> Part<'_> {
    let (mut scanner, mut event) = (Scanner::new(bytes), Event::default());
    let (mut families, mut items, mut events) = (Families::new(), Vec::new(), Vec::new());
    let like = |families: &mut Families<'_>, family, time_ns| {
        let values_end = families.values().len() as u32;
        Item::Like {
            family,
            time_ns,
            values_end,
        }
    };
    scanner.position = range.start;
    let end = loop {
        while scanner.take(b',').unwrap_or(false) {}
        let (start, rest) = (scanner.position, &bytes[scanner.position..]);
        if start >= range.end {
            break start;
        }
        let is_flow = is_ours
            && rest
                .first_chunk()
                .is_some_and(|start| FLOWS.contains(&start));
        if is_flow && let Some(length) = memchr::memchr(b'}', rest) {
            scanner.position += length + 1;
        } else if let Some((family, time_ns, length)) = families.recognise(rest) {
            scanner.position += length;
            items.push(like(&mut families, family, time_ns));
        } else if event.scan(&mut scanner).is_err() {
            break start;
        } else if !is_needless_flow(&event, is_ours) {
            let time_ns = event.time_ns().filter(|_| event.phase == b"X");
            let is_first = time_ns.is_some();
            if let Some(time_ns) = time_ns
                && let Some(family) = families.join(&event, &bytes[start..scanner.position])
            {
                items.push(like(&mut families, family, time_ns));
                continue;
            }
            // The name of one of allfold's threads decides its track.
            if is_ours && event.phase == b"M" {
                families.forget();
            }
            items.push(Item::Whole { is_first });
            events.push((start, std::mem::take(&mut event)));
        }
    };
    Part {
        bytes: range.start..end,
        items,
        events,
        values: std::mem::take(families.values()),
    }
}

impl Part<'_> {
    fn add_to(self, file: usize, collector: &mut Collector) -> Result<(), (usize, String)> {
        let (mut events, mut firsts, mut values_start) = (self.events.iter(), Vec::new(), 0);
        for item in self.items {
            match item {
                Item::Whole { is_first } => {
                    let (start, event) = events.next().expect("each such item has an event");
                    collector
                        .event(file, event)
                        .map_err(|problem| (*start, problem))?;
                    if let Some(&span) = collector.events.spans.last().filter(|_| is_first) {
                        firsts.push((span, collector.packer.args.parts(span.args).0));
                    }
                }
                Item::Like {
                    family,
                    time_ns,
                    values_end,
                } => {
                    let (mut span, shape) = firsts[family as usize];
                    let values = &self.values[values_start..values_end as usize];
                    values_start = values_end as usize;
                    (span.start_ns, span.end_ns) = (time_ns.start, time_ns.end);
                    span.args = collector.packer.args.push(shape, values);
                    collector.events.spans.push(span);
                }
            }
        }
        collector
            .check_room()
            .map_err(|problem| (self.bytes.end, problem))
    }
}
