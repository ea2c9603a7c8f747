//! `predict --verify`: sets this machine's predictions, and `auto`'s choices, beside measurements.

use serde::Serialize;

use super::measured::Measured;
use super::timing::Turns;
use super::trial::Trial;
use crate::base::error::Result;
use crate::base::size;
use crate::terminal::say;

/// From this size a prediction should be off by no more than this share.
const JUDGED_BYTES: u64 = 1 << 20;
const ERROR_TARGET: f64 = 0.25;

/// At any size, `auto` should take no more than this share longer than the best forced choice.
const AUTO_TARGET: f64 = 0.15;

#[derive(Debug, Serialize)]
pub(super) struct Comparison {
    bytes: u64,
    /// What the options choose.
    auto: Timed,
    forced: Vec<Timed>,
    /// The position among them of the one that `auto` loses most to, and its time over that one's.
    best: usize,
    auto_over_best: f64,
}

#[derive(Debug, Serialize)]
struct Timed {
    engine: String,
    algorithm: Option<String>,
    measured_us: f64,
    predicted_us: f64,
    rounds_us: Vec<f64>,
}

impl Timed {
    fn error(&self) -> f64 {
        self.predicted_us / self.measured_us - 1.0
    }

    fn name(&self) -> String {
        let algorithm = self.algorithm.as_deref().unwrap_or("copies");
        format!("{algorithm}, {}", self.engine)
    }
}

pub(super) fn compare(measured: &Measured, trials: &[Trial]) -> Vec<Comparison> {
    let model = &measured.model;
    let comparison = |(&trial, turns): (&Trial, &Vec<Turns>)| {
        let request = model.request(trial);
        let mut timed = measured.choices.iter().zip(turns).map(|(&choice, turns)| {
            let row = model.row(trial, &request, choice);
            Timed {
                engine: row.engine,
                algorithm: row.algorithm,
                measured_us: turns.typical() / 1e3,
                predicted_us: row.time_us,
                rounds_us: turns.0.iter().map(|ns| ns / 1e3).collect(),
            }
        });
        let losses = turns[1..].iter().map(|forced| turns[0].over(forced));
        let worst = losses.enumerate().max_by(|a, b| a.1.total_cmp(&b.1));
        let (best, auto_over_best) = worst.expect("there is a forced choice");
        Comparison {
            bytes: trial.size_and_bus_factor(model.ranks()).0,
            auto: timed.next().expect("it comes first"),
            forced: timed.collect(),
            best,
            auto_over_best,
        }
    };
    trials.iter().zip(&measured.turns).map(comparison).collect()
}

pub(super) fn show(comparisons: &[Comparison]) -> Result<()> {
    say!("#\n#     size  choice            measured (us)  predicted (us)    error")?;
    let mut judged = Vec::new();
    for Comparison { bytes, forced, .. } in comparisons {
        for timed in forced {
            let (size, name, error) = (size::text(*bytes), timed.name(), timed.error());
            say!(
                "{size:>10}  {name:<17} {:>13.1} {:>15.1} {:>+7.0}%",
                timed.measured_us,
                timed.predicted_us,
                100.0 * error
            )?;
            judged.extend((*bytes >= JUDGED_BYTES).then(|| (error, format!("{size}, {name}"))));
        }
    }
    say!(
        "#\n#     size  auto chooses       time (us)  best forced        time (us)  auto over it"
    )?;
    let mut losses = Vec::new();
    for it in comparisons {
        let (size, best, loss) = (size::text(it.bytes), &it.forced[it.best], it.auto_over_best);
        say!(
            "{size:>10}  {:<17} {:>10.1}  {:<17} {:>10.1} {loss:>13.2}",
            it.auto.name(),
            it.auto.measured_us,
            best.name(),
            best.measured_us
        )?;
        losses.push(((loss - 1.0).max(0.0), size));
    }
    say!("#")?;
    let from = size::text(JUDGED_BYTES);
    verdict(
        &format!("Predictions from {from} up"),
        ERROR_TARGET,
        &judged,
    )?;
    verdict("auto beside the best forced choice", AUTO_TARGET, &losses)
}

/// One line on how many of `errors`, each with its place, are within `target`.
fn verdict(title: &str, target: f64, errors: &[(f64, String)]) -> Result<()> {
    let worst = errors.iter().max_by(|a, b| a.0.abs().total_cmp(&b.0.abs()));
    let Some((worst, place)) = worst else {
        return Ok(());
    };
    say!(
        "# {title}: {} of {} within {:.0}%; the worst is {:+.0}%, at {place}",
        errors.iter().filter(|it| it.0.abs() <= target).count(),
        errors.len(),
        100.0 * target,
        100.0 * worst
    )
}
