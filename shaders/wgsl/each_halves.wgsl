// f16 and bf16 to and from f32, as bits, for the entry point of a user's kernel. The built-in
// conversions may flush or round toward zero. This shares a module with the user's source, which
// may redeclare `min` or `select`, so it calls no such function.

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
