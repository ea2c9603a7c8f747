// f64 as unbounded.wgsl wants it.

const FLOAT_SIGN = vec4(0u, F64_SIGN, 0u, F64_SIGN);
const FLOAT_EXPONENT_ONE = vec4(0u, F64_HIDDEN_BIT, 0u, F64_HIDDEN_BIT);
// The exponent of infinities and NaNs.
const FLOAT_SPECIAL = vec4(2047u);

// Both words of a value get its exponent.
fn float_exponent(x: vec4u) -> vec4u {
    return (x.yyww >> vec4(20u)) & FLOAT_SPECIAL;
}

fn float_add(a: vec4u, b: vec4u) -> vec4u {
    return f64_add(a, b);
}

fn float_divide(x: vec4u) -> vec4u {
    return f64_divide(x);
}
