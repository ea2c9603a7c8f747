// Exact f64 products.

// The upper half of the 128-bit product, with bit 0 set if any bit of the lower half is.
fn u64_product_high_sticky(a: U64, b: U64) -> U64 {
    let low = u64_product(a.x, b.x);
    let first = u64_add(u64_product(a.y, b.x), U64(low.y, 0u));
    let second = u64_add(u64_product(a.x, b.y), U64(first.x, 0u));
    let high = u64_add(u64_add(u64_product(a.y, b.y), U64(first.y, 0u)), U64(second.y, 0u));
    return U64(high.x | u32((low.x | second.x) != 0u), high.y);
}

fn f64_multiply_one(a: U64, b: U64) -> U64 {
    let swap = u64_less(f64_magnitude(a), f64_magnitude(b));
    let large = f64_magnitude(select(a, b, swap));
    let small = f64_magnitude(select(b, a, swap));
    let sign = (a.y ^ b.y) & F64_SIGN;

    // Only the smaller factor needs normalising: the product of two subnormals is zero regardless.
    let zeros = u64_leading_zeros(f64_significand(small));
    let product = u64_product_high_sticky(
        u64_shift_left(f64_significand(large), 11u),
        u64_shift_left(f64_significand(small), zeros),
    );
    let carry = product.y >> 31u;
    let exponent = i32(f64_exponent(large) + f64_exponent(small) + carry + 11u) - i32(zeros + 1023u);
    let normalised = select(product, u64_shift_right_sticky(product, 1u), carry != 0u);
    let rounded = f64_round_underflowing(sign, exponent, normalised);

    let zero = u64_is_zero(small);
    let finite = select(rounded, U64(0u, sign), zero);
    let special = select(U64(large.x, sign | large.y), F64_NAN, zero);
    return select(finite, special, large.y >= F64_INFINITY);
}

fn f64_multiply(a: vec4u, b: vec4u) -> vec4u {
    return vec4(f64_multiply_one(a.xy, b.xy), f64_multiply_one(a.zw, b.zw));
}
