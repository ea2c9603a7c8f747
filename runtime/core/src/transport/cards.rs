//! Joins the processes whose ranks are all on one card, by exported memory and timelines.

use std::time::{Duration, Instant};

use super::ExportShape;
use super::line::Line;
use super::local::Neighbours;
use crate::device::backend::{Block, Device, probe_timeout};
use crate::device::links::across;
use crate::{Error, Result};

/// For each process, the first that shares its card, if a pattern passes round all of those. With it
/// comes whether those on this one's card have each other's timelines. `offered` has each process's
/// card, and `starts` its first rank.
pub(super) fn prove(
    line: &Line,
    offered: &[Option<impl PartialEq>],
    starts: &[u32],
    devices: &[Option<&dyn Device>],
) -> Result<(Vec<Option<u32>>, bool)> {
    let sharers = |process: u32| {
        let card = offered[process as usize].as_ref()?;
        let sharers = (0..line.processes).filter(|&it| offered[it as usize].as_ref() == Some(card));
        Some(Vec::from_iter(sharers)).filter(|sharers| sharers.len() > 1)
    };
    if (0..line.processes).all(|process| sharers(process).is_none()) {
        return Ok((vec![None; offered.len()], false));
    }
    let card = sharers(line.here).map(|sharers| Card {
        neighbours: line.neighbours.get().expect("they share a machine"),
        devices: devices.iter().copied().flatten().collect(),
        timeout: probe_timeout(line.timeout),
        line,
        sharers,
    });
    let warn = |what: &str, error: &Error| {
        tracing::warn!(
            "process {} offers {what} to others, but its probe failed: {error}",
            line.here
        );
    };
    // The pattern's memory is kept until everyone has read it.
    let pattern = card
        .as_ref()
        .and_then(|it| it.pass_pattern().inspect_err(|e| warn("opaque-fd", e)).ok());
    let timelines = card.as_ref().and_then(|it| {
        it.trade_timelines(starts)
            .inspect_err(|e| warn("timelines", e))
            .ok()
    });
    let passed = line.exchange(Ok([pattern.is_some(), timelines == Some(true)]))?;
    let first = |process, proof: usize| {
        let sharers = sharers(process)?;
        sharers
            .iter()
            .all(|&it| passed[it as usize][proof])
            .then(|| sharers[0])
    };
    let cards = (0..line.processes).map(|process| first(process, 0));
    Ok((cards.collect(), first(line.here, 1).is_some()))
}

/// This process's card. Whatever fails, each process sends and reads the same notes.
struct Card<'a> {
    line: &'a Line,
    neighbours: &'a Neighbours,
    sharers: Vec<u32>,
    devices: Vec<&'a dyn Device>,
    timeout: Duration,
}

impl Card<'_> {
    fn neighbour(&self, process: u32) -> usize {
        (self.line.lock().peers[process as usize].neighbour).expect("they share a machine")
    }

    fn pass_pattern(&self) -> Result<Block> {
        let (
            Self {
                line,
                sharers,
                timeout,
                ..
            },
            device,
        ) = (self, self.devices[0]);
        let position = sharers.partition_point(|&other| other < line.here);
        let [next, last] =
            [1, sharers.len() - 1].map(|step| sharers[(position + step) % sharers.len()]);
        let own =
            across::export_pattern(device, line.here, *timeout).and_then(|(block, export)| {
                self.neighbours
                    .pass_export(self.neighbour(next), 0, &export)?;
                Ok((block, ExportShape::of(&export)))
            });
        line.say([next], &own.as_ref().ok().map(|it| it.1));
        let shape: Option<ExportShape> = line.hear_from(last, Instant::now() + *timeout)?;
        let shape =
            shape.ok_or_else(|| Error::device(format_args!("process {last} exports nothing")))?;
        let export = self
            .neighbours
            .take_export(self.neighbour(last), 0, shape)?;
        across::expect_pattern(device, export, last, *timeout)?;
        Ok(own?.0)
    }

    /// Gives each rank of the other processes the timelines of each rank here, and the reverse. It
    /// says whether all ranks have any.
    fn trade_timelines(&self, starts: &[u32]) -> Result<bool> {
        let here = self.line.here;
        let ranks = |process: u32| starts[process as usize]..starts[process as usize + 1];
        let others = || self.sharers.iter().copied().filter(move |&it| it != here);
        let key = |from: u32, to: u32| u64::from(from) << 32 | u64::from(to);
        let give = || {
            for (from, device) in ranks(here).zip(&self.devices) {
                let export = device
                    .copy_queues()
                    .map(|it| it.export_timelines(self.timeout));
                let Some(export) = export.transpose()?.flatten() else {
                    return Ok(false);
                };
                for (process, to) in others().flat_map(|it| ranks(it).map(move |to| (it, to))) {
                    (self.neighbours).pass_timelines(
                        self.neighbour(process),
                        key(from, to),
                        &export,
                    )?;
                }
            }
            Ok(true)
        };
        let mut outcome: Result<bool> = give();
        self.line.say(others(), &matches!(outcome, Ok(true)));
        for process in others() {
            let has_given = self.line.hear_from(process, Instant::now() + self.timeout);
            outcome = outcome.and_then(|own| Ok(has_given? && own));
            for (to, device) in ranks(here).zip(&self.devices) {
                for from in ranks(process) {
                    // They are taken in any case, so that none stays open.
                    let export = self
                        .neighbours
                        .take_timelines(self.neighbour(process), key(from, to));
                    if let (Ok(true), Some(queues)) = (&outcome, device.copy_queues()) {
                        outcome = export
                            .and_then(|it| queues.import_timelines(from, it))
                            .map(|()| true);
                    }
                }
            }
        }
        outcome
    }
}
