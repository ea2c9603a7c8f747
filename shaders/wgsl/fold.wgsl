// The entry point of every fold. The generator adds the constants, the bindings and `fold_units`.

// Zero, but no compiler can know it. See `fenced` in float/f32.wgsl.
var<private> opaque_zero: u32;

// The distance between the units of one invocation. Eight neighbouring invocations then touch 128
// adjacent bytes at each step, which a card coalesces, and a software driver still walks memory in
// order.
const UNIT_STRIDE = 8u;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(
    @builtin(global_invocation_id) invocation: vec3u,
    @builtin(workgroup_id) workgroup: vec3u,
) {
    opaque_zero = workgroup.z;
    let column = invocation.x % UNIT_STRIDE;
    let first = (invocation.x - column) * INVOCATION_UNITS + column;
    fold_units(first, arrayLength(&output) / OUTPUT_VECTORS);
}
