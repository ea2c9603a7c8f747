// The statistics that have a variance. `allfold_plan::Statistic` defines them.

fn moments_leaf(x: Value, position: U64) -> Partial {
    return three(x, Value(), Value());
}

fn moments_join(a: Partial, b: Partial, shares: vec4u) -> Partial {
    let left = from_words(shares.xy);
    let right = from_words(shares.zw);
    let apart = add(add(b.v0, a.v0 ^ SIGN), add(b.v1, a.v1 ^ SIGN));
    watch(apart, FACTOR);
    let moved = multiply(apart, right);
    let within = add(multiply(a.v2, left), multiply(b.v2, right));
    return three(
        select(b.v0, a.v0, (top_word(b.v0) & KEY_INFINITY) != KEY_INFINITY),
        add(a.v1, moved),
        add(within, multiply(multiply(apart, left), moved)),
    );
}

fn moments_watch(x: Partial) {
    watch(x.v0, TERM);
    watch(x.v1, TERM);
    watch(x.v2, VARIANCE);
}

fn summary_leaf(x: Value, position: U64) -> Partial {
    return Partial(x, key(x, false), key(x, true), x, Value(), Value());
}

fn summary_join(a: Partial, b: Partial, shares: vec4u) -> Partial {
    let moments = moments_join(three(a.v3, a.v4, a.v5), three(b.v3, b.v4, b.v5), shares);
    let least = select(a.v1, b.v1, less(b.v1, a.v1));
    let greatest = select(a.v2, b.v2, less(b.v2, a.v2));
    return Partial(add(a.v0, b.v0), least, greatest, moments.v0, moments.v1, moments.v2);
}

fn summary_watch(x: Partial) {
    watch(x.v0, TERM);
    moments_watch(three(x.v3, x.v4, x.v5));
}
