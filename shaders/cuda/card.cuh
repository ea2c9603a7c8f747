// All that the kernels ask of the card. The stand-in in tests/cuda-rig has its own version of
// this file, and compiles the others as they are.

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#define ENTRY(name, Parameters, ...)                                                     \
    extern "C" __global__ void __launch_bounds__(BLOCK_THREADS) name(const Parameters p) { \
        __VA_ARGS__(p);                                                                  \
    }

// For a kernel that the compiler would spill to fit one more block onto a multiprocessor.
#define ROOMY_ENTRY(name, Parameters, ...)                                                    \
    extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 2) name(const Parameters p) { \
        __VA_ARGS__(p);                                                                       \
    }

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }

// The value of the thread `distance` further on in the warp, all of whose threads must ask.
DEVICE u32 from_later_thread(u32 value, u32 distance) {
    return __shfl_down_sync(0xffffffffu, value, distance);
}

// Each access is aligned to its size, and stays in the allocation that `array` points into. The
// value is at the start of the vector, and zeros follow it.
template <int BYTES = VECTOR_BYTES> DEVICE Vector load(u64 array, u64 offset_bytes) {
    const u64 address = array + offset_bytes;
    u32 x, y = 0, z = 0, w = 0;
    if constexpr (BYTES == 1) {
        asm volatile("ld.global.u8 %0, [%1];" : "=r"(x) : "l"(address));
    } else if constexpr (BYTES == 2) {
        asm volatile("ld.global.u16 %0, [%1];" : "=r"(x) : "l"(address));
    } else if constexpr (BYTES == 4) {
        asm volatile("ld.global.u32 %0, [%1];" : "=r"(x) : "l"(address));
    } else if constexpr (BYTES == 8) {
        asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(x), "=r"(y) : "l"(address));
    } else {
        static_assert(BYTES == VECTOR_BYTES);
        asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(address));
    }
    return {x, y, z, w};
}

template <int BYTES = VECTOR_BYTES> DEVICE void store(u64 array, u64 offset_bytes, Vector v) {
    const u64 address = array + offset_bytes;
    const u32 x = v.words[0], y = v.words[1], z = v.words[2], w = v.words[3];
    if constexpr (BYTES == 1) {
        asm volatile("st.global.u8 [%0], %1;" : : "l"(address), "r"(x));
    } else if constexpr (BYTES == 2) {
        asm volatile("st.global.u16 [%0], %1;" : : "l"(address), "r"(x));
    } else if constexpr (BYTES == 4) {
        asm volatile("st.global.u32 [%0], %1;" : : "l"(address), "r"(x));
    } else if constexpr (BYTES == 8) {
        asm volatile("st.global.v2.u32 [%0], {%1, %2};" : : "l"(address), "r"(x), "r"(y));
    } else {
        asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" : : "l"(address), "r"(x), "r"(y), "r"(z), "r"(w));
    }
}

DEVICE void add_atomically(u64 array, u64 offset_bytes, u32 count) {
    asm volatile("red.global.add.u32 [%0], %1;" : : "l"(array + offset_bytes), "r"(count));
}

// With an explicit rounding mode the driver's compiler may not fuse an instruction, and without
// `.ftz` it keeps subnormals. A NaN result has any sign and payload.
#define FLOAT_OPERATION(name, instruction)                                        \
    DEVICE u32 name(u32 a, u32 b) {                                               \
        u32 result;                                                               \
        asm(instruction ".rn.f32 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));   \
        return result;                                                            \
    }                                                                             \
    DEVICE u64 name(u64 a, u64 b) {                                               \
        u64 result;                                                               \
        asm(instruction ".rn.f64 %0, %1, %2;" : "=l"(result) : "l"(a), "l"(b));   \
        return result;                                                            \
    }

FLOAT_OPERATION(float_add, "add")
FLOAT_OPERATION(float_multiply, "mul")
FLOAT_OPERATION(float_divide, "div")

DEVICE u32 f32_from_count(u32 count) { return __float_as_uint(__uint2float_rn(count)); }
DEVICE u64 f64_from_count(u32 count) { return __double_as_longlong(__uint2double_rn(count)); }

DEVICE u64 f64_from_u64(u64 whole) { return __double_as_longlong(__ull2double_rn(whole)); }

DEVICE u64 f64_from_f32(u32 single) {
    u64 wide;
    asm("cvt.f64.f32 %0, %1;" : "=l"(wide) : "r"(single));
    return wide;
}

DEVICE u32 f32_from_f16(u32 half) {
    u32 single;
    asm("cvt.f32.f16 %0, %1;" : "=r"(single) : "h"((u16)half));
    return single;
}

DEVICE u32 f16_from_f32(u32 single) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "r"(single));
    return half;
}
