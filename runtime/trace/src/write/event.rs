//! What the runtime records.
//!
//! Times are nanoseconds after [`Header::origin_unix_ns`]. Ranks are global. Events may be written
//! in any order.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::{Place, Timing};

/// What a file is a trace of.
#[derive(Clone, Debug, Default)]
pub struct Header {
    /// The same in all files of one group, and different for any other group or run.
    pub group: u64,
    /// The process that writes this file: 0 if the group has no other.
    pub process: u32,
    /// The first process on its machine, if the group has several. A machine has one clock.
    pub machine: Option<u32>,
    /// The wall-clock time of time 0, which aligns the files of several processes.
    pub origin_unix_ns: u64,
    /// The ranks of this process.
    pub ranks: Vec<Rank>,
}

/// A member of the group.
#[derive(Clone, Debug)]
pub struct Rank {
    /// Its global number.
    pub index: u32,
    /// Its device's name.
    pub name: String,
    /// Such as `vulkan`.
    pub backend: String,
}

/// Something that runs steps in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    /// The host engine of this process.
    Host,
    /// This process's messages to others.
    Send,
    /// Its messages from others.
    Receive,
    /// A rank's main queue, or the CUDA stream of its kernels. The user's work is drawn here too.
    Queue(u32),
    /// A rank's copy queue towards the device.
    Upload(u32),
    /// A rank's copy queue away from the device.
    Download(u32),
}

/// One rank's part in a collective.
#[derive(Clone, Debug)]
pub struct Call {
    /// Who made it.
    pub rank: u32,
    /// Such as `all_reduce`.
    pub collective: &'static str,
    /// How it was matched.
    pub name: CallName,
    /// Shared by the calls that were matched with each other and by no others of the group.
    /// `None` if it never met its peers.
    pub turn: Option<u64>,
    /// The [`Batch::id`] that served it.
    pub batch: Option<u64>,
    /// Such as `f32`.
    pub dtype: Option<&'static str>,
    /// Such as `sum`.
    pub op: Option<&'static str>,
    /// The size of its message.
    pub bytes: u64,
    /// From when the rank made it until it ended.
    pub time_ns: Range<u64>,
    /// Why it failed.
    pub error: Option<Arc<str>>,
}

/// Whom a call waits for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Meeting {
    /// The same in every process for the calls that are to meet each other.
    pub id: u64,
    /// The ranks that have not made theirs.
    pub missing: Vec<u32>,
}

/// What has begun and not ended. The end of its time is ignored.
#[derive(Clone, Debug)]
pub enum Begun {
    /// A call.
    Call(Call, Meeting),
    /// A scope or a compilation.
    Scope(Compute),
}

impl Begun {
    /// When it began.
    pub fn start_ns(&self) -> u64 {
        match self {
            Self::Call(call, _) => call.time_ns.start,
            Self::Scope(scope) => scope.submit_ns,
        }
    }
}

/// A level of one rank that rises and falls.
#[derive(Clone, Copy, Debug)]
pub enum Counter {
    /// The bytes of the buffers that allfold has allocated for the program.
    BufferMemory,
    /// The calls that have not ended, apart from the oldest.
    QueuedCalls,
}

/// What a call is matched by.
#[derive(Clone, Debug)]
pub enum CallName {
    /// Its position: the 3 of `all_reduce #3`.
    Number(u64),
    /// The user's key.
    Key(Arc<str>),
}

/// One executed plan, serving one turn or several fused ones.
#[derive(Clone, Debug)]
pub struct Batch {
    /// Unique in the group, and the same in every process that runs a part of it.
    pub id: u64,
    /// Such as `two-shot`.
    pub algorithm: &'static str,
    /// `device` or `host`.
    pub engine: &'static str,
    /// The length of a chunk.
    pub chunk_bytes: u64,
    /// Its time on the executor.
    pub time_ns: Range<u64>,
}

/// A step of a batch. Its engine follows from its lane.
#[derive(Clone, Debug)]
pub struct Step {
    /// Unique in the group, not only in the batch: count up from [`Step::first_id`].
    pub id: u64,
    /// Its [`Batch::id`].
    pub batch: u64,
    /// Where it ran.
    pub lane: Lane,
    /// What it did.
    pub action: Action,
    /// Its chunk's index in the plan.
    pub chunk: u32,
    /// The steps that had to be complete first, apart from its own lane's.
    pub after: SmallVec<[u64; 4]>,
    /// Just before the host handed it to its lane.
    pub submit_ns: u64,
    /// When it ran. Ignored if it is [`Timing::Unmeasured`].
    pub time_ns: Range<u64>,
    /// Where `time_ns` comes from.
    pub timing: Timing,
}

impl Step {
    /// The first of the ids that belong to a process.
    pub const fn first_id(process: u32) -> u64 {
        (process as u64) << 40
    }
}

/// What a step did.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Completed once the user's earlier work was done.
    Marker,
    /// Moved bytes. The direction follows from the two places.
    Copy {
        /// Whose memory it read.
        from: Place,
        /// Whose memory it wrote.
        to: Place,
        /// The length.
        bytes: u64,
        /// Such as `host-import`; `None` for a copy that crosses no link.
        link: Option<&'static str>,
    },
    /// Sent or received, as its lane says. Within a batch, the messages from one process to another
    /// pair up in the order of their ids.
    Message {
        /// The process at the other end.
        process: u32,
        /// The length.
        bytes: u64,
        /// Such as `host-import` or `mpi`.
        link: &'static str,
    },
    /// Folded.
    Reduce {
        /// The length of the result.
        bytes: u64,
    },
}

/// The executor asleep on a rank's timeline.
#[derive(Clone, Debug)]
pub struct Relay {
    /// Its [`Batch::id`].
    pub batch: u64,
    /// Whose timeline.
    pub rank: u32,
    /// The step that it waited for, if that is known.
    pub awaited: Option<u64>,
    /// The step that could start afterwards.
    pub released: Option<u64>,
    /// The sleep.
    pub time_ns: Range<u64>,
}

/// The user's own work: a kernel over a sharded array, or a scope.
#[derive(Clone, Debug)]
pub struct Compute {
    /// The kernel's or the scope's name.
    pub name: Arc<str>,
    /// Where it ran.
    pub site: Site,
    /// Just before the host submitted it; for host code, its start.
    pub submit_ns: u64,
    /// When it ran. Ignored if it is [`Timing::Unmeasured`].
    pub time_ns: Range<u64>,
    /// Where `time_ns` comes from.
    pub timing: Timing,
}

/// Where the user's work ran.
#[derive(Clone, Copy, Debug)]
pub enum Site {
    /// A kernel that allfold ran for the user.
    Kernel(Lane),
    /// A scope round the user's own passes, or round a CPU rank's code.
    DeviceScope(Lane),
    /// A scope round host code, on behalf of a rank or of the whole process. It is no
    /// device work, so it hides no transfer.
    HostScope(Option<u32>),
    /// The host compiling a kernel for a rank, and proving it.
    Compilation(u32),
}

/// Anything that can be recorded.
#[derive(Clone, Debug)]
pub enum Event {
    /// See [`Call`].
    Call(Call),
    /// See [`Batch`].
    Batch(Batch),
    /// See [`Step`].
    Step(Step),
    /// See [`Relay`].
    Relay(Relay),
    /// See [`Compute`].
    Compute(Compute),
    /// A call that ended before it met its peers.
    Unmatched(Call, Meeting),
    /// Tells of something that has lasted a while. A later event with its id replaces this one.
    Begun {
        /// Unique in the file.
        id: u64,
        /// What it is.
        what: Begun,
    },
    /// Says what is still going on. One without an id must come before the span that ends it.
    Heartbeat {
        /// When.
        at_ns: u64,
        /// The ids of earlier [`Event::Begun`].
        open: Vec<u64>,
    },
    /// A batch waited, outside any plan, for the user's earlier work on a rank's queue.
    Wait {
        /// Whose queue.
        rank: u32,
        /// The batch's first [`Call::turn`].
        turn: u64,
        /// The wait.
        time_ns: Range<u64>,
    },
    /// A counter has changed.
    Counter {
        /// Whose.
        rank: u32,
        /// Which.
        counter: Counter,
        /// When.
        at_ns: u64,
        /// To what.
        value: u64,
    },
    /// What recording has cost so far.
    Overhead {
        /// When.
        at_ns: u64,
        /// How long the recorder's threads have taken to write.
        writing_ns: u64,
        /// The timestamps on software drivers, where each holds up the queue.
        software_timestamps: u64,
    },
    /// Events were lost.
    Dropped {
        /// How many, since the last such event.
        count: u64,
        /// When that was noticed.
        at_ns: u64,
    },
}
