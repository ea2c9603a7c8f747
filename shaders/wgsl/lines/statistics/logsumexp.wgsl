// The statistic of `logsumexp`. The generator defines `series` and the constants of
// `allfold_plan::Exponential`. No subnormal can change a result, so nothing is watched.

fn exponential(power: Value) -> Value {
    let rounded = add(multiply(power, LOG2_E), ROUNDER);
    let twos = add(rounded, ROUNDER ^ SIGN);
    let rest = add(add(power, multiply(twos, MINUS_LN_2_HIGH)), multiply(twos, MINUS_LN_2_LOW));
    return select(Value(), scaled(series(rest), rounded), less(power & ~SIGN, LIMIT));
}

fn logsumexp_leaf(x: Value, position: U64) -> Partial {
    return two(x, Value());
}

fn logsumexp_join(a: Partial, b: Partial, shares: vec4u) -> Partial {
    let swaps = less(key(b.v0, true), key(a.v0, true));
    let high = select(a.v0, b.v0, swaps);
    let factor = exponential(add(select(b.v0, a.v0, swaps), high ^ SIGN));
    return two(high, add(select(a.v1, b.v1, swaps), multiply(add(select(b.v1, a.v1, swaps), ONE), factor)));
}
