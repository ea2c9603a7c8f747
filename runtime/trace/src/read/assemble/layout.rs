//! Deals each track's spans into rows.

use std::cmp::Reverse;

use crate::read::limits::MAX_ROWS;
use crate::{Row, Span, SpanId, Trace};

pub(super) fn lay_out(trace: &mut Trace) {
    let mut members = vec![Vec::new(); trace.tracks.len()];
    for (id, span) in trace.iter() {
        members[span.track.0 as usize].push(id);
    }
    for (track, mut ids) in trace.tracks.iter_mut().zip(members) {
        ids.sort_by_key(|id| {
            let span = &trace.spans[id.0 as usize];
            (span.start_ns, Reverse(span.end_ns))
        });
        let (rows, hidden) = deal(ids, &mut trace.spans);
        track.rows = (rows.into_iter().map(|ids| Row::new(ids, &trace.spans))).collect();
        if hidden > 0 {
            trace.warnings.push(format!(
                "{}: more than {MAX_ROWS} spans overlap, so {hidden} share the last row",
                track.name,
            ));
        }
    }
}

/// Gives each span the first free row below all that enclose it. Also counts those that found none.
fn deal(ids: Vec<SpanId>, spans: &mut [Span]) -> (Vec<Vec<SpanId>>, usize) {
    let (mut rows, mut hidden) = (Vec::<Vec<SpanId>>::new(), 0);
    // When each row is free again, as far down as any is taken.
    let mut ends_ns = Vec::<i64>::new();
    for id in ids {
        let span = &mut spans[id.0 as usize];
        while ends_ns.pop_if(|end| *end <= span.start_ns).is_some() {}
        let encloses = |&end: &i64| end >= span.end_ns && end > span.start_ns;
        let below = ends_ns.iter().rposition(encloses).map_or(0, |row| row + 1);
        let free = (below..ends_ns.len()).find(|&row| ends_ns[row] <= span.start_ns);
        let wanted = free.unwrap_or(ends_ns.len());
        let row = wanted.min(MAX_ROWS - 1);
        hidden += wanted - row;
        ends_ns.resize(ends_ns.len().max(row + 1), 0);
        ends_ns[row] = ends_ns[row].max(span.end_ns);
        rows.resize_with(rows.len().max(row + 1), Vec::new);
        rows[row].push(id);
        span.row = row as u16;
    }
    (rows, hidden)
}
