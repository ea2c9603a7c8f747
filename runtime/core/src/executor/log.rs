//! Notes the times of one pass, if the group is traced.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use allfold_plan::{Lane, Pass};

use super::Executor;
use super::point::{Point, way};
use crate::device::backend::{Command, Gate, Ticket};
use crate::record::{PassLog, Recorder, Stamping};

/// Without a trace, each note only tests an `Option`. Dropping it hands the notes to the recorder.
pub(super) struct Log<'a>(Option<Box<Open<'a>>>);

struct Open<'a> {
    executor: &'a Executor,
    recorder: &'a Recorder,
    notes: PassLog,
    /// What the pass has been waiting for, on behalf of which step, and since when.
    waiting: Option<(Point, u32, u64)>,
}

impl Open<'_> {
    /// The count of submits that [`Stamping::ordinal`] goes by.
    fn submits(&self, lane: Lane) -> Option<u64> {
        match lane {
            Lane::Device(rank) => self.executor.member(rank).gpu().submits(),
            _ => Some(0),
        }
    }
}

/// The timestamps of a submit: what goes before its first step, and then what follows each step.
pub(super) fn stamp_commands<'a>(
    stamping: Option<&Stamping>,
) -> impl Iterator<Item = Option<Command<'a>>> {
    let shared = stamping.is_some_and(|it| it.follows).then_some(None);
    let slots = stamping.into_iter().flat_map(|it| &it.stamps.slots);
    shared
        .into_iter()
        .chain(slots.map(|&slot| Some(Command::Stamp(slot))))
}

impl<'a> Log<'a> {
    pub(super) fn new(executor: &'a Executor, pass: &Arc<Pass>, batch: u64) -> Self {
        Self(executor.recorder().map(|recorder| {
            let steps = pass.plan.steps.len() as u64;
            let first_id = executor.next_step.fetch_add(steps, Ordering::Relaxed);
            Box::new(Open {
                executor,
                recorder,
                notes: PassLog::new(pass.clone(), batch, first_id),
                waiting: None,
            })
        }))
    }

    pub(super) fn is_on(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn now_ns(&self) -> u64 {
        self.0.as_ref().map_or(0, |log| log.recorder.now_ns())
    }

    /// Timestamps for a submit of `steps` steps to a device's `lane`, behind `gates`.
    ///
    /// A submit that will run straight after the lane's last one starts at that one's timestamp.
    pub(super) fn stamping(&self, lane: Lane, gates: &[Gate], steps: usize) -> Option<Stamping> {
        let (log, rank) = (self.0.as_ref()?, lane.rank()?);
        let submits = log.submits(lane);
        let follows = log
            .notes
            .last_stamped(lane)
            .is_some_and(|(ticket, ordinal)| {
                let is_running =
                    || !(log.executor.is_reached(Point { lane, ticket })).unwrap_or(true);
                gates.is_empty() && submits == Some(ordinal) && is_running()
            });
        Some(Stamping {
            stamps: log.recorder.stamps(rank, steps + usize::from(!follows))?,
            follows,
            ordinal: submits.map(|count| count + u64::from(matches!(lane, Lane::Device(_)))),
        })
    }

    /// `steps` are positions among those of the point's lane.
    pub(super) fn issued(
        &mut self,
        Point { lane, ticket }: Point,
        steps: Range<usize>,
        start_ns: u64,
        mut stamping: Option<Stamping>,
    ) {
        let Some(log) = &mut self.0 else { return };
        log.waiting = None;
        if let Some(Stamping { ordinal, .. }) = &mut stamping {
            ordinal.take_if(|ordinal| log.submits(lane) != Some(*ordinal));
        }
        match lane {
            Lane::Host => (log.notes).ran_on_host(steps.start, start_ns..log.recorder.now_ns()),
            _ => log.notes.submitted(lane, steps, ticket, start_ns, stamping),
        }
    }

    /// Notes that nothing can be done until `point` lets step `released` go.
    pub(super) fn waits(&mut self, point: Point, released: u32) {
        if let Some(log) = &mut self.0
            && point
                .lane
                .rank()
                .is_none_or(|rank| log.executor.member(rank).device.is_some())
            && log.waiting.is_none_or(|(other, ..)| other != point)
        {
            log.waiting = Some((point, released, log.recorder.now_ns()));
        }
    }

    pub(super) fn awaited(&self) -> Option<Point> {
        self.0.as_ref()?.waiting.map(|(point, ..)| point)
    }

    pub(super) fn reached(&mut self, point: Point) {
        let Some(log) = &mut self.0 else { return };
        let (executor, recorder, now_ns) = (log.executor, log.recorder, log.recorder.now_ns());
        // This thread may look at a message much later, and the folds that it ran until then would
        // pass for time on the network.
        let end_ns = |ticket: Ticket| {
            let processes = (point.lane.rank().is_none()).then(|| executor.processes());
            let at = processes.and_then(|it| it.reached_at(way(point.lane), ticket));
            at.map_or(now_ns, |at| recorder.ns_at(at))
        };
        log.notes.reached(point.lane, point.ticket, end_ns);
        if let Some((_, released, start_ns)) = log.waiting.take_if(|it| it.0 == point) {
            log.notes.slept(point.lane, released, start_ns..now_ns);
        }
    }
}

impl Drop for Log<'_> {
    fn drop(&mut self) {
        if let Some(log) = self.0.take() {
            log.recorder.pass(log.notes);
        }
    }
}
