// Exact f32 products, in integers throughout: operands of quite ordinary size underflow in a long
// product, so there is no cheap test for when a native multiply would do.

struct F32Factor {
    exponent: vec4i,
    // From 2^23 up to 2^24, for subnormals too.
    significand: vec4u,
}

fn f32_factor(magnitude: vec4u) -> F32Factor {
    let subnormal = magnitude < F32_HIDDEN_BIT;
    // The conversion normalises, and is exact below 2^24.
    let bits = select(magnitude, bitcast<vec4u>(vec4f(vec4i(magnitude))), subnormal);
    return F32Factor(
        vec4i(bits >> F32_FRACTION_BITS) - select(vec4(0), vec4(149), subnormal),
        (bits & (F32_HIDDEN_BIT - 1u)) | F32_HIDDEN_BIT,
    );
}

fn f32_multiply(a: vec4u, b: vec4u) -> vec4u {
    const DIGIT_BITS = vec4(12u);
    const DIGIT = vec4(0xfffu);

    let least = min(f32_magnitude(a), f32_magnitude(b));
    let most = max(f32_magnitude(a), f32_magnitude(b));
    let p = f32_factor(least);
    let q = f32_factor(most);

    let p_low = p.significand & DIGIT;
    let q_low = q.significand & DIGIT;
    let p_high = p.significand >> DIGIT_BITS;
    let q_high = q.significand >> DIGIT_BITS;
    let low = p_low * q_low;
    let middle = p_high * q_low + p_low * q_high + (low >> DIGIT_BITS);
    // The top 27 of the product's 48 bits.
    let top = ((p_high * q_high) << vec4(3u)) + (middle >> vec4(9u));
    let inexact = ((middle & vec4(0x1ffu)) | (low & DIGIT)) != vec4(0u);
    let rounded = f32_round(p.exponent + q.exponent - 127, top, inexact);

    let zero = least == vec4(0u);
    let finite = select(rounded, vec4(0u), zero);
    let special = select(most, F32_NAN, zero);
    return ((a ^ b) & F32_SIGN) | select(finite, special, most >= F32_INFINITY);
}
