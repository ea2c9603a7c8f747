// Exact f64 sums and averages.

fn f64_add_one(a: U64, b: U64) -> U64 {
    let swap = u64_less(f64_magnitude(a), f64_magnitude(b));
    let large = select(a, b, swap);
    let small = select(b, a, swap);
    let subtract = (a.y ^ b.y) >= F64_SIGN;

    // Bit 61 leads, which leaves bit 62 for a carry.
    let exponent = f64_exponent(large);
    let aligned = u64_shift_right_sticky(
        u64_shift_left(f64_significand(small), 9u),
        exponent - f64_exponent(small),
    );
    let sum = u64_add(u64_shift_left(f64_significand(large), 9u), u64_negate_if(aligned, subtract));
    let shift = min(u64_leading_zeros(sum) - 1u, exponent);
    let rounded = f64_round(large.y & F64_SIGN, exponent + 1u - shift, u64_shift_left(sum, shift));

    let cancelled = u64_is_zero(sum);
    let finite = select(rounded, U64(0u, a.y & b.y & F64_SIGN), cancelled);
    return select(finite, select(large, F64_NAN, cancelled), exponent == 2047u);
}

fn f64_add(a: vec4u, b: vec4u) -> vec4u {
    return vec4(f64_add_one(a.xy, b.xy), f64_add_one(a.zw, b.zw));
}

fn f64_divide_one(x: U64) -> U64 {
    // With this many more bits, bit 61 or 62 leads the quotient of a normal value.
    const EXTRA_BITS = DIVISOR_BITS + 9u;

    let significand = f64_significand(x);
    let top = significand.y >> (32u - EXTRA_BITS);
    let division = u96_divide(top, u64_shift_left(significand, EXTRA_BITS));
    let quotient = U64(division.x | u32(division.z != 0u), division.y);
    let carry = quotient.y >> 30u;
    let exponent = i32(f64_exponent(x) + carry) - i32(DIVISOR_BITS);
    let normalised = select(u64_add(quotient, quotient), quotient, carry != 0u);
    let rounded = f64_round_underflowing(x.y & F64_SIGN, exponent, normalised);
    return select(rounded, x, f64_exponent(x) == 2047u);
}

// The correctly rounded quotient by `RANKS`.
fn f64_divide(x: vec4u) -> vec4u {
    return vec4(f64_divide_one(x.xy), f64_divide_one(x.zw));
}

// As `f64_add`, but two finite operands give the largest value in place of an infinity.
fn f64_add_saturating(a: vec4u, b: vec4u) -> vec4u {
    const EXPONENT = vec4(F64_INFINITY);
    let sum = f64_add(a, b);
    let are_finite = max(a.yyww & EXPONENT, b.yyww & EXPONENT) != EXPONENT;
    // An infinity's low word is zero, so both words go down by one.
    return sum - vec4u(are_finite & ((sum.yyww & EXPONENT) == EXPONENT));
}
