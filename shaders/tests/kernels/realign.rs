//! The realign kernel copies exactly the bytes of its range.

use allfold_shaders::{REALIGN_SOURCE, REALIGN_WORKGROUP_WORDS};

use crate::gpu;
use crate::inputs::Random;

#[test]
fn realign_copies_between_all_phases_and_keeps_the_neighbours() {
    let mut random = Random::new("realign");
    let mut noise = |bytes: usize| -> Vec<u8> { (0..bytes).map(|_| random.bits() as u8).collect() };
    let workgroup_bytes = 4 * REALIGN_WORKGROUP_WORDS as usize;
    for gpu in gpu::all().iter() {
        let pipeline = gpu.compile(REALIGN_SOURCE);
        for (from, to) in (0..4).flat_map(|from| (0..4).map(move |to| (from, to))) {
            for bytes in (1..=9).chain([workgroup_bytes, 3 * workgroup_bytes + 2]) {
                let source = noise(4 + (from + bytes).next_multiple_of(4) + 8);
                let before = noise((to + bytes).next_multiple_of(4));
                let mut expected = before.clone();
                expected[to..][..bytes].copy_from_slice(&source[4 + from..][..bytes]);

                let phases = [from, to, (to + bytes) % 4, 0].map(|phase| phase as u32);
                let bindings = [&before[..], &source, bytemuck::cast_slice(&phases)];
                let after = gpu.run(
                    &pipeline,
                    &bindings,
                    before.len().div_ceil(workgroup_bytes) as u32,
                );
                assert_eq!(
                    after, expected,
                    "{}: {bytes} bytes from phase {from} to {to}",
                    gpu.name
                );
            }
        }
    }
}
