// Stands for one layer's work on a rank. Values stay small integers, so that every sum is exact,
// and a prime modulus carries a mistake in any round through to the last.

override rank: u32;

@group(0) @binding(0) var<storage, read_write> x: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < arrayLength(&x) {
        x[id.x] = f32((u32(x[id.x]) * 5u + id.x + rank) % 1031u);
    }
}
