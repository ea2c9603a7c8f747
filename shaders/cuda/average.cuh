// The average of floats whose sum may overflow. A unit whose sums are all finite takes the way of any
// fold. The others are folded again, a lane at a time, with no upper limit to the exponent.

// A value as the two planes of partial results have it. `allfold_plan::Reduction` describes them.
template <class T> struct Unbounded {
    // The square root of the scale, which is itself too large for a float, and its reciprocal.
    static constexpr T UP = sizeof(T) == 8 ? (1023ull + 544) << 52 : (127ull + 96) << 23;
    static constexpr T DOWN = sizeof(T) == 8 ? (1023ull - 544) << 52 : (127ull - 96) << 23;

    T rounded;
    // It has a meaning only if `rounded` is not finite.
    T scaled;

    static DEVICE T raised(T x) { return float_multiply(float_multiply(x, UP), UP); }

    DEVICE T lowered() const {
        return is_finite(rounded) ? float_multiply(float_multiply(rounded, DOWN), DOWN) : scaled;
    }

    // Each sum is scaled by itself, and only if it has to be, so a tiny value keeps all its bits
    // beside huge ones that cancel.
    DEVICE Unbounded plus(Unbounded other) const {
        const T sum = float_add(rounded, other.rounded), low = float_add(lowered(), other.lowered());
        return {is_finite(sum) ? sum : raised(low), low};
    }
};

template <class Format> struct Average {
    using Plain = Fold<Format, FloatAdd>;
    using Partial = typename Plain::Partial;
    using Sum = Unbounded<Partial>;
    static constexpr int ELEMENT_BYTES = Format::ELEMENT_BYTES, PARTIAL_BYTES = Format::PARTIAL_BYTES;
    static constexpr int LANES = Plain::LANES;

    template <int BYTES> static DEVICE Bits<BYTES> load_value(u64 array, u64 index) {
        const Vector vector = load<BYTES>(array, index * BYTES);
        return lane<BYTES>(&vector, 0);
    }

    // The tree over `COUNT` operands from `FIRST`, or as many of them as there are.
    template <int FIRST, int COUNT> static DEVICE Sum subtree(const FoldParameters& p, u64 element) {
        if constexpr (COUNT > 1) {
            const Sum left = subtree<FIRST, COUNT / 2>(p, element);
            if (p.input_count <= FIRST + COUNT / 2) return left;
            return left.plus(subtree<FIRST + COUNT / 2, COUNT / 2>(p, element));
        } else if (p.partial_inputs >> FIRST & 1) {
            const Partial rounded = load_value<PARTIAL_BYTES>(p.inputs[FIRST], element);
            if (is_finite(rounded)) return {rounded, rounded};
            return {rounded, load_value<PARTIAL_BYTES>(p.inputs[FIRST], p.units * LANES + element)};
        } else {
            const Partial value = Format::widen(load_value<ELEMENT_BYTES>(p.inputs[FIRST], element));
            return {value, value};
        }
    }

    static DEVICE void fold_element(const FoldParameters& p, u64 element) {
        const Sum sum = subtree<0, 8>(p, element);
        const bool fits = is_finite(sum.rounded);
        if (p.finish) {
            const Partial quotient = Format::divide(fits ? sum.rounded : sum.scaled, p.divisor);
            store_value<ELEMENT_BYTES>(p.output, element, Format::narrow(fits ? quotient : Sum::raised(quotient)));
        } else {
            store_value<PARTIAL_BYTES>(p.output, element, sum.rounded);
            if (!fits) store_value<PARTIAL_BYTES>(p.output, p.units * LANES + element, sum.scaled);
        }
    }

    static DEVICE void run(const FoldParameters& p) {
        NO_UNROLL for (u64 index = first_unit(); index < p.units; index += unit_stride()) {
            const typename Plain::Unit total = Plain::total(p, index);
            bool fits = true;
            UNROLL for (int i = 0; i < LANES; i++) fits &= is_finite(total.lanes[i]);
            if (fits) {
                Plain::write(p, index, total);
            } else {
                NO_UNROLL for (int i = 0; i < LANES; i++) fold_element(p, index * LANES + i);
            }
        }
    }
};
