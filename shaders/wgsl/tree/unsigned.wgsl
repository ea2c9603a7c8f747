// What integer/int64.wgsl lacks of unsigned arithmetic on 32 and 128 bits.

fn int32_add(a: vec4u, b: vec4u) -> vec4u {
    return a + b;
}

fn int32_multiply(a: vec4u, b: vec4u) -> vec4u {
    return a * b;
}

fn int128_add(a: vec4u, b: vec4u) -> vec4u {
    let low = u64_add(a.xy, b.xy);
    return vec4(low, u64_add(u64_add(a.zw, b.zw), U64(u32(u64_less(low, a.xy)), 0u)));
}

fn int128_min(a: vec4u, b: vec4u) -> vec4u {
    let tied = all(a.zw == b.zw);
    return select(a, b, u64_less(select(b.zw, b.xy, tied), select(a.zw, a.xy, tied)));
}
