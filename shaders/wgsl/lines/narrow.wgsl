// Values of 32 bits.

alias Value = u32;

const HALVES = vec4(0x3f000000u, 0u, 0x3f000000u, 0u);

fn from_words(words: vec2u) -> Value {
    return words.x;
}

fn top_word(x: Value) -> u32 {
    return x;
}

fn less(a: Value, b: Value) -> bool {
    return a < b;
}

// In the order of a minimum. The masks are the high words of a `KeyOrder`.
fn key(x: Value, is_reversed: bool) -> Value {
    let flip = select(0u, KEY_NEGATIVE_FLIP, x >= 0x80000000u) ^ select(KEY_FLIP, ~KEY_FLIP, is_reversed);
    return select(x ^ flip, 0u, (x & 0x7fffffffu) > KEY_INFINITY);
}

// Times 2 to the integer in the lowest bits of `power`.
fn scaled(x: Value, power: Value) -> Value {
    return x + (power << 23u);
}

// Native arithmetic on f32 is exact while its operands are zero or large enough. This has the least
// `f32_size` that a block has met among the terms of sums, among factors, and among variances.
var<private> least_sizes: vec3u;

const TERM = 0u;
const FACTOR = 1u;
const VARIANCE = 2u;

fn quick_watch(x: Value, kind: u32) {
    least_sizes = min(least_sizes, select(vec3(0xffffffffu), vec3(x + x - 1u), vec3(0u, 1u, 2u) == vec3(kind)));
}

// From 2^-103 on, no sum is subnormal. Nor is a product of two factors from 2^-40, or a variance
// from 2^-82, times shares that come to at least 2^-40.
fn is_doubtful() -> bool {
    return any(least_sizes < (vec3(24u, 87u, 45u) << vec3(24u)) - 1u);
}

fn forget_doubts() {
    least_sizes = vec3(0xffffffffu);
}
