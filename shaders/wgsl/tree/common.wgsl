// What every tree kernel has. The generator adds the constants, the bindings and the arithmetic.

struct Launch {
    // Where the first tile starts in each input.
    start_bytes: vec2u,
    tiles: u32,
    first_output: u32,
    // The high words of a `KeyOrder`.
    flip: u32,
    negative_flip: u32,
    infinity: u32,
    // The index of the first tile's first element.
    first_index: u32,
}

// Zero, but no compiler can know it. See `fenced` in float/f32.wgsl.
var<private> opaque_zero: u32;

// A vector holds neighbouring subtrees. These give the left and right children of the parents
// of those in `a` and `b`, and cost nothing on a card, whose registers are scalars.
fn lefts(a: vec4u, b: vec4u) -> vec4u {
    if PARTIAL_BYTES == 4u {
        return vec4(a.xz, b.xz);
    }
    return select(a, vec4(a.xy, b.xy), PARTIAL_BYTES == 8u);
}

fn rights(a: vec4u, b: vec4u) -> vec4u {
    if PARTIAL_BYTES == 4u {
        return vec4(a.yw, b.yw);
    }
    return select(b, vec4(a.zw, b.zw), PARTIAL_BYTES == 8u);
}

// The 16 bytes from `start_bytes`, which lies in `a`. Loading words one by one would be simpler,
// but takes a card four times the requests.
fn realigned(a: vec4u, b: vec4u, start_bytes: u32) -> vec4u {
    let two_words = (start_bytes & 8u) != 0u;
    let one_word = (start_bytes & 4u) != 0u;
    let near = select(a, vec4(a.zw, b.xy), two_words);
    if ELEMENT_BITS == 64u {
        return near;
    }
    let far = select(b.xy, b.zw, two_words);
    let low = select(near, vec4(near.yzw, far.x), one_word);
    if ELEMENT_BITS == 32u {
        return low;
    }
    let high = vec4(low.yzw, select(far.x, far.y, one_word));
    let bits = vec4(8u * (start_bytes & 3u));
    // Two shifts, because one of 32 bits would shift by nothing.
    return (low >> bits) | ((high << vec4(1u)) << (31u - bits));
}

// The launch's vector `at`, as an index into each input.
fn located(at: u32) -> vec2u {
    return launch.start_bytes / 16u + at;
}
