// Folds, scans and counts the runs of an `allfold_plan::Grid`, a run for each thread. The types of
// the elements are parameters, so one entry point serves all that have values of its size.

struct LineParameters {
    // The input and the output are those of the grid's element 0.
    u64 input, scratch, output;
    // As `Keys` has them.
    u64 flip, negative_flip, infinity;
    // The slots of the grid.
    u32 lines, positions, run, runs;
    u32 start, line_step, position_step, turns;
    u32 upper_start, upper_line_step, upper_position_step, carries;
    u32 first_position_low, first_position_high, output_lead, unused;
    u32 shares[20];
    // An `Encoding` each, and the sizes of their elements. A size of 0 stands for the scratch.
    u32 input_encoding, input_bytes, output_encoding, output_bytes;
    u32 has_floats, is_exclusive;
};

// `encoding` in src/cuda/parameters.rs has the same numbers.
enum Encoding : u32 { UNSIGNED, SIGNED, IEEE, BF16, E4M3, E5M2 };

template <int BYTES> DEVICE Bits<BYTES> load_value(u64 array, u64 index) {
    const Vector vector = load<BYTES>(array, index * BYTES);
    return lane<BYTES>(&vector, 0);
}

template <class V> DEVICE V value_of(const LineParameters& p, V element) {
    const u32 word = (u32)element, encoding = p.input_encoding;
    if (encoding > SIGNED) {
        if (p.input_bytes == sizeof(V)) return element;
        const u32 single = p.input_bytes == 4 ? word
            : encoding == IEEE              ? F16::widen(word)
            : encoding == BF16              ? Bf16::widen(word)
            : encoding == E4M3              ? F8E4M3::widen(word)
                                            : F8E5M2::widen(word);
        return sizeof(V) == 8 ? (V)f64_from_f32(single) : single;
    }
    const V sign = (V)(encoding == SIGNED) << (8 * p.input_bytes - 1), whole = (element ^ sign) - sign;
    if (!p.has_floats) return whole;
    const V negative = encoding == SIGNED ? whole & SIGN_BIT<V> : 0, magnitude = negative ? 0 - whole : whole;
    return negative | (sizeof(V) == 8 ? (V)f64_from_u64(magnitude) : f32_from_count((u32)magnitude));
}

template <class V> DEVICE void store_element(const LineParameters& p, u32 index, V x) {
    const u32 encoding = p.output_encoding, word = (u32)x;
    if (p.output_bytes == sizeof(V)) {
        using Float = typename Choice<sizeof(V) == 8, F64, F32>::Type;
        store_value<sizeof(V)>(p.output, index, encoding == IEEE ? Float::narrow(x) : x);
    } else if (sizeof(V) == 4 && p.output_bytes == 2) {
        store_value<2>(p.output, index, encoding == IEEE ? F16::narrow(word) : encoding == BF16 ? Bf16::narrow(word) : word);
    } else if (sizeof(V) == 4) {
        store_value<1>(p.output, index, encoding == E4M3 ? F8E4M3::narrow(word) : encoding == E5M2 ? F8E5M2::narrow(word) : word);
    }
}

// One thread's run, which it reads in order.
template <class S> struct LineRun {
    using V = typename S::Value;
    using P = typename S::P;

    const LineParameters& p;
    u32 number, first, count, at, upper;
    // Elements come four at a time, so that several loads are in flight.
    V ahead[4];

    DEVICE LineRun(const LineParameters& p, u32 item) : p(p) {
        // Neighbouring threads take neighbours in memory: runs of a row, or columns.
        const u32 line = p.position_step == 1 ? item / p.runs : item % p.lines;
        number = p.position_step == 1 ? item % p.runs : item / p.lines;
        first = number * p.run;
        count = p.positions - first < p.run ? p.positions - first : p.run;
        at = p.start + line * p.line_step + first * p.position_step;
        upper = p.upper_start + line * p.upper_line_step + number * p.upper_position_step;
    }

    DEVICE Keys keys() const { return {p.flip, p.negative_flip, p.infinity}; }
    DEVICE u32 index(u32 step) const { return at + step * p.position_step; }

    template <int BYTES> DEVICE void read_ahead(u32 step) {
        const u64 offset_bytes = (u64)index(step) * BYTES;
        if (BYTES == 4 && p.position_step == 1 && step + 4 <= count && (p.input + offset_bytes) % VECTOR_BYTES == 0) {
            const Vector vector = load(p.input, offset_bytes);
            UNROLL for (int i = 0; i < 4; i++) ahead[i] = vector.words[i];
        } else {
            UNROLL for (int i = 0; i < 4; i++) ahead[i] = (V)load_value<BYTES>(p.input, index(step + i < count ? step + i : step));
        }
    }

    DEVICE P read(u32 step) {
        if (p.input_bytes == 0) {
            P partial;
            UNROLL for (int i = 0; i < P::COUNT; i++) partial.slots[i] = load_value<sizeof(V)>(p.scratch, index(step) * P::COUNT + i);
            return partial;
        }
        if (step % 4 == 0) {
            if (p.input_bytes == sizeof(V)) read_ahead<sizeof(V)>(step);
            else if (p.input_bytes == 4) read_ahead<4>(step);
            else if (p.input_bytes == 2) read_ahead<2>(step);
            else read_ahead<1>(step);
        }
        const V value = value_of(p, ahead[0]);
        UNROLL for (int i = 0; i < 3; i++) ahead[i] = ahead[i + 1];
        return S::leaf(keys(), value, from_halves(p.first_position_low, p.first_position_high) + first + step);
    }

    DEVICE void write(u32 index, P result) const {
        if (P::COUNT == 1 && p.output_bytes != 0) return store_element(p, index, result.slots[0]);
        UNROLL for (int i = 0; i < P::COUNT; i++) store_value<sizeof(V)>(p.scratch, index * P::COUNT + i, result.slots[i]);
    }
};

// Subtrees wait for their siblings here, as the carries of a binary counter do. It stays in
// registers, and serves 32 positions.
template <class T> struct Waiting {
    T entries[5] = {};

    DEVICE T pop() {
        const T top = entries[0];
        UNROLL for (int i = 0; i < 4; i++) entries[i] = entries[i + 1];
        return top;
    }

    DEVICE void push(T top) {
        UNROLL for (int i = 4; i > 0; i--) entries[i] = entries[i - 1];
        entries[0] = top;
    }
};

template <class S> struct FoldRun {
    using V = typename S::Value;

    static DEVICE void work(const LineParameters& p, LineRun<S>& run) {
        constexpr V HALF = (V)(sizeof(V) == 8 ? 0x3feull << 52 : 0x3f000000);
        Waiting<typename S::P> waiting;
        NO_UNROLL for (u32 step = 0; step < run.count; step++) {
            auto total = run.read(step);
            // The last position takes up all that waits.
            NO_UNROLL for (u32 carries = step + 1 == run.count ? step : step & ~(step + 1); carries != 0; carries &= carries - 1) {
                Shares<V> shares = {HALF, HALF};
                UNROLL for (int level = 0; level < 5; level++) {
                    const u32* words = p.shares + 4 * level;
                    if (run.first + step + 1 == p.positions && (carries & (0 - carries)) == 1u << level) {
                        shares = {(V)from_halves(words[0], words[1]), (V)from_halves(words[2], words[3])};
                    }
                }
                total = S::join(run.keys(), waiting.pop(), total, shares);
            }
            waiting.push(total);
        }
        run.write(run.upper, waiting.pop());
    }
};

// As wgsl/lines/scan.wgsl.
template <class S> struct ScanRun {
    using V = typename S::Value;

    static DEVICE V add(V a, V b) { return S::join({}, {{a}}, {{b}}, {}).slots[0]; }

    static DEVICE void work(const LineParameters& p, LineRun<S>& run) {
        const bool has_carry = p.carries != 0 && run.number + p.carries >= 2;
        V prefix = has_carry ? load_value<sizeof(V)>(p.scratch, run.upper - p.upper_position_step) : 0;
        // Each subtree, and the prefix sum before it.
        Waiting<Partial<V, 2>> waiting;
        NO_UNROLL for (u32 step = 0; step < run.count; step++) {
            Partial<V, 2> subtree = {{run.read(step).slots[0], prefix}};
            NO_UNROLL for (u32 carries = step; carries & 1; carries >>= 1) {
                const auto left = waiting.pop();
                subtree = {{add(left.slots[0], subtree.slots[0]), left.slots[1]}};
            }
            waiting.push(subtree);
            const bool is_above = step + 1 == p.run && p.carries != 0;
            const V next = is_above ? load_value<sizeof(V)>(p.scratch, run.upper) : add(subtree.slots[1], subtree.slots[0]);
            run.write(run.index(step), {{p.is_exclusive ? prefix : next}});
            prefix = next;
        }
    }
};

// As wgsl/lines/count.wgsl.
template <class S> struct CountRun {
    using V = typename S::Value;

    static DEVICE void work(const LineParameters& p, LineRun<S>& run) {
        const u32 bins = p.upper_line_step, counts = p.upper_start + run.number % p.upper_position_step * bins;
        const V least = load_value<sizeof(V)>(p.scratch, 0), greatest = load_value<sizeof(V)>(p.scratch, bins);
        u32 open = 0, count = 0;
        NO_UNROLL for (u32 step = 0; step < run.count; step++) {
            const V own = run.read(step).slots[0];
            if (own < least || greatest < own) continue;
            u32 bin = 0;
            NO_UNROLL for (u32 left = bins; left > 1; left -= left / 2) {
                bin += own < load_value<sizeof(V)>(p.scratch, bin + left / 2) ? 0 : left / 2;
            }
            if (bin != open && count != 0) add_atomically(p.scratch, 4ull * (counts + open), count), count = 0;
            open = bin, count++;
        }
        if (count != 0) add_atomically(p.scratch, 4ull * (counts + open), count);
    }
};

template <template <class> class Job, class S> DEVICE void run_lines(const LineParameters& p) {
    const u32 item = block_index() * BLOCK_THREADS + thread_index();
    if (item < p.lines * p.runs) {
        LineRun<S> run(p, item);
        Job<S>::work(p, run);
    }
}
