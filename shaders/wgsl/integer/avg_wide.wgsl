// Averages of 32- and 64-bit integers. A vector holds two 64-bit sums, or one of 128 bits.

fn is_negative(high_word: u32) -> bool {
    return SIGNED & (high_word >= 0x80000000u);
}

fn extension(high_word: u32) -> u32 {
    return select(0u, 0xffffffffu, is_negative(high_word));
}

fn int32_widen(words: vec2u) -> vec4u {
    return vec4(words.x, extension(words.x), words.y, extension(words.y));
}

fn int64_widen(words: vec2u) -> vec4u {
    return vec4(words, vec2(extension(words.y)));
}

fn sum128_add(a: vec4u, b: vec4u) -> vec4u {
    let low = u64_add(a.xy, b.xy);
    return vec4(low, u64_add(u64_add(a.zw, b.zw), U64(u32(u64_less(low, a.xy)), 0u)));
}

// Truncates toward zero. The sum of at most 1,024 elements fits in its three low words.
fn int64_average(sum: vec4u) -> vec2u {
    let negative = is_negative(sum.w);
    let top = select(sum.z, ~sum.z + u32(u64_is_zero(sum.xy)), negative);
    return u64_negate_if(u96_divide(top, u64_negate_if(sum.xy, negative)).xy, negative);
}

fn int32_average_one(sum: U64) -> u32 {
    let negative = is_negative(sum.y);
    return u64_negate_if(u96_divide(0u, u64_negate_if(sum, negative)).xy, negative).x;
}

fn int32_average(sums: vec4u) -> vec2u {
    return vec2(int32_average_one(sums.xy), int32_average_one(sums.zw));
}
