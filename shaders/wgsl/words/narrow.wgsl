// Memory as vectors of four 32-bit words.

alias Vector = vec4u;

fn loaded(x: Vector) -> vec4u {
    return x;
}

fn stored(x: vec4u) -> Vector {
    return x;
}
