// Values as plain bits, and their places in 16-byte vectors. Floats are bits too.

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct u128 {
    u64 low, high;
};

template <int BYTES> struct Unsigned { using Type = u32; };
template <> struct Unsigned<8> { using Type = u64; };
template <> struct Unsigned<16> { using Type = u128; };

// A value of so many bytes, extended with zeros if it has fewer than four.
template <int BYTES> using Bits = typename Unsigned<BYTES>::Type;

template <bool TAKES_FIRST, class First, class Second> struct Choice { using Type = First; };
template <class First, class Second> struct Choice<false, First, Second> { using Type = Second; };

struct Vector {
    u32 words[4];
};

constexpr u32 VECTOR_BYTES = 16;
constexpr u32 BLOCK_THREADS = 256;
