// The leaf and the join of each `allfold_plan::Statistic`, for values whose bits are a `V`.

template <class V, int SLOTS> struct Partial {
    static constexpr int COUNT = SLOTS;
    V slots[SLOTS];
};

// The masks of a minimum's `KeyOrder`, at the top of 64 bits.
struct Keys {
    u64 flip, negative_flip, infinity;

    template <class V> DEVICE V of(V x, bool is_reversed) const {
        constexpr int SHIFT = 64 - 8 * sizeof(V);
        const u64 mask = (x & SIGN_BIT<V> ? negative_flip : 0) ^ (is_reversed ? ~flip : flip);
        return (x & ~SIGN_BIT<V>) > (V)(infinity >> SHIFT) ? 0 : x ^ (V)(mask >> SHIFT);
    }
};

template <class V> struct Shares {
    V left, right;
};

template <class V> DEVICE V float_subtract(V a, V b) { return float_add(a, b ^ SIGN_BIT<V>); }

#define STATISTIC(slots)          \
    using Value = V;              \
    using P = Partial<V, slots>;

template <class V, class Op> struct Plain {
    STATISTIC(1)
    static DEVICE P leaf(Keys, V x, u64) { return {{x}}; }
    static DEVICE P join(Keys, P a, P b, Shares<V>) { return {{Op::combine(a.slots[0], b.slots[0])}}; }
};

template <class V> struct Squares : Plain<V, FloatAdd> {
    STATISTIC(1)
    static DEVICE P leaf(Keys, V x, u64) { return {{x & ~SIGN_BIT<V> ? float_multiply(x, x) : SIGN_BIT<V>}}; }
};

// The caller reverses the keys of a maximum.
template <class V> struct LeastKey : Plain<V, Least<>> {
    STATISTIC(1)
    static DEVICE P leaf(Keys keys, V x, u64) { return {{keys.of(x, false)}}; }
};

template <class V> struct FirstLeastKey {
    STATISTIC(3)
    static DEVICE P leaf(Keys keys, V x, u64 position) { return {{keys.of(x, false), (u32)position, (u32)(position >> 32)}}; }
    static DEVICE P join(Keys, P a, P b, Shares<V>) {
        const bool is_less = b.slots[0] < a.slots[0];
        UNROLL for (int i = 0; i < 3; i++) a.slots[i] = is_less ? b.slots[i] : a.slots[i];
        return a;
    }
};

template <class V> struct KeySum {
    STATISTIC(2)
    static DEVICE P leaf(Keys keys, V x, u64) { return {{keys.of(x, false), 0}}; }
    static DEVICE P join(Keys, P a, P b, Shares<V>) {
        const V low = a.slots[0] + b.slots[0];
        return {{low, a.slots[1] + b.slots[1] + (low < a.slots[0])}};
    }
};

template <class V> struct Moments {
    STATISTIC(3)
    static DEVICE P leaf(Keys, V x, u64) { return {{x, 0, 0}}; }
    static DEVICE P join(Keys, P a, P b, Shares<V> shares) {
        const V apart = float_add(float_subtract(b.slots[0], a.slots[0]), float_subtract(b.slots[1], a.slots[1]));
        const V moved = float_multiply(apart, shares.right);
        const V within = float_add(float_multiply(a.slots[2], shares.left), float_multiply(b.slots[2], shares.right));
        const V between = float_multiply(float_multiply(apart, shares.left), moved);
        return {{is_finite(b.slots[0]) ? a.slots[0] : b.slots[0], float_add(a.slots[1], moved), float_add(within, between)}};
    }
};

template <class V> struct Summary {
    STATISTIC(6)
    static DEVICE P leaf(Keys keys, V x, u64) { return {{x, keys.of(x, false), keys.of(x, true), x, 0, 0}}; }
    static DEVICE P join(Keys keys, P a, P b, Shares<V> shares) {
        const V *l = a.slots, *r = b.slots;
        const auto moments = Moments<V>::join(keys, {{l[3], l[4], l[5]}}, {{r[3], r[4], r[5]}}, shares);
        const V* m = moments.slots;
        return {{float_add(l[0], r[0]), Least<>::combine(l[1], r[1]), Least<>::combine(l[2], r[2]), m[0], m[1], m[2]}};
    }
};

// The bits of `allfold_plan::Exponential`'s constants, and its series from the highest power down.
template <class V> struct Exponential;

template <> struct Exponential<u32> {
    static constexpr u32 ONE = 0x3f800000, LIMIT = 0x42ac0000, LOG2_E = 0x3fb8aa3b, ROUNDER = 0x4b400000;
    static constexpr u32 MINUS_LN_2_HIGH = 0xbf317200, MINUS_LN_2_LOW = 0xb5bfbe8e;
    static constexpr int FRACTION_BITS = 23;

    static DEVICE u32 series(u32 x) {
        const u32 lower[] = {0x3ab60b61, 0x3c088889, 0x3d2aaaab, 0x3e2aaaab, 0x3f000000, ONE, ONE};
        u32 sum = 0x39500d01;
        UNROLL for (int i = 0; i < 7; i++) sum = float_add(float_multiply(sum, x), lower[i]);
        return sum;
    }
};

template <> struct Exponential<u64> {
    static constexpr u64 ONE = 0x3ffull << 52, LIMIT = 0x408618ull << 40, LOG2_E = 0x3ff71547652b82fe, ROUNDER = 0x4338ull << 48;
    static constexpr u64 MINUS_LN_2_HIGH = 0xbfe62e42fee00000, MINUS_LN_2_LOW = 0xbdea39ef35793c76;
    static constexpr int FRACTION_BITS = 52;

    static DEVICE u64 series(u64 x) {
        const u64 lower[] = {
            0x3e21eed8eff8d898, 0x3e5ae64567f544e4, 0x3e927e4fb7789f5c, 0x3ec71de3a556c734, 0x3efa01a01a01a01a,
            0x3f2a01a01a01a01a, 0x3f56c16c16c16c17, 0x3f81111111111111, 0x3fa5555555555555, 0x3fc5555555555555,
            0x3feull << 52, ONE, ONE,
        };
        u64 sum = 0x3de6124613a86d09;
        UNROLL for (int i = 0; i < 13; i++) sum = float_add(float_multiply(sum, x), lower[i]);
        return sum;
    }
};

template <class V> struct LogSumExp {
    STATISTIC(2)
    using E = Exponential<V>;

    static DEVICE V exponential(V power) {
        const V rounded = float_add(float_multiply(power, E::LOG2_E), E::ROUNDER);
        const V twos = float_subtract<V>(rounded, E::ROUNDER);
        const V rest = float_add(float_add(power, float_multiply(twos, E::MINUS_LN_2_HIGH)), float_multiply(twos, E::MINUS_LN_2_LOW));
        return (power & ~SIGN_BIT<V>) < E::LIMIT ? E::series(rest) + (rounded << E::FRACTION_BITS) : 0;
    }

    static DEVICE P leaf(Keys, V x, u64) { return {{x, 0}}; }
    static DEVICE P join(Keys keys, P a, P b, Shares<V>) {
        const bool swaps = keys.of(b.slots[0], true) < keys.of(a.slots[0], true);
        const V high = swaps ? b.slots[0] : a.slots[0], low = swaps ? a.slots[0] : b.slots[0];
        const V others = float_add(swaps ? a.slots[1] : b.slots[1], E::ONE);
        const V term = float_multiply(others, exponential(float_subtract(low, high)));
        return {{high, float_add(swaps ? b.slots[1] : a.slots[1], term)}};
    }
};
