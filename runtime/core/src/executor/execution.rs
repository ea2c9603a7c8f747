//! One batch on its way through the executor.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_plan::{Collective, Lane, Pass, Turn};
use allfold_trace::write::{Batch, Event};

use super::Executor;
use super::direct::Direct;
use super::job::Job;
use super::planning::Preparation;
use super::point::Point;
use super::relay::Relay;
use crate::memory::work::Work;
use crate::record::Recorder;
use crate::transport::Target;
use crate::{Algorithm, Error, ErrorKind, Report, Result};

/// More than the last copy of a call takes on a queue that is free.
const LAST_COPY_TIME: Duration = Duration::from_millis(2);

/// More than an empty submit takes on a queue that is free.
const SUBMIT_NS: u64 = 1_000_000;

/// What an execution needs before it is advanced again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Next {
    /// Nothing. It has done something, and may be able to do more.
    Again,
    /// That this point is reached.
    Wait(Point),
    /// The same, but it wants to be advanced now and then meanwhile.
    Poll(Point),
    /// It is complete: the user's next work is sure to follow every step.
    Done,
}

/// Why a batch did not complete.
pub(crate) struct Failure {
    pub(crate) error: Error,
    /// Whether the group must end, because data may have moved or a device is in doubt.
    pub(crate) fatal: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let error = error.ending();
        Self { error, fatal: true }
    }
}

/// A batch that has its ranks to itself. Dropping it gives the batch up.
pub(crate) struct Execution<'a> {
    executor: &'a Executor,
    batch: &'a [Turn<Box<Work>>],
    job: Job<'a>,
    /// The pass that is running.
    relay: Option<Relay<'a>>,
    /// What runs in place of any pass.
    direct: Option<Direct>,
    /// The first pass, once that has begun, and the last one that has ended.
    first: Option<Arc<Pass>>,
    last: Option<Arc<Pass>>,
    /// What it waits for outside any pass.
    awaited: Vec<Point>,
    /// The ranks whose queues it has waited for, and whether it has sent a barrier's messages.
    drained: Vec<u32>,
    is_in_barrier: bool,
    /// When it began to wait for a slot that another rank's copy holds.
    held_since: Option<Instant>,
    /// When it began to wait for a queue that it found busy, on the clock of a trace.
    busy_since_ns: Option<u64>,
    report: Report,
    start_ns: Option<u64>,
}

impl<'a> Execution<'a> {
    pub(crate) fn new(executor: &'a Executor, batch: &'a [Turn<Box<Work>>]) -> Self {
        Self {
            start_ns: executor.recorder().map(Recorder::now_ns),
            executor,
            batch,
            job: Job::new(batch),
            relay: None,
            direct: None,
            first: None,
            last: None,
            awaited: Vec::new(),
            drained: Vec::new(),
            is_in_barrier: false,
            held_since: None,
            busy_since_ns: None,
            report: Report::default(),
        }
    }

    /// Does what can be done now. It never sleeps, though a driver may block in a submit, and the
    /// first use of a kernel compiles and proves it.
    pub(crate) fn advance(&mut self) -> Result<Next> {
        while let Some(&point) = self.awaited.last() {
            if !self.executor.is_reached(point)? {
                let now_ns = || self.executor.recorder().map(Recorder::now_ns);
                self.busy_since_ns = self.busy_since_ns.or_else(now_ns);
                return Ok(Next::Wait(point));
            }
            self.awaited.pop();
            self.record_wait(point);
        }
        let Some(relay) = &mut self.relay else {
            return match self.batch[0].name.collective {
                Collective::Barrier if self.drained.is_empty() => {
                    self.drain(&self.batch[0].ranks).map(|()| Next::Again)
                }
                Collective::Barrier => Ok(self.advance_barrier()),
                _ if self
                    .last
                    .as_ref()
                    .is_some_and(|it| it.plan.next_round.is_none()) =>
                {
                    Ok(self.advance_barrier())
                }
                _ if Direct::suits(self.batch) => self.advance_direct(),
                _ => self.begin_pass(),
            };
        };
        let next = relay.advance(&self.job)?;
        let goes_on =
            |pass: &Pass| pass.plan.next_round.is_some() || self.executor.lends_early(pass);
        if next != Next::Done || !goes_on(relay.pass()) {
            return Ok(next);
        }
        self.last = Some(relay.pass().clone());
        self.relay = None;
        Ok(Next::Again)
    }

    /// Shows in a trace that the user's work held it up until `point`, if it did.
    fn record_wait(&mut self, point: Point) {
        if let (Some(start_ns), Lane::Device(rank), Some(recorder)) = (
            self.busy_since_ns.take(),
            point.lane,
            self.executor.recorder(),
        ) {
            recorder.event(Event::Wait {
                rank,
                turn: self.job.id(),
                time_ns: start_ns..recorder.now_ns(),
            });
        }
    }

    /// What has run so far.
    pub(crate) fn report(&self) -> Report {
        self.report
    }

    /// The number under which it is recorded, if it has taken a plan.
    pub(crate) fn id(&self) -> Option<u64> {
        self.first.as_ref().map(|_| self.job.id())
    }

    /// Whether several chunks follow each other through its present pass.
    pub(crate) fn is_pipelined(&self) -> bool {
        (self.relay.as_ref()).is_some_and(|relay| relay.pass().plan.rounds > 1)
    }

    /// What it means for the group that this ends with `error`.
    pub(crate) fn failure(&self, error: Error) -> Failure {
        // Other processes can't know that this one never began.
        let is_unbegun = self.first.is_none() && !self.job.is_empty() && !self.spans_processes();
        match is_unbegun && error.kind() == ErrorKind::OutOfMemory {
            true => Failure {
                fatal: false,
                error,
            },
            false => error.into(),
        }
    }

    pub(crate) fn spans_processes(&self) -> bool {
        self.batch[0].posts.iter().any(|post| !post.token.is_here())
    }

    fn advance_direct(&mut self) -> Result<Next> {
        let direct = match &mut self.direct {
            Some(direct) => direct,
            none => none.insert(Direct::new(self.executor, &self.batch[0])?),
        };
        self.report = direct.report;
        Ok(match direct.advance(self.executor)? {
            true => Next::Again,
            false => self.advance_barrier(),
        })
    }

    fn begin_pass(&mut self) -> Result<Next> {
        let is_patient = (self.held_since).is_none_or(|since| since.elapsed() < LAST_COPY_TIME);
        let last = self.last.as_deref();
        match (self.executor).prepare(&self.job, last, &self.drained, is_patient)? {
            Preparation::Nothing => return Ok(Next::Done),
            Preparation::Drain(ranks) => self.drain(&ranks)?,
            Preparation::Held(point) => {
                self.held_since.get_or_insert_with(Instant::now);
                return Ok(Next::Poll(point));
            }
            Preparation::Ready(pass, slots) => {
                self.report = self.report.merged(Report::of(&pass));
                self.first.get_or_insert_with(|| pass.clone());
                self.relay = Some(Relay::new(self.executor, pass, slots, self.job.id()));
            }
        }
        Ok(Next::Again)
    }

    /// Goes on only after all that has been submitted to the queues of `ranks`.
    fn drain(&mut self, ranks: &[u32]) -> Result<()> {
        for &rank in ranks {
            // A software driver keeps the host in its submit to a busy queue.
            let start_ns = self.executor.recorder().map(Recorder::now_ns);
            let end = self.executor.end_of_queue(rank)?;
            self.awaited.extend(end);
            let is_long = |it: &Recorder| start_ns.is_some_and(|ns| it.now_ns() > ns + SUBMIT_NS);
            if let Some(point) = end.filter(|_| self.executor.recorder().is_some_and(is_long)) {
                self.busy_since_ns = start_ns;
                self.record_wait(point);
            }
        }
        self.drained.extend(ranks);
        Ok(())
    }

    /// Each process tells all others that it has come this far, and hears that of them. That follows a
    /// barrier's wait for its queues, a [direct](super::direct) call, and one that
    /// [lends early](super::early_loans).
    fn advance_barrier(&mut self) -> Next {
        if !self.spans_processes() || std::mem::replace(&mut self.is_in_barrier, true) {
            return Next::Done;
        }
        let processes = self.executor.processes();
        let mut peers = (processes.network).processes_of(self.batch[0].ranks.iter().copied());
        peers.retain(|&process| process != processes.network.here);
        let sends = peers.iter().map(|&to| processes.send(to, &[], false));
        let sent = sends.fold(0, u64::max);
        let receives = peers
            .iter()
            .map(|&from| processes.receive(from, Target::Nothing));
        let ends = [
            (Lane::Send, sent),
            (Lane::Receive, receives.fold(0, u64::max)),
        ];
        (self.awaited).extend(ends.map(|(lane, ticket)| Point { lane, ticket }));
        Next::Again
    }
}

impl Drop for Execution<'_> {
    fn drop(&mut self) {
        self.relay = None;
        if let (Some(recorder), Some(start_ns), Some(first)) =
            (self.executor.recorder(), self.start_ns, &self.first)
        {
            let report = Report::of(first);
            recorder.event(Event::Batch(Batch {
                id: self.job.id(),
                algorithm: report.algorithm().map_or("copy", Algorithm::name),
                engine: report.engine().name(),
                chunk_bytes: first.plan.choice.chunk_bytes,
                time_ns: start_ns..recorder.now_ns(),
            }));
        }
    }
}
