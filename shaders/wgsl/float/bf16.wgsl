// bf16 to and from f32, of which it is the upper half.

fn bf16_widen(words: vec2u) -> vec4u {
    return (words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u);
}

// Rounds to nearest even. Every NaN becomes the canonical one.
fn bf16_narrow(x: vec4u) -> vec2u {
    let rounded = select(x + 0x7fffu + ((x >> vec4(16u)) & vec4(1u)), F32_NAN, f32_is_nan(x));
    return (rounded.xz >> vec2(16u)) | (rounded.yw & vec2(0xffff0000u));
}
