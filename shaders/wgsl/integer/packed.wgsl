// Integers of 8, 16 or 32 bits, worked on where they lie in their words.

const FIELD = 0xffffffffu >> (32u - ELEMENT_BITS);
const TOP_BITS = vec4((0xffffffffu / FIELD) << (ELEMENT_BITS - 1u));
// Flipping the sign bits makes signed values order as unsigned ones.
const ORDER_FLIP = TOP_BITS * u32(SIGNED);

fn packed_add(a: vec4u, b: vec4u) -> vec4u {
    if ELEMENT_BITS == 32u {
        return a + b;
    }
    // Without their top bits, the fields cannot carry into each other.
    return ((a & ~TOP_BITS) + (b & ~TOP_BITS)) ^ ((a ^ b) & TOP_BITS);
}

// The product of the fields that start at bit `start`, and zeros round it.
fn field_multiply(a: vec4u, b: vec4u, start: u32) -> vec4u {
    let mask = vec4(FIELD << start);
    return ((a >> vec4(start)) * (b & mask)) & mask;
}

fn packed_multiply(a: vec4u, b: vec4u) -> vec4u {
    var product = field_multiply(a, b, 0u);
    if ELEMENT_BITS <= 16u {
        product |= field_multiply(a, b, 16u);
    }
    if ELEMENT_BITS == 8u {
        product |= field_multiply(a, b, 8u) | field_multiply(a, b, 24u);
    }
    return product;
}

fn field_min(a: vec4u, b: vec4u, start: u32) -> vec4u {
    let mask = vec4(FIELD << start);
    return min(a & mask, b & mask);
}

// The least of each field, in the order that it has with the bits of `flip` inverted.
fn packed_least(a: vec4u, b: vec4u, flip: vec4u) -> vec4u {
    let p = a ^ flip;
    let q = b ^ flip;
    var least = field_min(p, q, 0u);
    if ELEMENT_BITS <= 16u {
        least |= field_min(p, q, 16u);
    }
    if ELEMENT_BITS == 8u {
        least |= field_min(p, q, 8u) | field_min(p, q, 24u);
    }
    return least ^ flip;
}

fn packed_min(a: vec4u, b: vec4u) -> vec4u {
    return packed_least(a, b, ORDER_FLIP);
}

fn packed_max(a: vec4u, b: vec4u) -> vec4u {
    return packed_least(a, b, ~ORDER_FLIP);
}
