// Unsigned 64-bit arithmetic on pairs of words, the low word first as in memory.

alias U64 = vec2u;

fn u64_is_zero(a: U64) -> bool {
    return (a.x | a.y) == 0u;
}

fn u64_less(a: U64, b: U64) -> bool {
    return select(a.y, a.x, a.y == b.y) < select(b.y, b.x, a.y == b.y);
}

fn u64_add(a: U64, b: U64) -> U64 {
    let low = a.x + b.x;
    return U64(low, a.y + b.y + u32(low < a.x));
}

fn u64_negate_if(a: U64, negate: bool) -> U64 {
    return select(a, U64(0u - a.x, ~a.y + u32(a.x == 0u)), negate);
}

// The whole product of two words.
fn u64_product(a: u32, b: u32) -> U64 {
    let a_low = a & 0xffffu;
    let b_low = b & 0xffffu;
    let a_high = a >> 16u;
    let b_high = b >> 16u;
    let first = a_high * b_low + ((a_low * b_low) >> 16u);
    let second = a_low * b_high + (first & 0xffffu);
    return U64(a * b, a_high * b_high + (first >> 16u) + (second >> 16u));
}

// `count` is below 64.
fn u64_shift_left(a: U64, count: u32) -> U64 {
    let bits = count & 31u;
    let low = a.x << bits;
    let high = (a.y << bits) | ((a.x >> 1u) >> (31u - bits));
    return select(U64(low, high), U64(0u, low), count >= 32u);
}

// Shifts by any count, and sets bit 0 if a set bit fell off, so that rounding still sees it.
fn u64_shift_right_sticky(a: U64, count: u32) -> U64 {
    let bits = min(count, 63u) & 31u;
    let fallen = (a << vec2(1u)) << vec2(31u - bits);
    let high = a.y >> bits;
    let near = U64((a.x >> bits) | fallen.y | u32(fallen.x != 0u), high);
    let far = U64(high | u32((fallen.y | a.x) != 0u), 0u);
    return select(near, far, count >= 32u);
}

// Zero counts as one, giving 63.
fn u64_leading_zeros(a: U64) -> u32 {
    let short = a.y == 0u;
    return select(31u, 63u, short) - firstLeadingBit(select(a.y, a.x, short) | 1u);
}

// Divides the 96 bits `top:a` by `RANKS`. Gives the low 64 bits of the quotient in `xy` and the
// remainder in `z`. Digits have 16 bits, so a remainder and the next digit fit in a word.
fn u96_divide(top: u32, a: U64) -> vec3u {
    let n3 = ((top % RANKS) << 16u) | (a.y >> 16u);
    let n2 = ((n3 % RANKS) << 16u) | (a.y & 0xffffu);
    let n1 = ((n2 % RANKS) << 16u) | (a.x >> 16u);
    let n0 = ((n1 % RANKS) << 16u) | (a.x & 0xffffu);
    let digits = vec4(n0, n1, n2, n3) / RANKS;
    return vec3(digits.xz | (digits.yw << vec2(16u)), n0 % RANKS);
}
