// The entry point of every fold. The generator adds the constants, the bindings and `fold_unit`.

// Zero, but no compiler can know it. See `fenced` in float/f32.wgsl.
var<private> opaque_zero: u32;

@compute @workgroup_size(WORKGROUP_UNITS)
fn main(
    @builtin(global_invocation_id) invocation: vec3u,
    @builtin(workgroup_id) workgroup: vec3u,
) {
    opaque_zero = workgroup.z;
    if invocation.x < arrayLength(&output) / OUTPUT_VECTORS {
        fold_unit(invocation.x);
    }
}
