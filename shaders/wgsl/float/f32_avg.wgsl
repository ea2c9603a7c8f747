// f32 as unbounded.wgsl wants it.

const FLOAT_SIGN = F32_SIGN;
const FLOAT_EXPONENT_ONE = F32_HIDDEN_BIT;
// The exponent of infinities and NaNs.
const FLOAT_SPECIAL = vec4(255u);

fn float_exponent(x: vec4u) -> vec4u {
    return (x >> F32_FRACTION_BITS) & FLOAT_SPECIAL;
}

fn float_add(a: vec4u, b: vec4u) -> vec4u {
    return f32_add(a, b);
}

fn float_divide(x: vec4u) -> vec4u {
    return f32_divide(x);
}
