// f64 as its bits, in integer code, since many devices have none. A vector holds two values.

// These three are high words.
const F64_SIGN = 0x80000000u;
const F64_INFINITY = 0x7ff00000u;
const F64_HIDDEN_BIT = 0x00100000u;

const F64_NAN = U64(0u, 0x7ff80000u);

fn f64_magnitude(x: U64) -> U64 {
    return U64(x.x, x.y & ~F64_SIGN);
}

fn f64_is_nan(x: U64) -> bool {
    return ((x.y & ~F64_SIGN) | u32(x.x != 0u)) > F64_INFINITY;
}

// Subnormals have exponent 1 and no hidden bit.
fn f64_exponent(x: U64) -> u32 {
    return max((x.y & F64_INFINITY) >> 20u, 1u);
}

fn f64_significand(x: U64) -> U64 {
    let hidden = select(F64_HIDDEN_BIT, 0u, (x.y & F64_INFINITY) == 0u);
    return U64(x.x, (x.y & (F64_HIDDEN_BIT - 1u)) | hidden);
}

// Rounds to nearest even. `exponent` is at least 1, and bit 62 leads the significand unless the
// result is subnormal.
fn f64_round(sign: u32, exponent: u32, significand: U64) -> U64 {
    let biased = u64_add(significand, U64(0x1ffu + ((significand.x >> 10u) & 1u), 0u));
    // Adding lets the hidden bit, and a carry out of the fraction, raise the exponent.
    let high = ((exponent - 1u) << 20u) + (biased.y >> 10u);
    let finite = U64((biased.x >> 10u) | (biased.y << 22u), sign | high);
    return select(finite, U64(0u, sign | F64_INFINITY), exponent >= 2047u);
}

// As `f64_round`, for any exponent.
fn f64_round_underflowing(sign: u32, exponent: i32, significand: U64) -> U64 {
    let allowed = max(exponent, 1);
    return f64_round(sign, u32(allowed), u64_shift_right_sticky(significand, u32(allowed - exponent)));
}

// Unsigned integers that order as the floats do, with -0 below +0.
fn f64_key(x: U64) -> U64 {
    return select(x ^ U64(0u, F64_SIGN), ~x, x.y >= F64_SIGN);
}

fn f64_extreme(a: U64, b: U64, greatest: bool) -> U64 {
    let chosen = select(a, b, u64_less(f64_key(a), f64_key(b)) == greatest);
    return select(chosen, F64_NAN, f64_is_nan(a) | f64_is_nan(b));
}

fn f64_min(a: vec4u, b: vec4u) -> vec4u {
    return vec4(f64_extreme(a.xy, b.xy, false), f64_extreme(a.zw, b.zw, false));
}

fn f64_max(a: vec4u, b: vec4u) -> vec4u {
    return vec4(f64_extreme(a.xy, b.xy, true), f64_extreme(a.zw, b.zw, true));
}

fn f64_canonical(x: vec4u) -> vec4u {
    return vec4(select(x.xy, F64_NAN, f64_is_nan(x.xy)), select(x.zw, F64_NAN, f64_is_nan(x.zw)));
}
