//! The things that are timed: a collective, many of them, and the baselines for each.

use std::rc::Rc;

use allfold::{Group, Pending};

use super::by_hand::ByHand;
use super::case::Case;
use super::copies::Copies;
use super::operands::Operands;
use super::options::{Baseline, Buffers, Options};
use super::pattern::{Pattern, Sample};
use crate::error::Result;
use crate::ran::Ran;

pub(super) trait Contender {
    /// One iteration, which ends when its result is complete on every device.
    fn run(&mut self) -> Result<()>;

    /// Runs once on fresh inputs and counts the wrong elements, if there is a result to check.
    fn check(&mut self) -> Result<Option<u64>>;

    /// Makes its choices, before `iterations` are timed.
    fn prepare(&mut self, _iterations: u32) -> Result<()> {
        Ok(())
    }

    /// What the library ran.
    fn ran(&self) -> Ran {
        Ran::default()
    }

    /// How a by-hand baseline uploads.
    fn upload(&self) -> Option<&'static str> {
        None
    }
}

/// allfold, and then the baseline if there is one.
pub(super) type Contenders = Vec<Box<dyn Contender>>;

/// An iteration is `calls` collectives, each on buffers of its own. They are keyed and started
/// if the baseline is the blocking ones.
pub(super) fn collectives<T: Sample>(
    group: &Group,
    case: Case,
    calls: usize,
    baseline: Option<Baseline>,
    options: &Options,
) -> Result<Contenders> {
    let pattern = Rc::new(Pattern::<T>::new(case.ranks, case.op));
    let filled = |buffers| {
        let operands = Operands::new(group, case, buffers)?;
        operands.reset(&pattern, 0)?;
        Result::<_>::Ok(operands)
    };
    let library = |keyed: bool| -> Result<Box<dyn Contender>> {
        Ok(Box::new(Library {
            group: group.clone(),
            case,
            calls: (0..calls)
                .map(|_| filled(options.buffers))
                .collect::<Result<_>>()?,
            keys: keyed.then(|| (0..calls).map(|call| format!("tensor {call}")).collect()),
            pattern: pattern.clone(),
            ran: Ran::default(),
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
                by_hand: ByHand::new(group, case, &operands, timeout)?,
                operands,
                pattern,
            }));
        }
    }
    Ok(contenders)
}

struct Library<T: Sample> {
    group: Group,
    case: Case,
    calls: Vec<Operands<T>>,
    keys: Option<Vec<String>>,
    pattern: Rc<Pattern<T>>,
    ran: Ran,
}

impl<T: Sample> Contender for Library<T> {
    fn run(&mut self) -> Result<()> {
        if let Some(keys) = &self.keys {
            let start = |(call, key): (&Operands<T>, &String)| {
                (self.group.start().key(key)).all_reduce(&call.inputs, self.case.op)
            };
            let started = self.calls.iter().zip(keys).map(start);
            for pending in started.collect::<allfold::Result<Vec<Pending>>>()? {
                self.ran.add(pending.wait()?);
            }
        } else {
            for call in &self.calls {
                self.ran.add(call.call(&self.group)?);
            }
        }
        Ok(self.group.synchronize()?)
    }

    // Each call starts at another element of the pattern, so that two which swap results show.
    fn check(&mut self) -> Result<Option<u64>> {
        for (first, call) in self.calls.iter().enumerate() {
            call.reset(&self.pattern, first)?;
        }
        self.run()?;
        let calls = self.calls.iter().enumerate();
        let wrong = calls.map(|(first, call)| call.count_wrong(&self.pattern, first));
        wrong.sum::<Result<_>>().map(Some)
    }

    fn ran(&self) -> Ran {
        self.ran.clone()
    }
}

struct OneByHand<T: Sample> {
    by_hand: ByHand,
    operands: Operands<T>,
    pattern: Rc<Pattern<T>>,
}

fn reduce_once(by_hand: &mut ByHand) -> Result<()> {
    by_hand.round(|_, _| {})?;
    by_hand.finish()
}

impl<T: Sample> Contender for OneByHand<T> {
    fn run(&mut self) -> Result<()> {
        reduce_once(&mut self.by_hand)
    }

    fn check(&mut self) -> Result<Option<u64>> {
        self.operands.reset(&self.pattern, 0)?;
        self.run()?;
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
    fn run(&mut self) -> Result<()> {
        Copies::run(self)
    }

    fn check(&mut self) -> Result<Option<u64>> {
        Ok(None)
    }
}
