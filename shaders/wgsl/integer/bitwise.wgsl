// The operations that are alike at every width.

fn bitwise_and(a: vec4u, b: vec4u) -> vec4u {
    return a & b;
}

fn bitwise_or(a: vec4u, b: vec4u) -> vec4u {
    return a | b;
}

fn bitwise_xor(a: vec4u, b: vec4u) -> vec4u {
    return a ^ b;
}
