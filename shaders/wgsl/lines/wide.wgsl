// Values of 64 bits, with the functions of narrow.wgsl. None has native arithmetic.

alias Value = U64;

const HALVES = vec4(0u, 0x3fe00000u, 0u, 0x3fe00000u);

fn from_words(words: vec2u) -> Value {
    return words;
}

fn top_word(x: Value) -> u32 {
    return x.y;
}

fn less(a: Value, b: Value) -> bool {
    return u64_less(a, b);
}

fn key(x: Value, is_reversed: bool) -> Value {
    // Below its top bit, a mask's bits are all alike.
    let flip = select(0u, KEY_NEGATIVE_FLIP, x.y >= 0x80000000u) ^ select(KEY_FLIP, ~KEY_FLIP, is_reversed);
    let is_nan = ((x.y & 0x7fffffffu) | u32(x.x != 0u)) > KEY_INFINITY;
    return select(x ^ U64(0u - (flip & 1u), flip), U64(), is_nan);
}

fn scaled(x: Value, power: Value) -> Value {
    return U64(x.x, x.y + (power.x << 20u));
}

const TERM = 0u;
const FACTOR = 1u;
const VARIANCE = 2u;

fn is_doubtful() -> bool {
    return false;
}

fn forget_doubts() {}

fn i64_from_i32(x: u32) -> U64 {
    return U64(x, 0u - (x >> 31u));
}

// Rounds to nearest even.
fn f64_from_integer(x: U64, is_signed: bool) -> U64 {
    let sign = select(0u, x.y & F64_SIGN, is_signed);
    let magnitude = u64_negate_if(x, sign != 0u);
    let zeros = u64_leading_zeros(magnitude);
    let significand = u64_shift_right_sticky(u64_shift_left(magnitude, zeros), 1u);
    return select(f64_round(sign, 1086u - zeros, significand), U64(), u64_is_zero(x));
}

fn f64_from_f32(x: u32) -> U64 {
    let magnitude = x & 0x7fffffffu;
    let rebias = select(896u << 20u, 1792u << 20u, magnitude >= 0x7f800000u);
    var wide = U64(magnitude << 29u, (magnitude >> 3u) + rebias);
    if magnitude < 0x800000u {
        wide = f64_from_integer(U64(magnitude, 0u), false) - U64(0u, select(149u << 20u, 0u, magnitude == 0u));
    }
    return wide | U64(0u, x & F64_SIGN);
}
