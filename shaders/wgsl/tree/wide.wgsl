// The leaves of 64-bit elements, as in narrow.wgsl.

fn key_of(x: U64) -> U64 {
    // Below its top bit, a mask's bits are all alike.
    let negative = select(0u, launch.negative_flip, x.y >= 0x80000000u);
    let high = negative ^ launch.flip;
    let key = x ^ U64(0u - (high & 1u), high);
    return select(key, U64(0u), ((x.y & 0x7fffffffu) | u32(x.x != 0u)) > launch.infinity);
}

fn key_leaves(x: vec4u, part: u32, index: u32) -> vec4u {
    return vec4(key_of(x.xy), key_of(x.zw));
}

fn indexed_key_leaves(x: vec4u, part: u32, index: u32) -> vec4u {
    return vec4(index, 0u, key_of(select(x.xy, x.zw, part == 1u)));
}

fn biased_leaves(x: vec4u, part: u32, index: u32) -> vec4u {
    return vec4(select(x.xy, x.zw, part == 1u) ^ U64(0u, launch.flip), 0u, 0u);
}
