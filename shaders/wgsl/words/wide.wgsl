// Memory as vectors of two 64-bit words.

alias Vector = vec2<u64>;

fn loaded(x: Vector) -> vec4u {
    return vec4(u32(x.x), u32(x.x >> 32u), u32(x.y), u32(x.y >> 32u));
}

fn stored(x: vec4u) -> Vector {
    return Vector(x.xz) | (Vector(x.yw) << vec2(32u));
}
