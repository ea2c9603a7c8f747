// Four f32 values as their bits. They stay integers between operations, because drivers assume
// that a float is never NaN, subnormal or a negative zero.

const F32_SIGN = vec4(0x80000000u);
const F32_INFINITY = vec4(0x7f800000u);
const F32_NAN = vec4(0x7fc00000u);
const F32_HIDDEN_BIT = vec4(0x00800000u);
const F32_FRACTION_BITS = vec4(23u);

// Hides where a value came from, so that no driver can fuse or reassociate across it.
fn fenced(x: vec4f) -> vec4u {
    return bitcast<vec4u>(x) ^ vec4(opaque_zero);
}

// Exact unless an operand or the result is subnormal.
fn f32_add_native(a: vec4u, b: vec4u) -> vec4u {
    return fenced(bitcast<vec4f>(a) + bitcast<vec4f>(b));
}

// Likewise.
fn f32_multiply_native(a: vec4u, b: vec4u) -> vec4u {
    return fenced(bitcast<vec4f>(a) * bitcast<vec4f>(b));
}

fn f32_magnitude(x: vec4u) -> vec4u {
    return x & ~F32_SIGN;
}

fn f32_is_nan(x: vec4u) -> vec4<bool> {
    return f32_magnitude(x) > F32_INFINITY;
}

fn f32_canonical(x: vec4u) -> vec4u {
    return select(x, F32_NAN, f32_is_nan(x));
}

// Signed integers that order as the floats do, with -0 below +0.
fn f32_key(x: vec4u) -> vec4i {
    return bitcast<vec4i>(select(x, x ^ ~F32_SIGN, x >= F32_SIGN));
}

fn f32_min(a: vec4u, b: vec4u) -> vec4u {
    return select(select(a, b, f32_key(b) < f32_key(a)), F32_NAN, f32_is_nan(a) | f32_is_nan(b));
}

fn f32_max(a: vec4u, b: vec4u) -> vec4u {
    return select(select(a, b, f32_key(a) < f32_key(b)), F32_NAN, f32_is_nan(a) | f32_is_nan(b));
}

// The magnitude nearest to `significand` * 2^(`exponent` - 152), ties to even. The significand is
// below 2^27, and at least 2^25 unless `exponent` is at most 1. `inexact` says that bits below it
// were set.
fn f32_round(exponent: vec4i, significand: vec4u, inexact: vec4<bool>) -> vec4u {
    let carry = significand >> vec4(26u);
    let wanted = exponent + vec4i(carry);
    let allowed = max(wanted, vec4(1));
    let shift = min(2u + carry + vec4u(allowed - wanted), vec4(31u));
    let sticky = significand | vec4u(inexact);
    let bias = (vec4(0x7fffffffu) >> (32u - shift)) + ((sticky >> shift) & vec4(1u));
    // Adding lets the hidden bit, and a carry out of the fraction, raise the exponent.
    let bits = (vec4u(allowed - 1) << F32_FRACTION_BITS) + ((sticky + bias) >> shift);
    return min(bits, F32_INFINITY);
}
