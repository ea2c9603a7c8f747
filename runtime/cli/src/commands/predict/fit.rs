//! Finds the speeds at which the model gives the times that were measured.
//!
//! Each speed gets a factor, by Levenberg-Marquardt on the logarithms. A weak pull towards 1 keeps
//! those that the measurements say nothing of.

use allfold_plan::{Card, Hardware};

/// A factor of e costs as much as missing one time by this share.
const PULL: f64 = 0.06;

/// A simulation has steps and kinks, so its slope is taken over a wide stretch.
const STRETCH: f64 = 0.15;

const MAX_ROUNDS: usize = 20;

type Scale = fn(&mut Hardware, f64);

const SCALES: [Scale; 13] = [
    |it, factor| it.host.call_ns *= factor,
    |it, factor| it.host.thread_bytes_per_ns *= factor,
    |it, factor| it.host.cached_bytes_per_ns *= factor,
    |it, factor| it.host.cache_bytes *= factor,
    |it, factor| it.host.memory_bytes_per_ns *= factor,
    |it, factor| cards(it).for_each(|card| card.submit_ns *= factor),
    |it, factor| cards(it).for_each(|card| card.round_trip_ns *= factor),
    |it, factor| cards(it).for_each(|card| card.bus_bytes_per_ns *= factor),
    |it, factor| cards(it).for_each(|card| card.copy_bytes_per_ns *= factor),
    |it, factor| cards(it).for_each(|card| card.kernel_bytes_per_ns *= factor),
    |it, factor| cards(it).for_each(|card| card.kernel_bus_share *= factor),
    |it, factor| cards(it).for_each(|card| card.kernel_threads *= factor),
    |it, factor| cards(it).for_each(|card| card.dispatch_ns *= factor),
];

/// The logarithm of each factor.
type Point = [f64; SCALES.len()];

fn cards(hardware: &mut Hardware) -> impl Iterator<Item = &mut Card> {
    hardware.cards.iter_mut().flatten()
}

/// The hardware near `guess` for which `misses` are least. Each is the logarithm of a predicted
/// time over a measured one.
pub(super) fn fit(guess: &Hardware, misses: impl Fn(&Hardware) -> Vec<f64>) -> Hardware {
    let at = |point: &Point| {
        let mut hardware = guess.clone();
        for (scale, logarithm) in SCALES.iter().zip(point) {
            scale(&mut hardware, logarithm.exp());
        }
        hardware
    };
    let residuals = |point: &Point| {
        let mut all = misses(&at(point));
        all.extend(point.map(|logarithm| PULL * logarithm));
        all
    };
    let (mut point, mut damping) = (Point::default(), 0.1);
    let mut here = residuals(&point);
    let mut idle_rounds = 0;
    for round in 0..MAX_ROUNDS {
        // A limit that does not bind shows only from one side, so the sides take turns.
        let stretch = [-STRETCH, STRETCH][round % 2];
        let slopes: [Vec<f64>; SCALES.len()] = std::array::from_fn(|index| {
            let mut beside = point;
            beside[index] += stretch;
            let there = residuals(&beside).into_iter().zip(&here);
            there
                .map(|(there, here)| (there - here) / stretch)
                .collect()
        });
        let before = dot(&here, &here);
        for _ in 0..4 {
            let step = solve(&slopes, &here, damping);
            let next = std::array::from_fn(|index| point[index] - step[index].clamp(-1.0, 1.0));
            let there = residuals(&next);
            if dot(&there, &there) < before {
                (point, here, damping) = (next, there, damping / 3.0);
                break;
            }
            damping = f64::min(4.0 * damping, 1.0);
        }
        idle_rounds = if dot(&here, &here) > 0.98 * before {
            idle_rounds + 1
        } else {
            0
        };
        if idle_rounds == 2 {
            break;
        }
    }
    at(&point)
}

/// The damped normal equations. Their matrix is positive definite, so elimination needs no pivots.
fn solve(slopes: &[Vec<f64>; SCALES.len()], residuals: &[f64], damping: f64) -> Point {
    let mut matrix =
        (slopes.each_ref()).map(|row| slopes.each_ref().map(|column| dot(row, column)));
    let mut right = slopes.each_ref().map(|row| dot(row, residuals));
    (0..right.len()).for_each(|index| matrix[index][index] += damping);
    for pivot in 0..right.len() {
        for row in (0..right.len()).filter(|&row| row != pivot) {
            let (factor, above) = (matrix[row][pivot] / matrix[pivot][pivot], matrix[pivot]);
            (matrix[row].iter_mut().zip(above)).for_each(|(entry, above)| *entry -= factor * above);
            right[row] -= factor * right[pivot];
        }
    }
    std::array::from_fn(|index| right[index] / matrix[index][index])
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use allfold_plan::{Algorithm, Engine, Preferences, choose, simulate};

    use super::super::described;
    use super::*;
    use crate::commands::predict::trial::Trial;

    #[test]
    fn times_at_some_sizes_give_those_at_others() {
        let model = described::load("two-x8").unwrap();
        let times_ns = |hardware: &Hardware, sizes: &[u64]| {
            let mut times_ns = Vec::new();
            for &bytes in sizes {
                let request = model.request(Trial {
                    collective: crate::base::collective::Collective::AllReduce,
                    element_type: allfold_plan::DType::F32,
                    root: 0,
                    bytes,
                });
                for (engine, algorithm) in [
                    (Engine::Host, Algorithm::Hub),
                    (Engine::Device, Algorithm::OneShot),
                    (Engine::Device, Algorithm::TwoShot),
                ] {
                    let preferences = Preferences {
                        engine: Some(engine),
                        algorithm: Some(algorithm),
                        chunk_bytes: None,
                    };
                    let plan = choose(&model.machine, &request, preferences);
                    times_ns.push(simulate(hardware, &request, &plan).time_ns);
                }
            }
            times_ns
        };
        let mut truth = model.hardware.clone();
        truth.host.memory_bytes_per_ns *= 0.5;
        for card in cards(&mut truth) {
            card.bus_bytes_per_ns *= 0.4;
            card.round_trip_ns *= 3.0;
        }
        let misses = |hardware: &Hardware, sizes: &[u64]| {
            let pairs = (times_ns(hardware, sizes).into_iter()).zip(times_ns(&truth, sizes));
            Vec::from_iter(pairs.map(|(predicted, measured)| (predicted / measured).ln()))
        };
        let fitted = fit(&model.hardware, |it| {
            misses(it, &[6 << 10, 768 << 10, 12 << 20])
        });
        let others = [64 << 10, 4 << 20, 64 << 20];
        assert!(
            misses(&model.hardware, &others)
                .iter()
                .all(|&miss| miss < -0.5)
        );
        let misses = misses(&fitted, &others);
        assert!(misses.iter().all(|miss| miss.abs() < 0.08), "{misses:?}");
    }
}
