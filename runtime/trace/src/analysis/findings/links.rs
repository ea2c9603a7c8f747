//! A link that is much slower than its like.

use super::{Finding, FindingKind, NOTEWORTHY, Run};
use crate::analysis::{Intervals, Link, links};
use crate::units::{bandwidth, duration};
use crate::{Kind, Place, SpanId, Timing};

/// Smaller copies measure latency, not bandwidth.
const LARGE_COPY_BYTES: u64 = 64 << 10;
/// How many times slower than its like a slow link is.
const SLOW: f64 = 3.0;

impl Run<'_> {
    /// Returns when the slow links were busy. They claim that only once it is known whom they made late.
    pub(super) fn slow_links(&mut self, spans: &[SpanId]) -> Intervals {
        let (trace, mut slow) = (self.trace, Vec::new());
        for link in &self.analysis.links {
            if let Some(finding) = self.slow_link(link) {
                self.add(finding);
                slow.push(Some((link.from, link.to, &*link.name)));
            }
        }
        let is_slow = |&&id: &&SpanId| {
            !slow.is_empty()
                && trace.span(id).kind == Kind::Copy
                && slow.contains(&links::route(trace, id))
        };
        Intervals::new(
            spans
                .iter()
                .filter(is_slow)
                .map(|&id| trace.span(id).time_ns())
                .collect(),
        )
    }

    fn slow_link(&self, link: &Link) -> Option<Finding> {
        let size = |link: &Link| link.bytes / link.copies;
        let class = |l: &Link| (l.from.is_host(), l.to.is_host(), l.from == l.to, l.by_host);
        // A device's copy that the host timed includes whatever stood before it on the queue,
        // and so does a message.
        let is_exact = |l: &Link| match l.by_host {
            true => self.trace.route(l.longest).is_none(),
            false => self.trace.span(l.longest).timing == Timing::Device,
        };
        let speed = link
            .bandwidth()
            .filter(|_| size(link) >= LARGE_COPY_BYTES && is_exact(link))?;
        let alike = self.analysis.links.iter().filter(|other| {
            class(other) == class(link)
                && is_exact(other)
                && (other.from, other.to) != (link.from, link.to)
                && size(other).max(size(link)) / 4 <= size(other).min(size(link))
        });
        let mut speeds: Vec<_> = alike.filter_map(Link::bandwidth).collect();
        speeds.sort_by(f64::total_cmp);
        let usual = *speeds.get(speeds.len() / 2)?;
        let cost_ns =
            ((link.busy_ns as f64 * (1.0 - speed / usual)) as i64).min(self.analysis.duration_ns());
        let (from, to) = (link.from, link.to);
        (usual >= SLOW * speed && self.share(cost_ns) >= NOTEWORTHY).then(|| Finding {
            kind: FindingKind::SlowLink { from, to },
            text: format!(
                "copies from {from} to {to} ran at {}, where others like them reach {}; that cost {}",
                bandwidth(speed), bandwidth(usual), duration(cost_ns),
            ),
            advice: "check that link's slot, lanes and NUMA node, and what else uses it".into(),
            rank: [from, to].into_iter().find_map(|place| match place {
                Place::Rank(rank) => Some(rank),
                _ => None,
            }),
            spans: vec![link.longest],
            time_ns: self.trace.span(link.longest).time_ns(),
            cost_ns,
        })
    }
}
