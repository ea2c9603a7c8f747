// The floats of 8 and 16 bits to and from f32, as bits. The built-in conversions may flush or round
// toward zero. This shares a module with a user's source, which may redeclare `min` or `select`, so
// it calls no such function.

// `x` over 2^`shift`, rounded to nearest even.
fn allfold_round(x: u32, shift: u32) -> u32 {
    return (x + (1u << (shift - 1u)) - 1u + ((x >> shift) & 1u)) >> shift;
}

// The upper half of `bits` is ignored.
fn allfold_f16_widen(bits: u32) -> u32 {
    let magnitude = bits & 0x7fffu;
    var wide = (magnitude << 13u) + (112u << 23u);
    if magnitude >= 0x7c00u {
        wide |= 0x7f800000u;
    } else if magnitude < 0x400u {
        wide = bitcast<u32>(f32(magnitude) * 0x1p-24f);
    }
    return ((bits & 0x8000u) << 16u) | wide;
}

fn allfold_f16_narrow(bits: u32) -> u32 {
    let magnitude = bits & 0x7fffffffu;
    let exponent = magnitude >> 23u;
    var narrow = 0u;
    if magnitude > 0x7f800000u {
        return 0x7e00u;
    } else if exponent > 142u {
        narrow = 0x7c00u;
    } else if exponent > 112u {
        narrow = allfold_round(magnitude - (112u << 23u), 13u);
    } else if exponent > 101u {
        narrow = allfold_round((magnitude & 0x7fffffu) | 0x800000u, 126u - exponent);
    }
    return ((bits >> 16u) & 0x8000u) | narrow;
}

fn allfold_bf16_narrow(bits: u32) -> u32 {
    if (bits & 0x7fffffffu) > 0x7f800000u {
        return 0x7fc0u;
    }
    return allfold_round(bits, 16u);
}

// Moved into an f16, an E4M3 is 2^8 times too small, subnormals included.
fn allfold_f8e4m3_widen(bits: u32) -> u32 {
    let sign = (bits & 0x80u) << 24u;
    if (bits & 0x7fu) == 0x7fu {
        return 0x7fc00000u;
    } else if (bits & 0x7fu) == 0u {
        return sign;
    }
    return sign | (allfold_f16_widen((bits & 0x7fu) << 7u) + (8u << 23u));
}

fn allfold_f8e5m2_widen(bits: u32) -> u32 {
    return allfold_f16_widen(bits << 8u);
}

// For a number. What rounds to more than the bits `most` becomes those.
fn allfold_f8_narrow(bits: u32, fraction_bits: u32, bias: u32, most: u32) -> u32 {
    let magnitude = bits & 0x7fffffffu;
    let exponent = magnitude >> 23u;
    let shift = 23u - fraction_bits;
    var narrow = 0u;
    if exponent + bias > 127u {
        narrow = allfold_round(magnitude - ((127u - bias) << 23u), shift);
    } else if exponent + bias + fraction_bits > 126u {
        narrow = allfold_round((magnitude & 0x7fffffu) | 0x800000u, shift + 128u - bias - exponent);
    }
    if narrow > most {
        narrow = most;
    }
    return ((bits >> 24u) & 0x80u) | narrow;
}

fn allfold_f8e4m3_narrow(bits: u32) -> u32 {
    if (bits & 0x7fffffffu) > 0x7f800000u {
        return 0x7fu;
    }
    return allfold_f8_narrow(bits, 3u, 7u, 0x7eu);
}

fn allfold_f8e5m2_narrow(bits: u32) -> u32 {
    if (bits & 0x7fffffffu) > 0x7f800000u {
        return 0x7eu;
    }
    return allfold_f8_narrow(bits, 2u, 15u, 0x7bu + u32((bits & 0x7fffffffu) == 0x7f800000u));
}
