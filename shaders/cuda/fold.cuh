// The fold of up to eight operands. A thread takes one unit at a time: a vector of elements, or
// the one, two or four vectors that hold their partial results.
//
// The operands' number and layouts are parameters, so one kernel serves a type and an operation.
// Every branch on them goes the same way in all threads.

// Every address is a multiple of 16.
struct FoldParameters {
    u64 inputs[8];
    // The bits of each input's weight, as a partial result. Only some kernels read them.
    u64 weights[8];
    // It may be one of the inputs, if their layouts are alike.
    u64 output;
    u64 units;
    u32 input_count;
    // Bit `i` is set when input `i` holds partial results.
    u32 partial_inputs;
    u32 finish;
    // What finishing divides by, unless it is 1.
    u32 divisor;
};

// Only an average is ever divided, and the others are shorter without that code.
template <class Format> struct Undivided : Format {
    template <class T> static DEVICE T divide(T x, u32) { return x; }
};

DEVICE u64 first_unit() { return (u64)block_index() * BLOCK_THREADS + thread_index(); }
DEVICE u64 unit_stride() { return (u64)block_count() * BLOCK_THREADS; }

// A partial result as it is stored. The sum of one f16 widens the result of a narrower wire, whose
// NaN must be the canonical one.
template <class Format, class Op, class T> DEVICE T stored(Format, Op, T x) { return x; }
DEVICE u32 stored(Undivided<F16>, FloatAdd, u32 x) { return F32::narrow(x); }

template <class Format, class Op, bool IS_WEIGHTED = false> struct Fold {
    static constexpr int ELEMENT_BYTES = Format::ELEMENT_BYTES, PARTIAL_BYTES = Format::PARTIAL_BYTES;
    static constexpr int LANES = VECTOR_BYTES / ELEMENT_BYTES, PARTS = PARTIAL_BYTES / ELEMENT_BYTES;

    using Partial = Bits<PARTIAL_BYTES>;

    struct Unit {
        Partial lanes[LANES];
    };

    static DEVICE void combine(Unit& left, const Unit& right) {
        UNROLL for (int i = 0; i < LANES; i++) left.lanes[i] = Op::combine(left.lanes[i], right.lanes[i]);
    }

    static DEVICE Unit unpack(const Vector* vectors, bool is_partial, u64 weight) {
        Unit unit;
        if (is_partial) {
            UNROLL for (int i = 0; i < LANES; i++) unit.lanes[i] = lane<PARTIAL_BYTES>(vectors, i);
        } else {
            UNROLL for (int i = 0; i < LANES; i++) unit.lanes[i] = Format::widen(lane<ELEMENT_BYTES>(vectors, i));
        }
        if constexpr (IS_WEIGHTED) {
            UNROLL for (int i = 0; i < LANES; i++) unit.lanes[i] = float_multiply(unit.lanes[i], (Partial)weight);
        }
        return unit;
    }

    // The subtree of up to four operands from `first`, which is 0 or 4. All their loads are in
    // flight before the first is used. Eight at once would halve the threads that a card can hold.
    static DEVICE Unit subtree(const FoldParameters& p, u32 first, u64 index) {
        const u32 count = p.input_count - first;
        Vector vectors[4][PARTS];
        bool is_partial[4];
        u64 weights[4] = {};
        UNROLL for (u32 i = 0; i < 4; i++) {
            if constexpr (IS_WEIGHTED) {
                const u64 low = p.weights[i], high = p.weights[4 + i];
                weights[i] = first ? high : low;
            }
            is_partial[i] = PARTS > 1 && p.partial_inputs >> first >> i & 1;
            if (i == 0 || i < count) {
                // A variable index would move the parameters to local memory.
                const u64 low = p.inputs[i], high = p.inputs[4 + i], input = first ? high : low;
                const u64 offset_bytes = index * VECTOR_BYTES * (is_partial[i] ? PARTS : 1);
                vectors[i][0] = load(input, offset_bytes);
                if (is_partial[i]) {
                    UNROLL for (int part = 1; part < PARTS; part++) {
                        vectors[i][part] = load(input, offset_bytes + part * VECTOR_BYTES);
                    }
                }
            }
        }
        Unit left = unpack(vectors[0], is_partial[0], weights[0]);
        if (count > 1) combine(left, unpack(vectors[1], is_partial[1], weights[1]));
        if (count > 2) {
            Unit right = unpack(vectors[2], is_partial[2], weights[2]);
            if (count > 3) combine(right, unpack(vectors[3], is_partial[3], weights[3]));
            combine(left, right);
        }
        return left;
    }

    static DEVICE void write(const FoldParameters& p, u64 index, Unit unit) {
        Vector vectors[PARTS] = {};
        if (p.divisor > 1) {
            UNROLL for (int i = 0; i < LANES; i++) unit.lanes[i] = Format::divide(unit.lanes[i], p.divisor);
        }
        // Where the layouts are alike, narrowing changes only a NaN, whose payload is free.
        if (PARTS == 1 || p.finish) {
            UNROLL for (int i = 0; i < LANES; i++) set_lane<ELEMENT_BYTES>(vectors, i, Format::narrow(unit.lanes[i]));
            store(p.output, index * VECTOR_BYTES, vectors[0]);
        } else {
            UNROLL for (int i = 0; i < LANES; i++) set_lane<PARTIAL_BYTES>(vectors, i, stored(Format{}, Op{}, unit.lanes[i]));
            UNROLL for (int part = 0; part < PARTS; part++) {
                store(p.output, (index * PARTS + part) * VECTOR_BYTES, vectors[part]);
            }
        }
    }

    static DEVICE Unit total(const FoldParameters& p, u64 index) {
        Unit total = {};
        u32 first = 0;
        NO_UNROLL do {
            const Unit next = subtree(p, first, index);
            if (first == 0) {
                total = next;
            } else {
                combine(total, next);
            }
            first += 4;
        } while (first < p.input_count);
        return total;
    }

    static DEVICE void run(const FoldParameters& p) {
        NO_UNROLL for (u64 index = first_unit(); index < p.units; index += unit_stride()) {
            write(p, index, total(p, index));
        }
    }
};
