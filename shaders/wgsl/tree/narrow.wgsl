// The leaves of elements of up to 32 bits. A vector `x` of them makes one or several vectors of
// partial results; each function gives the one numbered `part`, whose first leaf has `index`.

const SPARE_BITS = vec4(32u - ELEMENT_BITS);

fn half_of(x: vec4u, half: u32) -> vec2u {
    return select(x.xy, x.zw, (half & 1u) == 1u);
}

// Four elements, each at the top of a word. That also widens bf16.
fn top_leaves(x: vec4u, part: u32, index: u32) -> vec4u {
    if ELEMENT_BITS == 8u {
        return (vec4(x[part]) << vec4(24u, 16u, 8u, 0u)) & vec4(0xff000000u);
    }
    if ELEMENT_BITS == 16u {
        return (half_of(x, part).xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u);
    }
    return x;
}

fn unsigned_leaves(x: vec4u, part: u32, index: u32) -> vec4u {
    return top_leaves(x, part, index) >> SPARE_BITS;
}

fn key_leaves(x: vec4u, part: u32, index: u32) -> vec4u {
    let top = top_leaves(x, part, index);
    let negative = bitcast<vec4u>(bitcast<vec4i>(top) >> vec4(31u));
    let key = top ^ (negative & vec4(launch.negative_flip)) ^ vec4(launch.flip);
    return select(key, vec4(0u), (top & vec4(0x7fffffffu)) > vec4(launch.infinity));
}

fn indexed_key_leaves(x: vec4u, part: u32, index: u32) -> vec4u {
    let keys = half_of(key_leaves(x, part / 2u, index), part);
    return vec4(index, keys.x, index + 1u, keys.y);
}

fn biased_leaves(x: vec4u, part: u32, index: u32) -> vec4u {
    let values = half_of((top_leaves(x, part / 2u, index) ^ vec4(launch.flip)) >> SPARE_BITS, part);
    return vec4(values.x, 0u, values.y, 0u);
}
