//! What processes say to each other, apart from the chunks of their data.

use allfold_plan::{CallName, Channel, Post, Refusal, Turn};
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind};

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// A step in building the group. It is the first variant, in every release.
    Note(Vec<u8>),
    Ask(Ask),
    Order(Order),
    /// Asks for a note, as a sign of life.
    RollCall,
    /// A process's last message to the leader.
    Closed,
    /// The leader's last message to each process.
    AllClosed,
    /// Asks, from a process that is exiting, whether another still runs.
    Ping,
    /// The answer, with whether that one is exiting too.
    Pong(bool),
}

/// One rank's call, which its process holds under a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CallId {
    pub(crate) rank: u32,
    pub(crate) number: u64,
    /// The run that it belongs to, or else the last that its process began on the call's team.
    pub(crate) place: Place,
    pub(crate) is_in_run: bool,
}

/// One of a process's calls of `Group::run`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) team: u64,
    /// Its number among those on the team, from 1.
    pub(crate) run: u64,
}

/// Which calls a rank will be missing from.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Absence {
    /// Those of this run.
    OwnRun(Place),
    /// Those, and those of the same run in the other processes.
    SameRuns(Place),
    /// All.
    Group,
}

/// To the leader.
#[derive(Serialize, Deserialize)]
pub(crate) enum Ask {
    /// Calls with their channels and parties, and whether a thread blocks on them.
    Post(Vec<(Channel, usize, Post<CallId>)>, bool),
    /// A call with this timeout has waited for long.
    Warn(CallId, std::time::Duration),
    /// A call has passed its deadline.
    Expire(CallId, std::time::Duration),
    /// A rank leaves a run, or else the group, with what became of it.
    Leave(u32, Absence, String),
    /// The process will make no more calls.
    Quit,
    /// It will make none on these teams.
    Forget(Vec<u64>),
    End(Ending),
}

/// From the leader.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Run(Vec<Turn<CallId>>),
    Refuse(Turn<CallId>, Refusal),
    /// No more will be matched. These are the calls that were waiting.
    End(Ending, Vec<(CallName, CallId)>),
}

/// Why a group ends.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ending {
    pub(crate) fault: Fault,
    /// Whether calls that are already matched must stop too, since some process won't run them.
    pub(crate) cancels: bool,
}

impl Ending {
    pub(crate) fn new(error: &Error, cancels: bool) -> Self {
        let fault = Fault::new(error);
        Self { fault, cancels }
    }
}

/// An [`Error`] on its way. The public types have no serde traits.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Fault {
    kind: Option<usize>,
    message: String,
}

impl Fault {
    const KINDS: [ErrorKind; 8] = [
        ErrorKind::Config,
        ErrorKind::Invalid,
        ErrorKind::Mismatch,
        ErrorKind::OutOfMemory,
        ErrorKind::Timeout,
        ErrorKind::RankLost,
        ErrorKind::Aborted,
        ErrorKind::Device,
    ];

    pub(super) fn new(error: &Error) -> Self {
        Self {
            kind: Self::KINDS.iter().position(|&kind| kind == error.kind()),
            message: error.to_string(),
        }
    }

    pub(crate) fn error(&self) -> Error {
        let kind = self.kind.and_then(|index| Self::KINDS.get(index));
        Error::new(*kind.unwrap_or(&ErrorKind::Other), &self.message)
    }
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("messages are plain data")
}
