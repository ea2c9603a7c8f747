//! Records each rank's calls, from when it makes one until that ends.

use std::hash::BuildHasher;

use allfold_plan::{self as plan, Turn};
use allfold_trace::write::{Begun, Call, CallName, Event, Meeting};
use foldhash::quality::FixedState;

use super::{Entry, Runtime, State, Work};
use crate::record::{Matcher, Recorder};
use crate::{Error, Report, Result};

impl Runtime {
    /// Lists a call that is about to be posted as going on.
    pub(super) fn record_beginning(&self, state: &State, entry: &mut Entry) {
        let Some(recorder) = self.recorder() else {
            return;
        };
        let (channel, party, collective) =
            (&entry.channel, entry.party, entry.post.call.collective);
        let name = match self.spanned(&channel.ranks).and(state.remote.as_ref()) {
            Some(remote) => remote.sequencer.next_name(channel, party, collective),
            None => state.sequencer.next_name(channel, party, collective),
        };
        let meeting = Meeting {
            // JavaScript keeps 53 bits of a number.
            id: FixedState::default().hash_one((self.generation, channel, name.number)) >> 11,
            missing: Vec::new(),
        };
        let call = event(&name, &entry.post, 0, None);
        entry.post.token.begun = recorder.begin(Begun::Call(call, meeting));
    }

    /// Tells the recorder which ranks the unmatched calls wait for.
    pub(super) fn record_missing(&self, state: &State) {
        let Some(recorder) = self.recorder() else {
            return;
        };
        let local = (state.sequencer.unmatched()).map(|(call, work)| (work.begun, call.missing));
        let spanning = state.remote.iter().flat_map(|it| it.sequencer.unmatched());
        let own = spanning
            .filter_map(|(call, party)| Some((party.memory.as_ref().ok()?.begun, call.missing)));
        recorder.set_missing(local.chain(own).collect());
    }
}

impl Matcher for Runtime {
    fn note_missing(&self) {
        self.record_missing(&self.state.lock());
    }
}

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
            self.end(post.token.begun);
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
        let meeting = self.end(post.token.begun).unwrap_or_default();
        let call = event(name, post, self.now_ns(), Some(error));
        self.event(Event::Unmatched(call, meeting));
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
