// The statistics of one sum or product. Each statistic has a `_leaf`, a `_join`, and a `_watch` that
// shows `watch` what native arithmetic would take of a partial result.

fn sum_leaf(x: Value, position: U64) -> Partial {
    return one(x);
}

fn sum_join(a: Partial, b: Partial, shares: vec4u) -> Partial {
    return one(add(a.v0, b.v0));
}

fn sum_watch(x: Partial) {
    watch(x.v0, TERM);
}

fn prod_join(a: Partial, b: Partial, shares: vec4u) -> Partial {
    return one(multiply(a.v0, b.v0));
}

fn squares_leaf(x: Value, position: U64) -> Partial {
    watch(x, FACTOR);
    return one(select(SIGN, multiply(x, x), less(Value(), x & ~SIGN)));
}
