//! The way from a time in a file to one in the trace.

use std::sync::Arc;

use super::{MAX_TIME_NS, TrackId};

#[derive(Clone, Debug, Default)]
pub(crate) struct Clocks {
    /// For each track, where its file's time 0 lies before any correction.
    pub(crate) origins_ns: Vec<i128>,
    /// For each track, the drift of its machine. It is empty if none has any.
    pub(crate) drifts: Vec<Option<Arc<Drift>>>,
    /// What is taken from every corrected time, so that the first span starts at 0.
    pub(crate) first_ns: i128,
}

impl Clocks {
    pub(crate) fn convert(&self, track: TrackId, file_ns: i128) -> i64 {
        (self.unclipped(track, file_ns)).clamp(0, MAX_TIME_NS.into()) as i64
    }

    pub(crate) fn unclipped(&self, track: TrackId, file_ns: i128) -> i128 {
        self.correct(track, self.origins_ns[track.0 as usize] + file_ns) - self.first_ns
    }

    pub(crate) fn correct(&self, track: TrackId, ns: i128) -> i128 {
        match self.drifts.get(track.0 as usize) {
            Some(Some(drift)) => ns + i128::from(drift.at(clip(ns))),
            _ => ns,
        }
    }
}

pub(crate) fn clip(ns: i128) -> i64 {
    ns.clamp((-MAX_TIME_NS).into(), MAX_TIME_NS.into()) as i64
}

/// What to add to a machine's clock when it shows `at_ns`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Correction {
    pub(crate) at_ns: i64,
    pub(crate) by_ns: i64,
}

/// At least one correction, in order of time. It is straight between them, and level outside.
#[derive(Debug)]
pub(crate) struct Drift(pub(crate) Vec<Correction>);

impl Drift {
    pub(crate) fn at(&self, ns: i64) -> i64 {
        let next = self.0.partition_point(|it| it.at_ns <= ns);
        let before = self.0[next.saturating_sub(1)];
        let Some(after) = self.0.get(next).filter(|_| next > 0) else {
            return before.by_ns;
        };
        let rise = i128::from(after.by_ns - before.by_ns) * i128::from(ns - before.at_ns);
        before.by_ns + (rise / i128::from(after.at_ns - before.at_ns)) as i64
    }
}
