// Folds each tile of an array to one partial result. Neighbouring threads load neighbouring
// vectors, each folds its own, and the threads of a tile join theirs by shuffles. That is the
// tree's order, with no shared memory and no barrier.

struct TreeParameters {
    // The first tile's address in each input, at any multiple of the element's size.
    u64 inputs[2];
    u64 output;
    // How many vectors all the tiles have.
    u64 vectors;
    // As `KeyOrder` has them.
    u64 flip, negative_flip, infinity;
    // The index of the first tile's first element.
    u32 first_index;
    // The base-2 logarithm of the vectors in a tile, from 0 to 5.
    u32 tile_levels;
};

// How many vectors of an input each thread has in flight.
constexpr int TREE_STEPS = 2;

// A leaf is an element as a partial result. `allfold_plan::Leaf` describes the kinds.

template <class Format> struct Value : Format {
    static DEVICE Bits<Format::PARTIAL_BYTES> leaf(const TreeParameters&, Bits<Format::ELEMENT_BYTES> x, u32) {
        return Format::widen(x);
    }
};

template <int BYTES> struct Key {
    using Word = Bits<BYTES>;
    static constexpr int ELEMENT_BYTES = BYTES, PARTIAL_BYTES = sizeof(Word);
    static constexpr int SPARE_BITS = 8 * (PARTIAL_BYTES - BYTES);

    static DEVICE Word top(u64 mask) { return (Word)(mask >> (64 - 8 * PARTIAL_BYTES)); }

    static DEVICE Word leaf(const TreeParameters& p, Word x, u32) {
        x <<= SPARE_BITS;
        const Word flip = top(x & SIGN_BIT<Word> ? p.flip ^ p.negative_flip : p.flip);
        return (x & ~SIGN_BIT<Word>) > top(p.infinity) ? 0 : x ^ flip;
    }
};

DEVICE u64 from_halves(u32 low, u32 high) { return (u64)high << 32 | low; }
DEVICE u128 from_halves(u64 low, u64 high) { return {low, high}; }

template <int BYTES> struct IndexedKey {
    using Word = Bits<BYTES>;
    static constexpr int ELEMENT_BYTES = BYTES, PARTIAL_BYTES = 2 * sizeof(Word);

    static DEVICE Bits<PARTIAL_BYTES> leaf(const TreeParameters& p, Word x, u32 index) {
        return from_halves((Word)index, Key<BYTES>::leaf(p, x, index));
    }
};

template <int BYTES> struct Biased {
    using Word = Bits<BYTES>;
    static constexpr int ELEMENT_BYTES = BYTES, PARTIAL_BYTES = 2 * sizeof(Word);

    static DEVICE Bits<PARTIAL_BYTES> leaf(const TreeParameters& p, Word x, u32) {
        return from_halves(x ^ (Word)(p.flip >> (64 - 8 * BYTES)), (Word)0);
    }
};

DEVICE u64 from_later_thread(u64 value, u32 distance) {
    const u32 low = from_later_thread((u32)value, distance);
    return from_halves(low, from_later_thread((u32)(value >> 32), distance));
}

DEVICE u128 from_later_thread(u128 value, u32 distance) {
    const u64 low = from_later_thread(value.low, distance);
    return from_halves(low, from_later_thread(value.high, distance));
}

// The 16 bytes from `phase` in `a`, for elements of `BYTES`.
template <int BYTES> DEVICE Vector realigned(Vector a, Vector b, u32 phase) {
    u32 words[8];
    UNROLL for (int i = 0; i < 4; i++) words[i] = a.words[i], words[4 + i] = b.words[i];
    UNROLL for (int i = 0; i < 6; i++) words[i] = phase & 8 ? words[i + 2] : words[i];
    UNROLL for (int i = 0; i < 5; i++) words[i] = BYTES < 8 && phase & 4 ? words[i + 1] : words[i];
    const u32 bits = BYTES < 4 ? 8 * (phase & 3) : 0;
    UNROLL for (int i = 0; i < 4; i++) a.words[i] = (u32)(from_halves(words[i], words[i + 1]) >> bits);
    return a;
}

// The first `count` bytes of a vector, where the rest may be beyond the allocation.
DEVICE Vector load_start(u64 array, u64 offset_bytes, u32 count) {
    u64 low = 0, high = 0;
    NO_UNROLL while (count-- > 0) {
        high = high << 8 | low >> 56;
        low = low << 8 | load<1>(array, offset_bytes + count).words[0];
    }
    return {(u32)low, (u32)(low >> 32), (u32)high, (u32)(high >> 32)};
}

// The square of a float. That of a zero is -0, so only a tile of zeros sums to -0.
template <class Format> struct Square : Format {
    using Partial = Bits<Format::PARTIAL_BYTES>;

    static DEVICE Partial leaf(const TreeParameters&, Bits<Format::ELEMENT_BYTES> x, u32) {
        const Partial value = Format::widen(x);
        const Partial square = float_multiply(value, value);
        return value & ~SIGN_BIT<Partial> ? square : SIGN_BIT<Partial>;
    }
};

// With two inputs, `Product` multiplies their leaves.
template <class Leaf, class Op, int INPUTS = 1, class Product = void> struct Tree {
    static constexpr int ELEMENT_BYTES = Leaf::ELEMENT_BYTES, PARTIAL_BYTES = Leaf::PARTIAL_BYTES;
    static constexpr int LANES = VECTOR_BYTES / ELEMENT_BYTES;
    using Partial = Bits<PARTIAL_BYTES>;

    // The fold of `COUNT` lanes from `FIRST`. Lane 0 has `index`.
    template <int FIRST, int COUNT>
    static DEVICE Partial subtree(const TreeParameters& p, const Vector* vectors, u32 index) {
        if constexpr (COUNT > 1) {
            const Partial left = subtree<FIRST, COUNT / 2>(p, vectors, index);
            return Op::combine(left, subtree<FIRST + COUNT / 2, COUNT / 2>(p, vectors, index));
        } else {
            Partial term = Leaf::leaf(p, lane<ELEMENT_BYTES>(vectors, FIRST), index + FIRST);
            if constexpr (INPUTS == 2) {
                term = Product::combine(term, Leaf::leaf(p, lane<ELEMENT_BYTES>(vectors + 1, FIRST), 0));
            }
            return term;
        }
    }

    static DEVICE void read(const TreeParameters& p, u64 first, Vector (*vectors)[INPUTS]) {
        u64 offsets_bytes[TREE_STEPS];
        UNROLL for (int step = 0; step < TREE_STEPS; step++) {
            // Threads beyond the end must join the shuffles, so they read the last vector again.
            const u64 index = first + step * BLOCK_THREADS;
            offsets_bytes[step] = (index < p.vectors ? index : p.vectors - 1) * VECTOR_BYTES;
            UNROLL for (int i = 0; i < INPUTS; i++) vectors[step][i] = load(p.inputs[i] & ~15ull, offsets_bytes[step]);
        }
        UNROLL for (int i = 0; i < INPUTS; i++) {
            const u32 phase = p.inputs[i] & 15;
            if (ELEMENT_BYTES < VECTOR_BYTES && phase != 0) {
                // The next thread has asked for the same vectors, so they come from the cache.
                UNROLL for (int step = 0; step < TREE_STEPS; step++) {
                    const u64 array = p.inputs[i] & ~15ull, at = offsets_bytes[step] + VECTOR_BYTES;
                    const Vector next = at < p.vectors * VECTOR_BYTES ? load(array, at) : load_start(array, at, phase);
                    vectors[step][i] = realigned<ELEMENT_BYTES>(vectors[step][i], next, phase);
                }
            }
        }
    }

    static DEVICE void run(const TreeParameters& p) {
        constexpr u64 BLOCK_VECTORS = TREE_STEPS * BLOCK_THREADS;
        const u32 tile_vectors = 1u << p.tile_levels;
        NO_UNROLL for (u64 start = block_index() * BLOCK_VECTORS; start < p.vectors; start += block_count() * BLOCK_VECTORS) {
            const u64 first = start + thread_index();
            Vector vectors[TREE_STEPS][INPUTS];
            read(p, first, vectors);
            Partial totals[TREE_STEPS];
            UNROLL for (int step = 0; step < TREE_STEPS; step++) {
                const u32 index = p.first_index + (u32)(first + step * BLOCK_THREADS) * LANES;
                totals[step] = subtree<0, LANES>(p, vectors[step], index);
            }
            NO_UNROLL for (u32 distance = 1; distance < tile_vectors; distance *= 2) {
                UNROLL for (int step = 0; step < TREE_STEPS; step++) {
                    totals[step] = Op::combine(totals[step], from_later_thread(totals[step], distance));
                }
            }
            UNROLL for (int step = 0; step < TREE_STEPS; step++) {
                const u64 index = first + step * BLOCK_THREADS;
                if (index < p.vectors && (thread_index() & (tile_vectors - 1)) == 0) {
                    store_value<PARTIAL_BYTES>(p.output, index >> p.tile_levels, totals[step]);
                }
            }
        }
    }
};
