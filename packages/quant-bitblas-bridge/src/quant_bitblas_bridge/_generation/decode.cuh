// Expands one thread's codes, for the types whose decoders in BitBLAS are missing, wrong or a code at a time.
// BitBLAS's templates call it where they would call their own. The generator defines, ahead of this text:
//   kBits, kKind, kRescale  the type of weight, and whether zero points are subtracted after scaling
//   place(e)                where code e lies among the thread's codes
//   entry(i)                a table's values, as bits of the activations' type
//   kShift, kGain           what moves a float8's bits and exponent to those of the activations' type
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace bridge {

#define BRIDGE_INLINE __device__ __forceinline__

template <typename To, typename From>
BRIDGE_INLINE To as(const From& value) {
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}

template <int kCodes>
struct Codes {
    uint32_t words[(kCodes * kBits + 31) / 32] = {};

    BRIDGE_INLINE explicit Codes(const void* packed) { memcpy(words, packed, kCodes * kBits / 8); }

    // Codes a and b in the low bits of bytes 0 and 2. All other bits are left over from their neighbours.
    BRIDGE_INLINE uint32_t pair(int a, int b) const {
        const int i = place(a) * kBits, j = place(b) * kBits;
        return __byte_perm(words[i / 32] >> i % 8, words[j / 32] >> j % 8, i % 32 / 8 | (4 + j % 32 / 8) << 8);
    }
};

constexpr uint32_t kMask = (1 << kBits) - 1;
// Narrow signed codes are stored with an offset, and int8 is in two's complement: flipping its sign gives the same.
constexpr int kMiddle = kKind == kSigned && kBits > 1 ? 1 << (kBits - 1) : 0;
constexpr uint32_t kFlip = kKind == kSigned && kBits == 8 ? 0x80 : 0;
constexpr bool kPlusOrMinus = kKind == kSigned && kBits == 1;

template <typename T>
struct Traits;
template <>
struct Traits<half_t> {
    using Pair = __half2;
    static constexpr uint32_t kWhole = 0x64006400;  // 1024, where a mantissa's last bit counts 1
    static BRIDGE_INLINE Pair rounded(float a, float b) { return __floats2half2_rn(a, b); }
};
template <>
struct Traits<bfloat16_t> {
    using Pair = __nv_bfloat162;
    static constexpr uint32_t kWhole = 0x43004300;  // 128
    static BRIDGE_INLINE Pair rounded(float a, float b) { return __floats2bfloat162_rn(a, b); }
};

// One byte of four entries of the table.
__device__ constexpr uint32_t plane(int first, int shift) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) word |= (entry(first + i) >> shift & 0xff) << 8 * i;
    return word;
}

// A byte of the entries that four nibbles choose. The table stays in registers, since prmt selects among 8 bytes.
template <int kAt>
BRIDGE_INLINE uint32_t looked_up(uint32_t nibbles) {
    constexpr uint32_t a = plane(0, kAt), b = plane(4, kAt), c = plane(8, kAt), d = plane(12, kAt);
    const uint32_t low = nibbles & 0x7777;
    return __byte_perm(__byte_perm(a, b, low), __byte_perm(c, d, low), 0x3210 | (nibbles & 0x8888) >> 1);
}

// Values 2i and 2i + 1.
template <typename T, typename Pair = typename Traits<T>::Pair>
BRIDGE_INLINE Pair values(const Codes<8>& codes, int i) {
    using Own = Traits<T>;
    if constexpr (kKind == kTable) {
        const uint32_t nibbles = codes.words[0] >> i / 2 * 16;
        return as<Pair>(__byte_perm(looked_up<0>(nibbles), looked_up<8>(nibbles), i % 2 ? 0x7362 : 0x5140));
    }
    const uint32_t both = (codes.pair(2 * i, 2 * i + 1) & kMask * 0x10001) ^ kFlip * 0x10001;
    if constexpr (kKind == kFloat) {
        const uint32_t moved = (both & 0x00800080) << 8 | (both & 0x007f007f) << kShift;
        return __hmul2(as<Pair>(moved), Own::rounded(kGain, kGain));
    } else if constexpr (kBits == 8 && Own::kWhole == Traits<bfloat16_t>::kWhole) {  // too wide for its mantissa
        constexpr float kOffset = 0x1p23f + kMiddle;
        return Own::rounded(as<float>(0x4b000000 | (both & 0xff)) - kOffset, as<float>(0x4b000000 | both >> 16) - kOffset);
    } else {
        const uint32_t offset = Own::kWhole + (kMiddle + kPlusOrMinus) * 0x10001;
        return __hsub2(as<Pair>(Own::kWhole | both << kPlusOrMinus), as<Pair>(offset));
    }
}

template <typename T, typename Pair = typename Traits<T>::Pair>
BRIDGE_INLINE Pair twice(const T* value) {
    return as<Pair>(as<uint16_t>(*value) * 0x10001u);
}

template <typename T, typename Finish>
BRIDGE_INLINE void expand(const void* packed, T* out, Finish finish) {
    const Codes<8> codes(packed);
#pragma unroll
    for (int i = 0; i < 4; ++i) reinterpret_cast<uint32_t*>(out)[i] = as<uint32_t>(finish(values<T>(codes, i)));
}

template <typename T>
BRIDGE_INLINE void decode(const void* packed, T* out) {
    expand(packed, out, [](auto value) { return value; });
}

template <typename T>
BRIDGE_INLINE void decode(const void* packed, T* out, const T* scale) {
    expand(packed, out, [=](auto value) { return __hmul2(value, twice(scale)); });
}

template <typename T>
BRIDGE_INLINE void decode(const void* packed, T* out, const T* scale, const T* zero) {
    expand(packed, out, [=](auto value) {
        if constexpr (kRescale) return __hfma2(value, twice(scale), __hneg2(twice(zero)));
        else return __hmul2(__hsub2(value, twice(zero)), twice(scale));
    });
}

// With quantized zero points. One of the templates also passes the number of codes.
template <typename T>
BRIDGE_INLINE void decode(const void* packed, T* out, const T* scale, const uint8_t* zero, int = 8) {
    const float whole = as<float>(0x4b000000u | *zero) - 0x1p23f;
    const auto both = Traits<T>::rounded(whole, whole);
    expand(packed, out, [=](auto value) { return __hmul2(__hsub2(value, both), twice(scale)); });
}

BRIDGE_INLINE void decode(const void* packed, signed char* out) {
    const Codes<16> codes(packed);
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
        uint32_t four = __byte_perm(codes.pair(i, i + 2), codes.pair(i + 1, i + 3), 0x6240) & kMask * 0x01010101;
        // With 128 added and taken away again, no byte borrows from the next.
        if constexpr (kKind == kSigned && kBits < 8)
            four = ((four << kPlusOrMinus) + (0x80u - kMiddle - kPlusOrMinus) * 0x01010101) ^ 0x80808080;
        reinterpret_cast<uint32_t*>(out)[i / 4] = four;
    }
}

}  // namespace bridge
