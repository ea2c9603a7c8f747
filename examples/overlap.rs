//! Records a trace worth looking at: steps of a made-up backward pass, in which each layer's
//! gradient is averaged while the next layer computes, and one rank is slow to load a batch.
//!
//! ```sh
//! ALLFOLD_TRACE=overlap.json.gz cargo run --release --example overlap
//! ```

mod shader;

use std::time::Duration;

use allfold::wgpu30::{BufferExt, RankExt};
use allfold::{Buffer, Group, Memory, Op, Rank, Result};

use self::shader::Shader;

const RANKS: usize = 4;
const STEPS: usize = 10;
const LAYERS: usize = 4;
/// Of the kernel, for each layer.
const PASSES: usize = 3;
const WEIGHTS: usize = 1 << 19;

/// Stands for a part of a layer's backward pass. Its result is the value that was there, doubled.
const BACKWARD: &str = "
    @group(0) @binding(0) var<storage, read_write> gradient: array<vec4<f32>>;

    @compute @workgroup_size(64)
    fn main(@builtin(global_invocation_id) id: vec3<u32>) {
        gradient[id.x] *= 2.0;
    }";

fn main() -> Result<()> {
    let group = Group::builder()
        .ranks(RANKS)
        .memory(Memory::Discrete)
        .build()?;
    let results = group.run(|rank| {
        let gradients = rank.upload(&vec![rank.index() as f32; LAYERS * WEIGHTS])?;
        let shader = Shader::new(rank.device()?, BACKWARD, "main", &[]);
        rank.barrier()?;
        for step in 0..STEPS {
            let _step = rank.scope("step");
            load_batch(rank, step);
            let mut averages = Vec::new();
            for layer in (0..LAYERS).rev() {
                let gradient = gradients.slice(layer * WEIGHTS..(layer + 1) * WEIGHTS)?;
                backward(rank, &shader, layer, &gradient)?;
                averages.push(
                    rank.start()
                        .key(format!("layer {layer}"))
                        .all_reduce(&gradient, Op::Avg)?,
                );
            }
            for average in averages {
                average.wait()?;
            }
        }
        gradients.to_vec()
    })?;
    let expected = (group.size() - 1) as f32 / 2.0 * (1 << (STEPS * PASSES)) as f32;
    assert!(results.iter().flatten().all(|&value| value == expected));
    println!("{STEPS} steps left {expected} in every gradient");
    Ok(())
}

fn load_batch(rank: &Rank, step: usize) {
    let _scope = rank.scope("load batch");
    let is_slow = (rank.index(), step) == (2, 6);
    std::thread::sleep(Duration::from_millis(if is_slow { 200 } else { 1 }));
}

fn backward(rank: &Rank, shader: &Shader, layer: usize, gradient: &Buffer<f32>) -> Result<()> {
    let mut encoder = rank.device()?.create_command_encoder(&Default::default());
    let binding = gradient.binding()?;
    rank.device_scope(&format!("backward {layer}"), &mut encoder, |encoder| {
        (0..PASSES).for_each(|_| shader.dispatch(encoder, WEIGHTS / 4, [binding.clone()]));
    })?;
    rank.queue()?.submit([encoder.finish()]);
    Ok(())
}
