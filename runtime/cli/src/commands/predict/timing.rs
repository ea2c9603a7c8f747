//! Times several sizes with several choices, all in turns, so that noise hits them alike.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use allfold::{DeviceKind, Engine, Group, Report, internal};
use allfold_plan::Preferences;
use indicatif::{ProgressBar, ProgressFinish};

use super::trial::Prepared;
use crate::base::error::{Result, usage};
use crate::measure::timing::median;

/// The least that a turn spends on untimed calls, which plan, and fill the caches.
const WARM_UP: Duration = Duration::from_millis(2);

/// The least that it spends on timed ones.
const TURN: Duration = Duration::from_millis(4);

/// How many turns each size and choice gets.
#[derive(Clone, Copy)]
pub(super) struct Effort {
    pub(super) rounds: u32,
    /// No round starts after this.
    pub(super) patience: Duration,
}

/// The nanoseconds of one size and choice, in each round.
#[derive(Clone, Default)]
pub(super) struct Turns(pub(super) Vec<f64>);

impl Turns {
    /// The mean of the middle half. A machine often has two speeds, between which a median jumps.
    pub(super) fn typical(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let dropped = (sorted.len() + 1) / 4;
        let middle = &sorted[dropped..sorted.len() - dropped];
        middle.iter().sum::<f64>() / middle.len() as f64
    }

    /// Its time over that of `other` in the same round, where the machine was most alike.
    pub(super) fn over(&self, other: &Self) -> f64 {
        median(self.0.iter().zip(&other.0).map(|(a, b)| a / b).collect())
    }
}

/// For each of `calls`, its turns under each of `choices`.
pub(super) fn take_turns(
    group: &Group,
    calls: &[Prepared],
    choices: &[Preferences],
    effort: Effort,
) -> Result<Vec<Vec<Turns>>> {
    let mut turns = vec![vec![Turns::default(); choices.len()]; calls.len()];
    let shuffler = RandomState::new();
    let steps = u64::from(effort.rounds) * calls.len() as u64;
    let (bar, start) = (ProgressBar::new(steps), Instant::now());
    let bar = bar.with_finish(ProgressFinish::AndClear);
    for round in (0..effort.rounds).take_while(|_| start.elapsed() < effort.patience) {
        for (call, turns) in calls.iter().zip(&mut turns) {
            // A turn finds caches and threads as the one before left them, so the order varies.
            let mut order = Vec::from_iter(0..choices.len());
            order.sort_by_key(|index| shuffler.hash_one((round, index)));
            for index in order {
                internal::prefer(group, choices[index]);
                check_engine(group, choices[index], (call.run)()?)?;
                turns[index].0.push(turn_ns(call)?);
            }
            bar.inc(1);
        }
    }
    Ok(turns)
}

/// Refuses to take the host's time for that of a card whose kernel failed its probe.
fn check_engine(group: &Group, choice: Preferences, report: Report) -> Result<()> {
    let is_gpu = |rank: &allfold::Rank| rank.info().kind() != DeviceKind::Cpu;
    let asks_for_kernels = choice.engine == Some(allfold_plan::Engine::Device);
    if asks_for_kernels
        && group.ranks().iter().all(is_gpu)
        && report.engines().contains(&Engine::Host)
    {
        return Err(usage!(
            "a device can't fold this type exactly, so its kernels can't be timed; pass --engine host"
        ));
    }
    Ok(())
}

/// The median of one turn's calls. A call that outlasts the warm-up needs none.
fn turn_ns(call: &Prepared) -> Result<f64> {
    let (start, mut times_ns) = (Instant::now(), Vec::new());
    while times_ns.is_empty() || start.elapsed() < WARM_UP + TURN {
        let begin = Instant::now();
        (call.run)()?;
        if start.elapsed() > WARM_UP {
            times_ns.push(begin.elapsed().as_nanos() as f64);
        }
    }
    Ok(median(times_ns))
}
