//! Deals each track's spans into rows.

use std::cmp::Reverse;

use rayon::prelude::*;

use crate::read::limits::MAX_ROWS;
use crate::{Block, Row, SpanId, Trace};

pub(super) fn lay_out(trace: &mut Trace) {
    let mut members = vec![Vec::new(); trace.tracks.len()];
    for (id, span) in trace.iter() {
        members[span.track.0 as usize].push(id);
    }
    let spans = &trace.spans;
    let lay_out = |ids: Vec<SpanId>| {
        // A track's spans lie all over the trace, so they are fetched once.
        let mut own = Vec::from_iter(
            ids.into_iter()
                .map(|id| Block::of(id, &spans[id.0 as usize])),
        );
        own.sort_by_key(|span| (span.start_ns, Reverse(span.end_ns)));
        let (rows, hidden) = deal(own);
        (Vec::from_iter(rows.into_iter().map(Row::new)), hidden)
    };
    let tracks: Vec<_> = members
        .into_par_iter()
        .with_max_len(1)
        .map(lay_out)
        .collect();
    for (track, (rows, hidden)) in trace.tracks.iter_mut().zip(tracks) {
        // All spans start out in the top row.
        for (index, row) in (0..).zip(&rows).skip(1) {
            row.spans()
                .iter()
                .for_each(|id| trace.spans[id.0 as usize].row = index);
        }
        track.rows = rows;
        if hidden > 0 {
            trace.warnings.push(format!(
                "{}: more than {MAX_ROWS} spans overlap, so {hidden} share the last row",
                track.name,
            ));
        }
    }
}

/// Gives each span the first free row below all that enclose it. Also counts those that found none.
fn deal(spans: Vec<Block>) -> (Vec<Vec<Block>>, usize) {
    let (mut rows, mut hidden) = (Vec::<Vec<Block>>::new(), 0);
    // When each row is free again, as far down as any is taken.
    let mut ends_ns = Vec::<i64>::new();
    for span in spans {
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
        rows[row].push(span);
    }
    (rows, hidden)
}
