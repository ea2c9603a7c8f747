//! Records each rank's calls, from when it makes one until that ends.

use allfold_plan::{self as plan, Turn};
use allfold_trace::write::{Call, CallName, Event};

use super::Work;
use crate::record::Recorder;
use crate::{Error, Report, Result};

impl Recorder {
    /// Records calls that met each other, and the batch that served them if there was one.
    pub(super) fn turn(
        &self,
        turn: &Turn<Box<Work>>,
        batch: Option<u64>,
        outcome: &Result<Report>,
    ) {
        let end_ns = self.now_ns();
        for post in turn.posts.iter().filter(|post| post.token.is_here()) {
            self.event(Event::Call(Call {
                turn: Some(turn.serial),
                batch,
                ..event(&turn.name, post, end_ns, outcome.as_ref().err())
            }));
        }
    }

    /// Records a call that ended before it met its peers.
    pub(super) fn unmatched(
        &self,
        name: &plan::CallName,
        post: &plan::Post<Box<Work>>,
        error: &Error,
    ) {
        self.event(Event::Call(event(name, post, self.now_ns(), Some(error))));
    }
}

fn event(
    name: &plan::CallName,
    post: &plan::Post<Box<Work>>,
    end_ns: u64,
    error: Option<&Error>,
) -> Call {
    let (call, work) = (&post.call, &post.token);
    let elements = call.input.max(call.output).unwrap_or(0);
    Call {
        rank: work.rank,
        collective: call.collective.name(),
        name: match &name.key {
            Some(key) => CallName::Key(key.as_str().into()),
            None => CallName::Number(name.number),
        },
        turn: None,
        batch: None,
        dtype: call.dtype.map(plan::DType::name),
        op: call.op.map(plan::Op::name),
        bytes: elements * call.dtype.map_or(0, plan::DType::bytes),
        time_ns: work.start_ns..end_ns,
        error: error.map(|error| error.to_string().into()),
    }
}
