// The statistics of keys.

fn min_leaf(x: Value, position: U64) -> Partial {
    return one(key(x, false));
}

fn max_leaf(x: Value, position: U64) -> Partial {
    return one(key(x, true));
}

fn least_join(a: Partial, b: Partial, shares: vec4u) -> Partial {
    return one(select(a.v0, b.v0, less(b.v0, a.v0)));
}

fn with_position(least: Value, position: U64) -> Partial {
    return three(least, from_words(vec2(position.x, 0u)), from_words(vec2(position.y, 0u)));
}

fn argmin_leaf(x: Value, position: U64) -> Partial {
    return with_position(key(x, false), position);
}

fn argmax_leaf(x: Value, position: U64) -> Partial {
    return with_position(key(x, true), position);
}

fn first_least_join(a: Partial, b: Partial, shares: vec4u) -> Partial {
    let is_less = less(b.v0, a.v0);
    return three(select(a.v0, b.v0, is_less), select(a.v1, b.v1, is_less), select(a.v2, b.v2, is_less));
}

fn exact_sum_leaf(x: Value, position: U64) -> Partial {
    return two(key(x, false), Value());
}

fn exact_sum_join(a: Partial, b: Partial, shares: vec4u) -> Partial {
    let low = add(a.v0, b.v0);
    return two(low, add(add(a.v1, b.v1), from_words(vec2(u32(less(low, a.v0)), 0u))));
}
