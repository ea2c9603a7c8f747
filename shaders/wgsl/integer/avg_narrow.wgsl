// Averages of 8- and 16-bit integers. A vector holds four 32-bit sums.

// Extends the elements that lie at the top of each word.
fn extend_from_top(x: vec4u) -> vec4u {
    const SHIFT = vec4(32u - ELEMENT_BITS);
    return select(x >> SHIFT, bitcast<vec4u>(bitcast<vec4i>(x) >> SHIFT), SIGNED);
}

fn int8_widen(word: u32) -> vec4u {
    return extend_from_top(vec4(word) << vec4(24u, 16u, 8u, 0u));
}

fn int16_widen(words: vec2u) -> vec4u {
    return extend_from_top(words.xxyy << vec4(16u, 0u, 16u, 0u));
}

fn sum32_add(a: vec4u, b: vec4u) -> vec4u {
    return a + b;
}

// Divides magnitudes, because GLSL leaves the rounding of a negative quotient open.
fn sum32_divide(sum: vec4u) -> vec4u {
    let negative = vec4(SIGNED) & (sum >= vec4(0x80000000u));
    let quotient = select(sum, 0u - sum, negative) / RANKS;
    return select(quotient, 0u - quotient, negative);
}

fn int8_average(sum: vec4u) -> u32 {
    let bytes = (sum32_divide(sum) & vec4(0xffu)) << vec4(0u, 8u, 16u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

fn int16_average(sum: vec4u) -> vec2u {
    let halves = sum32_divide(sum);
    return (halves.xz & vec2(0xffffu)) | (halves.yw << vec2(16u));
}
