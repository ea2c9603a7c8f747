// The 8-bit floats to and from f32. The generator defines the `F8_` constants, which are the fields
// of `allfold_plan::Float8`.

const F8_SIGN = vec4(0x80u);
const F8_DROPPED_BITS = vec4(23u - F8_FRACTION_BITS);
// The difference between the two exponent biases, in place in an f32.
const F8_REBIAS = vec4((127u - F8_BIAS) << 23u);
// Floats just above this one are spaced as the subnormals are.
const F8_ANCHOR = F8_REBIAS + ((F8_DROPPED_BITS + 1u) << F32_FRACTION_BITS);
const F8_BYTE_SHIFTS = vec4(0u, 8u, 16u, 24u);

fn f8_widen(word: u32) -> vec4u {
    let x = vec4(word) >> F8_BYTE_SHIFTS;
    let magnitude = x & (F8_SIGN - 1u);
    let normal = (magnitude << F8_DROPPED_BITS) + F8_REBIAS;
    let subnormal = f32_add_native(F8_ANCHOR | magnitude, F8_ANCHOR | F32_SIGN);
    let finite = select(normal, subnormal, magnitude < vec4(1u << F8_FRACTION_BITS));
    let is_infinite = vec4(F8_HAS_INFINITY) & (magnitude == vec4(F8_MAX + 1u));
    let special = select(F32_NAN, F32_INFINITY, is_infinite);
    return ((x & F8_SIGN) << vec4(24u)) | select(finite, special, magnitude > vec4(F8_MAX));
}

// Rounds to nearest even, and saturates. Every NaN becomes the canonical one.
fn f8_narrow(x: vec4u) -> u32 {
    let magnitude = f32_magnitude(x);
    let bias = (vec4(1u) << (F8_DROPPED_BITS - 1u)) - 1u + ((magnitude >> F8_DROPPED_BITS) & vec4(1u));
    let normal = (magnitude - F8_REBIAS + bias) >> F8_DROPPED_BITS;
    let subnormal = f32_add_native(magnitude, F8_ANCHOR) - F8_ANCHOR;
    let rounded = select(normal, subnormal, magnitude < F8_REBIAS + F32_HIDDEN_BIT);
    let most = F8_MAX + vec4u(vec4(F8_HAS_INFINITY) & (magnitude == F32_INFINITY));
    let number = ((x >> vec4(24u)) & F8_SIGN) | min(rounded, most);
    let bytes = select(number, vec4(F8_NAN), f32_is_nan(x)) << F8_BYTE_SHIFTS;
    return bytes.x | bytes.y | bytes.z | bytes.w;
}
