// Operations on partial results, and the formats that turn elements into those and back.

// Lanes are known once loops are unrolled, so vectors stay in registers.
template <int BYTES> DEVICE Bits<BYTES> lane(const Vector* vectors, int index) {
    const u32* words = vectors[index * BYTES / 16].words + index * BYTES % 16 / 4;
    if constexpr (BYTES == 16) {
        return {lane<8>(vectors, 2 * index), lane<8>(vectors, 2 * index + 1)};
    } else if constexpr (BYTES == 8) {
        return (u64)words[1] << 32 | words[0];
    } else {
        return words[0] >> (index * BYTES % 4 * 8) & ~0u >> (32 - 8 * BYTES);
    }
}

// The lane must be zero.
template <int BYTES> DEVICE void set_lane(Vector* vectors, int index, Bits<BYTES> value) {
    u32* words = vectors[index * BYTES / 16].words + index * BYTES % 16 / 4;
    if constexpr (BYTES == 16) {
        set_lane<8>(vectors, 2 * index, value.low);
        set_lane<8>(vectors, 2 * index + 1, value.high);
    } else if constexpr (BYTES == 8) {
        words[0] = (u32)value;
        words[1] = (u32)(value >> 32);
    } else {
        words[0] |= (value & ~0u >> (32 - 8 * BYTES)) << (index * BYTES % 4 * 8);
    }
}

template <int BYTES> DEVICE void store_value(u64 array, u64 index, Bits<BYTES> value) {
    Vector vector = {};
    set_lane<BYTES>(&vector, 0, value);
    store<BYTES>(array, index * BYTES, vector);
}

template <class T> constexpr T SIGN_BIT = (T)1 << (8 * sizeof(T) - 1);

DEVICE bool is_nan(u32 x) { return (x & ~SIGN_BIT<u32>) > 0x7f800000u; }
DEVICE bool is_nan(u64 x) { return (x & ~SIGN_BIT<u64>) > 0x7ff0ull << 48; }
DEVICE bool is_finite(u32 x) { return (x & 0x7f800000u) != 0x7f800000u; }
DEVICE bool is_finite(u64 x) { return ((u32)(x >> 32) & 0x7ff00000u) != 0x7ff00000u; }

struct FloatAdd {
    template <class T> static DEVICE T combine(T a, T b) { return float_add(a, b); }
};

// Two finite operands give the largest value in place of an infinity.
struct SaturatingAdd {
    template <class T> static DEVICE T combine(T a, T b) {
        const T sum = float_add(a, b);
        return sum - (is_finite(a) & is_finite(b) & !is_finite(sum));
    }
};

struct FloatMultiply {
    template <class T> static DEVICE T combine(T a, T b) { return float_multiply(a, b); }
};

// The card's own minimum drops a NaN.
template <bool GREATEST> struct FloatExtreme {
    template <class T> static DEVICE T key(T x) { return x & SIGN_BIT<T> ? ~x : x | SIGN_BIT<T>; }

    template <class T> static DEVICE T combine(T a, T b) {
        const bool is_better = GREATEST ? key(b) > key(a) : key(b) < key(a);
        return is_nan(b) | (is_better & !is_nan(a)) ? b : a;
    }
};

struct Add {
    template <class T> static DEVICE T combine(T a, T b) { return a + b; }

    static DEVICE u128 combine(u128 a, u128 b) {
        const u64 low = a.low + b.low;
        return {low, a.high + b.high + (low < a.low)};
    }
};

struct Multiply {
    template <class T> static DEVICE T combine(T a, T b) { return a * b; }
};

// The lesser as an unsigned integer, once the bits of `FLIP` are inverted.
template <u64 FLIP = 0> struct Least {
    template <class T> static DEVICE T combine(T a, T b) { return (b ^ (T)FLIP) < (a ^ (T)FLIP) ? b : a; }

    static DEVICE u128 combine(u128 a, u128 b) {
        const bool is_less = a.high == b.high ? b.low < a.low : b.high < a.high;
        return {is_less ? b.low : a.low, is_less ? b.high : a.high};
    }
};

struct And {
    static DEVICE u32 combine(u32 a, u32 b) { return a & b; }
};

struct Or {
    static DEVICE u32 combine(u32 a, u32 b) { return a | b; }
};

struct Xor {
    static DEVICE u32 combine(u32 a, u32 b) { return a ^ b; }
};

// An operation on each of the narrow integers in a word.
template <int BYTES, class Op> struct Packed {
    template <class T> static DEVICE T combine(T a, T b) {
        if constexpr (BYTES >= 4) {
            return Op::combine(a, b);
        } else {
            constexpr u32 MASK = ~0u >> (32 - 8 * BYTES);
            u32 word = 0;
            UNROLL for (int shift = 0; shift < 32; shift += 8 * BYTES) {
                word |= (Op::combine(a >> shift & MASK, b >> shift & MASK) & MASK) << shift;
            }
            return word;
        }
    }
};

// A format has the sizes of an element and of a partial result. `widen` makes the second of the
// first, and `divide` and then `narrow` finish a fold.

struct F32 {
    static constexpr int ELEMENT_BYTES = 4, PARTIAL_BYTES = 4;
    static DEVICE u32 widen(u32 x) { return x; }
    static DEVICE u32 divide(u32 x, u32 count) { return float_divide(x, f32_from_count(count)); }
    static DEVICE u32 narrow(u32 x) { return is_nan(x) ? 0x7fc00000u : x; }
};

struct F64 {
    static constexpr int ELEMENT_BYTES = 8, PARTIAL_BYTES = 8;
    static DEVICE u64 widen(u64 x) { return x; }
    static DEVICE u64 divide(u64 x, u32 count) { return float_divide(x, f64_from_count(count)); }
    static DEVICE u64 narrow(u64 x) { return is_nan(x) ? 0x7ff8ull << 48 : x; }
};

struct F16 : F32 {
    static constexpr int ELEMENT_BYTES = 2;
    static DEVICE u32 widen(u32 x) { return f32_from_f16(x); }
    static DEVICE u32 narrow(u32 x) { return is_nan(x) ? 0x7e00u : f16_from_f32(x); }
};

// Cards before sm_80 have no instruction for it.
struct Bf16 : F32 {
    static constexpr int ELEMENT_BYTES = 2;
    static DEVICE u32 widen(u32 x) { return x << 16; }
    static DEVICE u32 narrow(u32 x) { return is_nan(x) ? 0x7fc0u : (x + 0x7fffu + (x >> 16 & 1)) >> 16; }
};

// An 8-bit float, as `allfold_plan::Float8` has it. Cards before sm_89 have no instruction for it.
template <u32 FRACTION_BITS, u32 BIAS, u32 MAX, u32 NAN_BITS, bool HAS_INFINITY> struct F8 : F32 {
    static constexpr int ELEMENT_BYTES = 1;
    static constexpr u32 DROPPED_BITS = 23 - FRACTION_BITS, REBIAS = (127 - BIAS) << 23;
    // Floats just above this one are spaced as the subnormals are.
    static constexpr u32 ANCHOR = REBIAS + ((DROPPED_BITS + 1) << 23);

    // Moved into an f16, the value is 2^(15 - BIAS) times too small, subnormals included.
    static DEVICE u32 widen(u32 x) {
        if constexpr (HAS_INFINITY) {
            return f32_from_f16(x << 8);
        } else {
            const u32 magnitude = x & 0x7fu;
            const u32 half = (x & 0x80u) << 8 | (magnitude > MAX ? 0x7e00u : magnitude << (10 - FRACTION_BITS));
            return float_multiply(f32_from_f16(half), (127 + 15 - BIAS) << 23);
        }
    }

    static DEVICE u32 narrow(u32 x) {
        const u32 magnitude = x & ~SIGN_BIT<u32>;
        const u32 bias = (1u << (DROPPED_BITS - 1)) - 1 + (magnitude >> DROPPED_BITS & 1);
        const u32 normal = (magnitude - REBIAS + bias) >> DROPPED_BITS;
        const u32 rounded = magnitude < REBIAS + (1u << 23) ? float_add(magnitude, ANCHOR) - ANCHOR : normal;
        const u32 most = MAX + (HAS_INFINITY && magnitude == 0x7f800000u);
        return is_nan(x) ? NAN_BITS : (x >> 24 & 0x80u) | (rounded < most ? rounded : most);
    }
};

using F8E4M3 = F8<3, 7, 0x7e, 0x7f, false>;
using F8E5M2 = F8<2, 15, 0x7b, 0x7e, true>;

// Integers that are their own partial results, and that nothing divides.
template <int BYTES> struct Integer {
    static constexpr int ELEMENT_BYTES = BYTES, PARTIAL_BYTES = BYTES < 4 ? 4 : BYTES;
    static DEVICE Bits<BYTES> widen(Bits<BYTES> x) { return x; }
    static DEVICE Bits<BYTES> divide(Bits<BYTES> x, u32) { return x; }
    static DEVICE Bits<BYTES> narrow(Bits<BYTES> x) { return x; }
};

// The exact sum behind an integer average.
template <int BYTES, bool SIGNED> struct ExactSum {
    static constexpr int ELEMENT_BYTES = BYTES, PARTIAL_BYTES = BYTES < 4 ? 4 : 8;
    using Sum = Bits<PARTIAL_BYTES>;

    static DEVICE Sum widen(u32 x) {
        constexpr Sum SIGN = (Sum)SIGNED << (8 * BYTES - 1);
        return (x ^ SIGN) - SIGN;
    }

    static DEVICE Sum divide(Sum x, u32 count) {
        const Sum negative = SIGNED && x & SIGN_BIT<Sum> ? ~(Sum)0 : 0;
        return (((x ^ negative) - negative) / count ^ negative) - negative;
    }

    static DEVICE u32 narrow(Sum x) { return (u32)x; }
};

template <bool SIGNED> struct ExactSum<8, SIGNED> {
    static constexpr int ELEMENT_BYTES = 8, PARTIAL_BYTES = 16;

    static DEVICE u64 extension(u64 x) { return SIGNED && x & SIGN_BIT<u64> ? ~0ull : 0; }
    static DEVICE u128 widen(u64 x) { return {x, extension(x)}; }

    // Long division in two digits: the sum of 1,024 elements has at most 74 bits.
    static DEVICE u128 divide(u128 x, u32 count) {
        const u64 negative = extension(x.high);
        const u128 size = Add::combine(u128{x.low ^ negative, x.high ^ negative}, u128{negative & 1, 0});
        const u64 upper = size.high << 32 | size.low >> 32;
        const u64 digit = upper / count;
        const u64 lower = (upper - digit * count) << 32 | (u32)size.low;
        return {((digit << 32 | lower / count) ^ negative) - negative, 0};
    }

    static DEVICE u64 narrow(u128 x) { return x.low; }
};
