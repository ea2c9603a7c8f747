// f16 to and from f32. The built-in conversions may flush, and AMD's round toward zero.

const F16_SIGN = vec4(0x8000u);
const F16_INFINITY = vec4(0x7c00u);
const F16_DROPPED_BITS = vec4(13u);
// The difference between the two exponent biases, in place in an f32.
const F16_REBIAS = vec4(112u << 23u);

fn f16_widen(words: vec2u) -> vec4u {
    let x = words.xxyy >> vec4(0u, 16u, 0u, 16u);
    let magnitude = x & (F16_SIGN - 1u);
    let normal = (magnitude << F16_DROPPED_BITS) + F16_REBIAS;
    let large = select(normal, normal | F32_INFINITY, magnitude >= F16_INFINITY);
    let subnormal = bitcast<vec4u>(vec4f(vec4i(magnitude)) * 0x1p-24f);
    return ((x & F16_SIGN) << vec4(16u)) | select(large, subnormal, magnitude < vec4(0x400u));
}

// Rounds to nearest even. Every NaN becomes the canonical one.
fn f16_narrow(x: vec4u) -> vec2u {
    // Floats just above one half are spaced as f16 subnormals are, so adding it rounds to them.
    const ONE_HALF = vec4(0x3f000000u);

    let magnitude = f32_magnitude(x);
    let bias = 0xfffu + ((magnitude >> F16_DROPPED_BITS) & vec4(1u));
    let normal = min((magnitude - F16_REBIAS + bias) >> F16_DROPPED_BITS, F16_INFINITY);
    let subnormal = f32_add_native(magnitude, ONE_HALF) - ONE_HALF;
    let rounded = select(normal, subnormal, magnitude < F16_REBIAS + F32_HIDDEN_BIT);
    let halves = select(((x >> vec4(16u)) & F16_SIGN) | rounded, vec4(0x7e00u), f32_is_nan(x));
    return halves.xz | (halves.yw << vec2(16u));
}
