//! The model of this machine: its shape from the group and sysfs, and its speeds from timed calls.

use std::path::Path;

use allfold::{DeviceInfo, Group, internal};
use allfold_plan::{Algorithm, Engine, Preferences, Uplink, choose, simulate};

use super::fit::fit;
use super::model::Model;
use super::timing::{self, Effort, Turns};
use super::trial::{Prepared, Trial};
use crate::base::collective::Collective;
use crate::base::error::{Result, usage};
use crate::group::GroupOptions;
use crate::measure::timing::warn_of_debug_build;
use crate::pcie::{self, Kind};

/// The sizes that calibrate, from those where only latency counts to those beyond any cache.
const CALIBRATION_BYTES: [u64; 6] = [6 << 10, 96 << 10, 768 << 10, 3 << 20, 12 << 20, 48 << 20];

pub(super) struct Measured {
    pub(super) model: Model,
    pub(super) devices: Vec<DeviceInfo>,
    pub(super) calibration_bytes: Vec<u64>,
    /// What the options ask for, and then every forced choice that they leave.
    pub(super) choices: Vec<Preferences>,
    /// With `verifies`, the times of each trial under each of those. The model has not seen them.
    pub(super) turns: Vec<Vec<Turns>>,
}

/// Calibrates for `trials`, which differ only in size, at other sizes than theirs.
pub(super) fn measure(
    options: &GroupOptions,
    trials: &[Trial],
    effort: Effort,
    verifies: bool,
) -> Result<Measured> {
    let group = options.open_several()?;
    let ranks = group.size();
    if ranks < 2 {
        return Err(usage!("predict measures two ranks or more"));
    }
    super::check_root(trials[0].root, ranks, "this machine")?;
    warn_of_debug_build();
    let devices = Vec::from_iter(group.ranks().iter().map(|rank| rank.info().clone()));
    let mut model = guess(&group, &devices);

    let calibration = calibration(trials);
    let timed = calibration.iter().chain(trials.iter().filter(|_| verifies));
    let calls = timed.map(|trial| trial.prepare(&group));
    let calls = calls.collect::<Result<Vec<Prepared>>>()?;
    model.buffers.clone_from(&calls[0].buffers);
    let choices = choices(&model, options, trials[0].collective);
    let mut turns = timing::take_turns(&group, &calls, &choices, effort)?;
    let unseen = turns.split_off(calibration.len());

    let mut runs = Vec::new();
    for (&trial, turns) in calibration.iter().zip(turns) {
        let request = model.request(trial);
        let plans = choices
            .iter()
            .map(|&it| choose(&model.machine, &request, it));
        let times_ns = turns.iter().map(Turns::typical);
        runs.push((Vec::from_iter(plans.zip(times_ns)), request));
    }
    model.hardware = fit(&model.hardware, |hardware| {
        let misses = runs.iter().flat_map(|(plans, request)| {
            (plans.iter()).map(|(plan, ns)| (simulate(hardware, request, plan).time_ns / ns).ln())
        });
        misses.collect()
    });
    Ok(Measured {
        model,
        devices,
        calibration_bytes: calibration.iter().map(|trial| trial.bytes).collect(),
        choices,
        turns: unseen,
    })
}

/// Trials like `trials`, that reach about as far as they do and have none of their sizes.
fn calibration(trials: &[Trial]) -> Vec<Trial> {
    let reach = trials
        .iter()
        .map(|it| 4 * it.bytes)
        .fold(CALIBRATION_BYTES[1], u64::max);
    let aside = |mut bytes: u64| {
        while trials.iter().any(|trial| trial.bytes == bytes) {
            bytes += bytes / 13;
        }
        Trial { bytes, ..trials[0] }
    };
    let sizes = CALIBRATION_BYTES.into_iter().filter(|&it| it <= reach);
    sizes.map(aside).collect()
}

fn choices(model: &Model, options: &GroupOptions, collective: Collective) -> Vec<Preferences> {
    let asked = internal::preferences(options.engine, options.algorithm);
    let engines = match asked.engine {
        _ if model.hardware.cards.iter().all(Option::is_none) => vec![Engine::Host],
        Some(engine) => vec![engine],
        None => vec![Engine::Host, Engine::Device],
    };
    let algorithms = match asked.algorithm {
        _ if !collective.reduces() => vec![Algorithm::Hub],
        Some(algorithm) => vec![algorithm],
        None => Algorithm::ALL.into(),
    };
    let forced = engines.into_iter().flat_map(|engine| {
        algorithms.iter().map(move |&algorithm| Preferences {
            engine: Some(engine),
            algorithm: Some(algorithm),
            ..asked
        })
    });
    [asked].into_iter().chain(forced).collect()
}

/// What the group has measured, on the PCIe tree.
fn guess(group: &Group, devices: &[DeviceInfo]) -> Model {
    let machine = internal::machine(group);
    let uplink_names = vec!["a shared link".to_owned(); machine.hardware.uplinks.len()];
    let mut model = Model {
        hardware: machine.hardware.clone(),
        machine,
        buffers: Vec::new(),
        uplink_names,
        hosts: 1,
    };
    // With all cores taken, a fit could not tell how many a software driver's kernel takes.
    for card in model.hardware.cards.iter_mut().flatten() {
        card.kernel_threads = 0.75 * f64::from(model.hardware.host.threads);
    }
    for root in pcie::read(Path::new(pcie::SYSFS), devices) {
        for node in &root.children {
            hang(&mut model, node, None);
        }
    }
    model
}

/// Gives the model the links of `node` and of all behind it. Its devices are ranks.
fn hang(model: &mut Model, node: &pcie::Node, mut behind: Option<u32>) {
    let bytes_per_ns = node.link.map(pcie::Link::bytes_per_ns);
    if let (Kind::Switch, Some(bytes_per_ns)) = (node.kind, bytes_per_ns) {
        (model.hardware.uplinks).push(Uplink {
            bytes_per_ns,
            behind,
        });
        behind = Some(model.uplink_names.len() as u32);
        model.uplink_names.push(format!("switch {}", node.address));
    }
    for &rank in &node.devices {
        if let Some(card) = &mut model.hardware.cards[rank] {
            card.behind = behind.or(card.behind);
        }
    }
    for child in &node.children {
        hang(model, child, behind);
    }
}
