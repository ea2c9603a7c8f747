// bf16 to and from f32, of which it is the upper half.

fn bf16_widen(words: vec2u) -> vec4u {
    return (words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u);
}

// Rounds to nearest even. A NaN must be the canonical one.
fn bf16_round(x: vec4u) -> vec2u {
    let rounded = x + 0x7fffu + ((x >> vec4(16u)) & vec4(1u));
    return (rounded.xz >> vec2(16u)) | (rounded.yw & vec2(0xffff0000u));
}

// Every NaN becomes the canonical one.
fn bf16_narrow(x: vec4u) -> vec2u {
    return bf16_round(f32_canonical(x));
}
