//! Data-parallel training that goes on after a process is lost.
//!
//! Each process is given a list of `PROCESS:STEP`, and crashes at the step that stands beside its
//! number. You can also kill one yourself.
//!
//! ```sh
//! cargo build --release --example survive
//! allfold launch -n 4 --keep-going -- target/release/examples/survive 2:50 0:120
//! ```

mod noise;

use allfold::{ErrorKind, Group, Op, Rank, Result};

const FEATURES: usize = 16;
const BATCH: usize = 48;
const STEPS: usize = 200;
const RATE: f32 = 0.2;

/// The weights after some steps.
#[derive(Clone, Copy, Default)]
struct Model {
    steps: usize,
    weights: [f32; FEATURES],
}

/// The weight that the made-up data calls for.
fn truth(feature: usize) -> f32 {
    feature as f32 - 8.0
}

/// One step of least squares, and one collective. However many ranks there are, they share one batch.
fn step(rank: &Rank, mut model: Model) -> Result<Model> {
    let mut gradient = [0f32; FEATURES];
    for sample in (rank.index()..BATCH).step_by(rank.size()) {
        let x = |i| noise::bits(model.steps * BATCH + sample, i) as i32 as f32 / i32::MAX as f32;
        let terms = (0..FEATURES).map(|i| (model.weights[i] - truth(i)) * x(i));
        let error = terms.sum::<f32>() / BATCH as f32;
        (0..FEATURES).for_each(|i| gradient[i] += error * x(i));
    }
    let gradient = rank.upload(&gradient)?;
    rank.all_reduce(&gradient, Op::Sum)?;
    for (weight, slope) in model.weights.iter_mut().zip(gradient.to_vec()?) {
        *weight -= RATE * slope;
    }
    model.steps += 1;
    Ok(model)
}

/// Trains to the end. `recent` has the model before and after the latest step.
fn train(rank: &Rank, recent: &mut [Model; 2], process: usize) -> Result<()> {
    while recent[1].steps < STEPS {
        if std::env::args().any(|it| it == format!("{process}:{}", recent[1].steps)) {
            std::process::abort();
        }
        *recent = [recent[1], step(rank, recent[1])?];
    }
    // No process leaves while another may yet need it to repeat the last step.
    rank.barrier().map(drop)
}

fn main() -> Result<()> {
    let mut group = Group::builder().ranks(1).build()?;
    let process = group.ranks()[0].index();
    let (mut recent, mut first_step) = ([Model::default(); 2], 0);
    while let Err(error) = train(&group.ranks()[0], &mut recent, process) {
        if error.kind() != ErrorKind::RankLost {
            return Err(error);
        }
        let survivors = group.shrink()?;
        // The step that was under way may have completed here and not elsewhere. No process gets
        // further ahead than that, since a step needs all of them.
        first_step = STEPS.min(first_step + survivors.completed as usize);
        recent = [recent[usize::from(recent[1].steps == first_step)]; 2];
        group = survivors.group;
        let size = group.size();
        println!("process {process}: {size} go on from step {first_step}, since {error}");
    }

    let weights = recent[1].weights;
    let is_near = |i: usize| (weights[i] - truth(i)).abs() < 1e-3;
    assert!((0..FEATURES).all(is_near), "it has not learnt: {weights:?}");
    println!("process {process}: the weights are {weights:?}");
    Ok(())
}
