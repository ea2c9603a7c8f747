//! What the tables and findings are of: the whole run, one step, or a dragged range.

use std::ops::Range;
use std::sync::Arc;

use allfold_trace::{Analysis, Split, Trace};

use crate::sources::run::Run;

/// The part of a run to which the tables are limited.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Focus {
    pub(crate) time_ns: Range<i64>,
    /// The name of the step that it is, if it is one.
    pub(crate) step: Option<String>,
}

/// The figures of a run or of a part of it. Their ids are those of their own `run`, which for a
/// moment can be an earlier reading than the timeline's.
#[derive(Debug)]
pub(crate) struct Figures {
    pub(crate) run: Arc<Run>,
    pub(crate) total_split: Split,
    part: Option<Analysis>,
}

impl Figures {
    pub(crate) fn new(run: Arc<Run>, time_ns: Option<Range<i64>>) -> Self {
        let part = time_ns.map(|time_ns| run.analysis.within(&run.trace, time_ns));
        Self {
            total_split: part.as_ref().unwrap_or(&run.analysis).total_split(),
            run,
            part,
        }
    }

    pub(crate) fn trace(&self) -> &Trace {
        &self.run.trace
    }

    pub(crate) fn analysis(&self) -> &Analysis {
        self.part.as_ref().unwrap_or(&self.run.analysis)
    }

    /// For a sentence about it.
    pub(crate) fn extent(&self) -> &'static str {
        match self.part {
            Some(_) => "this part of the run",
            None => "this trace",
        }
    }
}
