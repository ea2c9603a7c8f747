// The entry points. `Entry` in src/cuda/entry.rs chooses among them by name.

#define FOLD(name, ...) ENTRY(fold_##name, FoldParameters, Fold<__VA_ARGS__>::run)
#define TREE(name, ...) ENTRY(tree_##name, TreeParameters, Tree<__VA_ARGS__>::run)

#define FLOATS(type, Format)                                      \
    FOLD(sum_##type, Undivided<Format>, FloatAdd)                 \
    FOLD(prod_##type, Undivided<Format>, FloatMultiply)           \
    FOLD(min_##type, Undivided<Format>, FloatExtreme<false>)      \
    FOLD(max_##type, Undivided<Format>, FloatExtreme<true>)       \
    TREE(sum_##type, Value<Format>, FloatAdd)                     \
    TREE(dot_##type, Value<Format>, FloatAdd, 2, FloatMultiply)   \
    TREE(norm_##type, Square<Format>, FloatAdd)                   \
    TREE(prod_##type, Value<Format>, FloatMultiply)

FLOATS(f16, F16)
FLOATS(bf16, Bf16)
FLOATS(f32, F32)
FLOATS(f64, F64)

// No sum of f16 overflows f32.
FOLD(avg_f16, F16, FloatAdd)
ENTRY(fold_avg_bf16, FoldParameters, Average<Bf16>::run)
ENTRY(fold_avg_f32, FoldParameters, Average<F32>::run)
ENTRY(fold_avg_f64, FoldParameters, Average<F64>::run)

#define FLOAT8(type, Format)                                 \
    FOLD(sum_##type, Undivided<Format>, FloatAdd)            \
    FOLD(prod_##type, Undivided<Format>, FloatMultiply)      \
    FOLD(min_##type, Undivided<Format>, FloatExtreme<false>) \
    FOLD(max_##type, Undivided<Format>, FloatExtreme<true>)  \
    FOLD(avg_##type, Format, FloatAdd)

FLOAT8(f8e4m3, F8E4M3)
FLOAT8(f8e5m2, F8E5M2)

FOLD(weighted_sum_f8e4m3, Undivided<F8E4M3>, FloatAdd, true)
FOLD(weighted_sum_f8e5m2, Undivided<F8E5M2>, FloatAdd, true)
FOLD(weighted_sum_f16, Undivided<F16>, FloatAdd, true)
FOLD(weighted_sum_bf16, Undivided<Bf16>, FloatAdd, true)
FOLD(weighted_sum_f32, Undivided<F32>, FloatAdd, true)
FOLD(weighted_sum_f64, Undivided<F64>, FloatAdd, true)
FOLD(weighted_avg_f32, Undivided<F32>, SaturatingAdd, true)
FOLD(weighted_avg_f64, Undivided<F64>, SaturatingAdd, true)

#define PACKED(name, bytes, ...) FOLD(name, Integer<Integer<bytes>::PARTIAL_BYTES>, Packed<bytes, __VA_ARGS__>)

#define INTEGERS(bits, bytes)                                        \
    PACKED(sum_u##bits, bytes, Add)                                  \
    PACKED(prod_u##bits, bytes, Multiply)                            \
    PACKED(min_u##bits, bytes, Least<>)                              \
    PACKED(max_u##bits, bytes, Least<~0ull>)                         \
    PACKED(min_i##bits, bytes, Least<1ull << (bits - 1)>)            \
    PACKED(max_i##bits, bytes, Least<~(1ull << (bits - 1))>)         \
    FOLD(avg_u##bits, ExactSum<bytes, false>, Add)                   \
    FOLD(avg_i##bits, ExactSum<bytes, true>, Add)                    \
    TREE(sum_u##bits, Value<Integer<bytes>>, Add)                    \
    TREE(dot_u##bits, Value<Integer<bytes>>, Add, 2, Multiply)       \
    TREE(prod_u##bits, Value<Integer<bytes>>, Multiply)              \
    TREE(key_u##bits, Key<bytes>, Least<>)                           \
    TREE(indexed_key_u##bits, IndexedKey<bytes>, Least<>)            \
    TREE(biased_u##bits, Biased<bytes>, Add)

INTEGERS(8, 1)
INTEGERS(16, 2)
INTEGERS(32, 4)
INTEGERS(64, 8)

FOLD(and_bits, Integer<4>, And)
FOLD(or_bits, Integer<4>, Or)
FOLD(xor_bits, Integer<4>, Xor)

// For the levels above the first.
TREE(sum_u128, Value<Integer<16>>, Add)
TREE(least_u32, Value<Integer<4>>, Least<>)
TREE(least_u64, Value<Integer<8>>, Least<>)
TREE(least_u128, Value<Integer<16>>, Least<>)

#define LINES(name, Job, ...) ROOMY_ENTRY(lines_##name, LineParameters, run_lines<Job, __VA_ARGS__>)

#define LINES_OF_SIZE(bits)                                           \
    LINES(sum_f##bits, FoldRun, Plain<u##bits, FloatAdd>)             \
    LINES(prod_f##bits, FoldRun, Plain<u##bits, FloatMultiply>)       \
    LINES(squares_f##bits, FoldRun, Squares<u##bits>)                 \
    LINES(moments_f##bits, FoldRun, Moments<u##bits>)                 \
    LINES(logsumexp_f##bits, FoldRun, LogSumExp<u##bits>)             \
    LINES(summary_f##bits, FoldRun, Summary<u##bits>)                 \
    LINES(scan_f##bits, ScanRun, Plain<u##bits, FloatAdd>)            \
    LINES(sum_u##bits, FoldRun, Plain<u##bits, Add>)                  \
    LINES(prod_u##bits, FoldRun, Plain<u##bits, Multiply>)            \
    LINES(scan_u##bits, ScanRun, Plain<u##bits, Add>)                 \
    LINES(key_u##bits, FoldRun, LeastKey<u##bits>)                    \
    LINES(first_key_u##bits, FoldRun, FirstLeastKey<u##bits>)         \
    LINES(count_u##bits, CountRun, LeastKey<u##bits>)

LINES_OF_SIZE(32)
LINES_OF_SIZE(64)
LINES(key_sum_u64, FoldRun, KeySum<u64>)
