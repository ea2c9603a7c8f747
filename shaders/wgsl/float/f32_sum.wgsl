// Exact f32 sums and averages on drivers that flush subnormals and divide by reciprocal.

// Every float from 2^-103 up is a multiple of 2^-126, and so is every rounded sum of them: none is
// subnormal. The margin keeps that true after an average's division by a power of two.
const F32_TINY = vec4((24u + DIVISOR_BITS) << 23u);

// Orders as the magnitude does, except that zero wraps round to the top.
fn f32_size(x: vec4u) -> vec4u {
    return x + x - 1u;
}

// Whether native arithmetic could go wrong, given the least `f32_size` of a tree's operands.
fn f32_any_tiny(least_size: vec4u) -> bool {
    return any(least_size < f32_size(F32_TINY));
}

// Multiplying by 2^149 turns a subnormal into the integer that its bits spell.
const F32_LIFT = vec4(149u << 23u);

fn f32_lift(x: vec4u) -> vec4u {
    let magnitude = f32_magnitude(x);
    let subnormal = (x & F32_SIGN) | bitcast<vec4u>(vec4f(vec4i(magnitude)));
    return select(x + F32_LIFT, subnormal, magnitude < F32_HIDDEN_BIT);
}

fn f32_lower(x: vec4u) -> vec4u {
    let magnitude = f32_magnitude(x);
    let least_normal = F32_LIFT + F32_HIDDEN_BIT;
    let subnormal = (x & F32_SIGN) | vec4u(vec4i(bitcast<vec4f>(min(magnitude, least_normal))));
    return select(x - F32_LIFT, subnormal, magnitude < least_normal);
}

// Exact for all operands. Two small ones are added at a scale where nothing is subnormal, and a
// sum that lands among the subnormals needs no rounding, so scaling back loses nothing. Beside an
// operand of 2^-100 or more, a subnormal is under a quarter of an ulp and flushing it is harmless.
fn f32_add(a: vec4u, b: vec4u) -> vec4u {
    let small = max(f32_magnitude(a), f32_magnitude(b)) < vec4(27u << 23u);
    let sum = f32_add_native(select(a, f32_lift(a), small), select(b, f32_lift(b), small));
    return select(sum, f32_lower(sum), small);
}

// The same, but two finite operands give the largest value in place of an infinity.
fn f32_add_saturating(a: vec4u, b: vec4u) -> vec4u {
    let sum = f32_add(a, b);
    let are_finite = max(f32_magnitude(a), f32_magnitude(b)) < F32_INFINITY;
    return sum - vec4u(are_finite & (f32_magnitude(sum) == F32_INFINITY));
}

// Exact when `RANKS` is a power of two and the quotient is not subnormal.
fn f32_divide_native(x: vec4u) -> vec4u {
    return fenced(bitcast<vec4f>(x) * bitcast<f32>((127u - DIVISOR_BITS) << 23u));
}

// The correctly rounded quotient by `RANKS`.
fn f32_divide(x: vec4u) -> vec4u {
    // `f32_round` wants this many more bits. A word has room for eight, so many ranks take two steps.
    const EXTRA_BITS = DIVISOR_BITS + 2u;
    const FIRST_BITS = min(EXTRA_BITS, 8u);
    const SECOND_BITS = vec4(EXTRA_BITS - FIRST_BITS);

    let magnitude = f32_magnitude(x);
    let exponent = max(magnitude >> F32_FRACTION_BITS, vec4(1u));
    let dividend = (magnitude - ((exponent - 1u) << F32_FRACTION_BITS)) << vec4(FIRST_BITS);
    var quotient = dividend / RANKS;
    var remainder = dividend - quotient * RANKS;
    if EXTRA_BITS > FIRST_BITS {
        let rest = remainder << SECOND_BITS;
        quotient = (quotient << SECOND_BITS) + rest / RANKS;
        remainder = rest % RANKS;
    }
    let rounded = f32_round(vec4i(exponent) - i32(DIVISOR_BITS), quotient, remainder != vec4(0u));
    return select((x & F32_SIGN) | rounded, x, magnitude >= F32_INFINITY);
}
