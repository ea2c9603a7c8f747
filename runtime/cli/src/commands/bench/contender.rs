//! The things that are timed: a collective, many of them, and the baselines for each.

use std::rc::Rc;
use std::sync::Arc;

use allfold::Group;

use super::by_hand::ByHand;
use super::callers::{Callers, Calls};
use super::copies::Copies;
use super::options::{Baseline, Options};
use crate::base::error::Result;
use crate::group::Reports;
use crate::measure::case::Case;
use crate::measure::operands::{Buffers, Operands};
use crate::measure::pattern::{Pattern, Sample};
use crate::measure::timing::{ThreadTimes, time_each};

/// Calls that are in flight together need buffers of their own. `-m` makes as many as fit in this
/// size, within these counts, and waits before it uses them again.
const AGGREGATE_BYTES: u64 = 64 << 20;
const AGGREGATE_CALLS: [u64; 2] = [2, 1024];

pub(super) trait Contender {
    /// Times iterations, each of which ends when its result is complete on every device.
    fn time(&mut self, iterations: u32) -> Result<ThreadTimes>;

    /// Runs once on fresh inputs and counts the wrong elements, if there is a result to check.
    fn check(&mut self) -> Result<Option<u64>>;

    /// Makes its choices, before `iterations` are timed.
    fn prepare(&mut self, _iterations: u32) -> Result<()> {
        Ok(())
    }

    /// What the library ran.
    fn ran(&self) -> Reports {
        Reports::default()
    }

    /// How a by-hand baseline uploads.
    fn upload(&self) -> Option<&'static str> {
        None
    }
}

/// allfold, and then the baseline if there is one.
pub(super) type Contenders = Vec<Box<dyn Contender>>;

/// An iteration is `calls` collectives, each on buffers of its own. They are keyed and started
/// if the baseline is the blocking ones. With `-m` there is no baseline, and they are started.
pub(super) fn collectives<T: Sample>(
    group: &Group,
    callers: &Rc<Callers>,
    case: Case,
    calls: usize,
    baseline: Option<Baseline>,
    options: &Options,
) -> Result<Contenders> {
    let pattern = Rc::new(Pattern::<T>::new(case.ranks, case.op).over(case.wire));
    let filled = |buffers| {
        let operands = Operands::offset(group, case, buffers, options.unalign as usize)?;
        operands.reset(&pattern, 0)?;
        Result::<_>::Ok(operands)
    };
    let aggregated = options.agg_iters as usize;
    let [least, most] = AGGREGATE_CALLS;
    let fitting = (AGGREGATE_BYTES / case.bytes().max(1)).clamp(least, most);
    let in_flight = aggregated.min(fitting as usize);
    let library = |is_keyed: bool| -> Result<Box<dyn Contender>> {
        let operands = (0..calls * in_flight).map(|_| filled(options.buffers));
        let operands: Arc<[_]> = operands.collect::<Result<_>>()?;
        let iteration = |count| match is_keyed || aggregated > 1 {
            true => started(operands.clone(), count, is_keyed),
            false => blocking(operands.clone()),
        };
        Ok(Box::new(Library {
            callers: callers.clone(),
            timed: iteration(calls * aggregated),
            checked: iteration(operands.len()),
            operands,
            pattern: pattern.clone(),
            ran: Reports::default(),
        }))
    };
    let timeout = options.group.timeout;
    let mut contenders = vec![library(baseline == Some(Baseline::Blocking))?];
    match baseline {
        None => {}
        Some(Baseline::Blocking) => contenders.push(library(false)?),
        Some(Baseline::Copies) => {
            let operands = filled(Buffers::Plain)?;
            contenders.push(Box::new(Copies::new(group, case, &operands, timeout)?));
        }
        Some(Baseline::ByHand) => {
            let operands = filled(Buffers::Plain)?;
            contenders.push(Box::new(OneByHand {
                callers: callers.clone(),
                by_hand: ByHand::new(group, case, &operands, timeout)?,
                operands,
                pattern,
            }));
        }
    }
    Ok(contenders)
}

/// A call on each of `operands`, one after another.
fn blocking<T: Sample>(operands: Arc<[Operands<T>]>) -> Calls {
    Arc::new(move |caller, ran| {
        for call in operands.iter() {
            ran.add(caller.call(call)?);
        }
        Ok(())
    })
}

/// `count` calls, with one on each of `operands` in flight at a time.
fn started<T: Sample>(operands: Arc<[Operands<T>]>, count: usize, is_keyed: bool) -> Calls {
    let key = |call| is_keyed.then(|| format!("tensor {call}"));
    let keys = Vec::from_iter((0..operands.len()).map(key));
    Arc::new(move |caller, ran| {
        let mut started = Vec::with_capacity(operands.len());
        for done in (0..count).step_by(operands.len()) {
            for (call, key) in operands.iter().zip(&keys).take(count - done) {
                caller.start(call, key.as_deref(), &mut started)?;
            }
            for pending in started.drain(..) {
                ran.add(pending.wait()?);
            }
        }
        Ok(())
    })
}

struct Library<T: Sample> {
    callers: Rc<Callers>,
    timed: Calls,
    /// The same calls, but only one on each of the operands.
    checked: Calls,
    operands: Arc<[Operands<T>]>,
    pattern: Rc<Pattern<T>>,
    ran: Reports,
}

impl<T: Sample> Contender for Library<T> {
    fn time(&mut self, iterations: u32) -> Result<ThreadTimes> {
        self.callers.time(&self.timed, iterations, &mut self.ran)
    }

    // Each call starts at another element of the pattern, so that two which swap results show.
    fn check(&mut self) -> Result<Option<u64>> {
        for (first, call) in self.operands.iter().enumerate() {
            call.reset(&self.pattern, first)?;
        }
        self.callers.time(&self.checked, 1, &mut self.ran)?;
        let calls = self.operands.iter().enumerate();
        let wrong = calls.map(|(first, call)| call.count_wrong(&self.pattern, first));
        wrong.sum::<Result<_>>().map(Some)
    }

    fn ran(&self) -> Reports {
        self.ran.clone()
    }
}

struct OneByHand<T: Sample> {
    callers: Rc<Callers>,
    by_hand: ByHand,
    operands: Operands<T>,
    pattern: Rc<Pattern<T>>,
}

fn reduce_once(by_hand: &mut ByHand) -> Result<()> {
    by_hand.round(|_, _| {})?;
    by_hand.finish()
}

impl<T: Sample> Contender for OneByHand<T> {
    fn time(&mut self, iterations: u32) -> Result<ThreadTimes> {
        (self.callers).time_here(iterations, || reduce_once(&mut self.by_hand))
    }

    fn check(&mut self) -> Result<Option<u64>> {
        self.operands.reset(&self.pattern, 0)?;
        reduce_once(&mut self.by_hand)?;
        self.operands.count_wrong(&self.pattern, 0).map(Some)
    }

    fn prepare(&mut self, iterations: u32) -> Result<()> {
        self.by_hand.choose_upload(iterations, reduce_once)
    }

    fn upload(&self) -> Option<&'static str> {
        Some(self.by_hand.upload_name())
    }
}

impl Contender for Copies {
    fn time(&mut self, iterations: u32) -> Result<ThreadTimes> {
        time_each(iterations, || self.run())
    }

    fn check(&mut self) -> Result<Option<u64>> {
        Ok(None)
    }
}
