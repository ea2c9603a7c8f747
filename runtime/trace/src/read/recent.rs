//! The latest part of a run that is being followed.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::HashMap;
use foldhash::quality::FixedState;

use super::assemble::{Content, Window};
use super::collect::{Bracket, Collector, Events, Sample};
use super::file::File;
use crate::model::args::Args;
use crate::model::{Role, stem};
use crate::{Span, SpanId, TrackId};

/// Laying out and analysing so many takes about a tenth of a second.
const MAX_SPANS: usize = 100_000;

/// The indices of those of a list's items that are recent, in order.
#[derive(Debug, Default)]
struct Kept {
    indices: Vec<usize>,
    /// How many items it has looked at.
    seen: usize,
}

impl Kept {
    fn catch_up(&mut self, count: usize) {
        self.indices
            .extend(std::mem::replace(&mut self.seen, count)..count);
    }

    /// Forgets the items that are not recent any more, and returns the others.
    fn update<T: Copy>(&mut self, all: &[T], mut is_recent: impl FnMut(&T) -> bool) -> Vec<T> {
        self.catch_up(all.len());
        self.indices.retain(|&index| is_recent(&all[index]));
        self.indices.iter().map(|&index| all[index]).collect()
    }
}

/// The times of the scopes that were left out, by which steps keep their numbers. Those of one
/// process and stem are in order, and none lies within another.
#[derive(Debug, Default)]
struct EarlierScopes(HashMap<u64, Vec<Range<i64>>>);

impl EarlierScopes {
    fn key(collector: &Collector, span: &Span) -> Option<u64> {
        let (args, source) = (
            &collector.packer.args,
            &collector.sources[span.track.0 as usize],
        );
        let key = || (source.file, &source.pid, stem(args.string(span.name)));
        (args.role(span.args) == Role::Scope).then(|| FixedState::default().hash_one(key()))
    }

    fn add(&mut self, collector: &Collector, span: &Span) {
        let Some(key) = Self::key(collector, span) else {
            return;
        };
        let times_ns = self.0.entry(key).or_default();
        let begun = times_ns.partition_point(|it| it.start <= span.start_ns);
        if times_ns[..begun]
            .last()
            .is_none_or(|it| it.end < span.end_ns)
        {
            let first = times_ns.partition_point(|it| it.start < span.start_ns);
            let inner = times_ns[first..].partition_point(|it| it.end <= span.end_ns);
            times_ns.splice(first..first + inner, [span.time_ns()]);
        }
    }

    /// For the first of `spans` of each process and stem, how many came before it.
    fn counts(&self, collector: &Collector, spans: &[Span]) -> HashMap<SpanId, usize> {
        let mut firsts = HashMap::default();
        for (id, span) in (0..).map(SpanId).zip(spans) {
            if let Some(key) = Self::key(collector, span) {
                let order = (span.start_ns, -span.duration_ns(), id);
                let first = firsts.entry(key).or_insert(order);
                *first = order.min(*first);
            }
        }
        let count = |(key, (start_ns, _, id)): (u64, (i64, i64, SpanId))| {
            Some((
                id,
                self.0.get(&key)?.partition_point(|it| it.start < start_ns),
            ))
        };
        firsts.into_iter().filter_map(count).collect()
    }
}

#[derive(Debug, Default)]
pub(super) struct Recent {
    earlier_scopes: EarlierScopes,
    spans: Kept,
    brackets: Kept,
    flows: Kept,
    samples: Kept,
    /// The last sample of each counter before the cut, whose value may still hold.
    held: HashMap<(TrackId, u32), Sample>,
    /// On the wall clock: the first start of the run, and the time before which spans are left out.
    first_ns: Option<i128>,
    cut_ns: Option<i128>,
}

impl Recent {
    /// `None` as long as nothing has to be left out.
    pub(super) fn content(&mut self, collector: &Collector) -> Option<Content> {
        let all = &collector.events;
        let end_ns = |span: &Span| collector.wall_ns(span.track, span.end_ns);
        let mut open = Vec::from_iter(collector.files.iter().flat_map(File::open_spans));
        let new = all.spans[self.spans.seen..].iter().chain(&open);
        let starts_ns = new.map(|span| collector.wall_ns(span.track, span.start_ns));
        self.first_ns = starts_ns.chain(self.first_ns).min();
        self.spans.catch_up(all.spans.len());
        if let Some(excess @ 1..) = self.spans.indices.len().checked_sub(MAX_SPANS) {
            let mut ends_ns =
                Vec::from_iter(self.spans.indices.iter().map(|&it| end_ns(&all.spans[it])));
            self.cut_ns = self
                .cut_ns
                .max(Some(*ends_ns.select_nth_unstable(excess).1));
        }
        let (first_ns, cut_ns) = self.first_ns.zip(self.cut_ns)?;

        let is_recent = |track, ns| collector.wall_ns(track, ns) >= cut_ns;
        let mut spans = self.spans.update(&all.spans, |span| {
            let is_recent = end_ns(span) >= cut_ns;
            if !is_recent {
                self.earlier_scopes.add(collector, span);
            }
            is_recent
        });
        let earlier_scopes = self.earlier_scopes.counts(collector, &spans);
        let brackets = self
            .brackets
            .update(&all.brackets, |it| is_recent(it.stack.0, it.at_ns));
        let renumber = |bracket: Bracket| {
            let Some(id) = bracket.begins else {
                return Some(bracket);
            };
            let index = self.spans.indices.binary_search(&(id.0 as usize)).ok()?;
            Some(Bracket {
                begins: Some(SpanId(index as u32)),
                ..bracket
            })
        };
        let mut samples = self.samples.update(&all.samples, |&it| {
            let is_recent = is_recent(it.track, it.at_ns);
            self.held
                .extend((!is_recent).then_some(((it.track, it.name), it)));
            is_recent
        });
        samples.extend(self.held.values());

        let whole = &collector.packer.args;
        let (strings, shapes) = (whole.strings.clone(), whole.shapes.clone());
        let (mut args, mut serials) = (
            Args {
                strings,
                shapes,
                records: Vec::new(),
            },
            Vec::new(),
        );
        for span in spans.iter_mut().chain(&mut open) {
            serials.push(span.args);
            let (shape, values) = whole.parts(span.args);
            span.args = args.push(shape, values);
        }
        let earlier_spans = all.spans.len() - spans.len();
        Some(Content {
            events: Events {
                spans,
                brackets: brackets.into_iter().filter_map(renumber).collect(),
                flows: self
                    .flows
                    .update(&all.flows, |it| is_recent(it.track, it.at_ns)),
                samples,
            },
            open,
            args,
            window: Some(Window {
                first_ns,
                cut_ns,
                earlier_spans,
                earlier_scopes,
                serials,
            }),
        })
    }
}
