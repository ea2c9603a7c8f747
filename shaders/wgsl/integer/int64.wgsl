// Integers of 64 bits. A vector holds two.

fn int64_add(a: vec4u, b: vec4u) -> vec4u {
    return vec4(u64_add(a.xy, b.xy), u64_add(a.zw, b.zw));
}

fn int64_multiply_one(a: U64, b: U64) -> U64 {
    return u64_product(a.x, b.x) + U64(0u, a.x * b.y + a.y * b.x);
}

fn int64_multiply(a: vec4u, b: vec4u) -> vec4u {
    return vec4(int64_multiply_one(a.xy, b.xy), int64_multiply_one(a.zw, b.zw));
}

fn int64_less(a: vec4u, b: vec4u) -> vec4<bool> {
    // Flipping the sign bits makes signed values order as unsigned ones.
    const FLIP = U64(0u, u32(SIGNED) << 31u);
    return vec2(u64_less(a.xy ^ FLIP, b.xy ^ FLIP), u64_less(a.zw ^ FLIP, b.zw ^ FLIP)).xxyy;
}

fn int64_min(a: vec4u, b: vec4u) -> vec4u {
    return select(a, b, int64_less(b, a));
}

fn int64_max(a: vec4u, b: vec4u) -> vec4u {
    return select(a, b, int64_less(a, b));
}
