// From an item's codes to the left operand of a tensor-core product, in registers.
//
// The products compute Y^T = W^T X^T. Lane 4g + t holds outputs 2g and 2g + 1 of the tile, as the
// operand's rows g and g + 8, and inputs 2t, 2t + 1, 2t + 8 and 2t + 9 of each step of 16. A code
// becomes a float by being masked into the mantissa of a constant, an idea from FasterTransformer.
#pragma once

#include "variant.cuh"

namespace machete {

template <typename T>
using Pair = std::conditional_t<kIsHalf<T>, half2, nv_bfloat162>;

template <typename To, typename From>
__device__ __forceinline__ To bits_as(const From& from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <typename P>
__device__ __forceinline__ P both_low(P pair) {
    return P(pair.x, pair.x);
}
template <typename P>
__device__ __forceinline__ P both_high(P pair) {
    return P(pair.y, pair.y);
}

template <typename T>
__device__ __forceinline__ Pair<T> rounded(float low, float high) {
    if constexpr (kIsHalf<T>) return __floats2half2_rn(low, high);
    else return __floats2bfloat162_rn(low, high);
}

// (word & mask) ^ constant in one instruction. The compiler would use two, for its two immediates.
template <typename T>
__device__ __forceinline__ Pair<T> masked(uint32_t word, uint32_t mask, uint32_t constant) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(word), "r"(mask), "r"(constant));
    return bits_as<Pair<T>>(result);
}

// The codes at the bottom of each half of a word, exactly, but for an offset that is the same for all.
template <typename T, int kBits>
__device__ __forceinline__ Pair<T> offset_codes(uint32_t word) {
    constexpr uint32_t kMask = kBits == 4 ? 0x000F000F : 0x00FF00FF;
    if constexpr (kIsHalf<T>) return masked<T>(word, kMask, 0x64006400);       // 1024 + code
    else if constexpr (kBits == 4) return masked<T>(word, kMask, 0x43004300);  // 128 + code
    // bfloat16's mantissa holds seven bits. The eighth turns -256 into -128, and the sum is code - 128.
    else return __hadd2(masked<T>(word, 0x007F007F, 0x43004300), masked<T>(word, 0x00800080, 0xC380C380));
}

// A lane's codes of one item.
template <int kBits>
struct Codes {
    uint32_t words[2 * kBits];

    __device__ __forceinline__ void load(const char* item, int lane) {
#pragma unroll
        for (int i = 0; i < kBits / 2; ++i) {
            const uint4 four = reinterpret_cast<const uint4*>(item)[32 * i + lane];
            words[4 * i] = four.x, words[4 * i + 1] = four.y, words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
        }
    }
};

// The scales and zero points of a lane's two outputs in one group.
template <typename V>
struct Group {
    using T = typename V::T;
    static constexpr int kCount = V::kFine ? 4 : 1;  // a fine variant looks one up for every 32 inputs
    static constexpr int kSteps = kChunk / 16 / kCount;
    uint32_t scale_bits;
    Pair<T> zeros;

    __device__ __forceinline__ void load(const Matrix& w, const char* item, int lane, int number) {
        const int group = V::kFine ? number * w.groups / 4 : 0;
        const uint32_t* words = reinterpret_cast<const uint32_t*>(item + V::kCodeBytes) + 8 * group + lane / 4;
        scale_bits = words[0];
        zeros = offset_codes<T, V::kBits>(w.zero < 0 ? words[V::kFine ? 8 * w.groups : 8] : w.zero * 0x10001u);
        // float16 takes the second output's codes where they lie, as 1024 + 16 code.
        if constexpr (kIsHalf<T> && V::kBits == 4) zeros = __hadd2(zeros, bits_as<half2>(0xE3800000u));  // -960, 0
    }

    __device__ __forceinline__ float2 scales(const Matrix& w) const {
        if (w.bfloat_scales) return {__uint_as_float(scale_bits << 16), __uint_as_float(scale_bits & 0xFFFF0000u)};
        return __half22float2(bits_as<half2>(scale_bits));
    }

    // For weights that are scaled before the product, in the inputs' type.
    __device__ __forceinline__ void narrow_scales(const Matrix& w) {
        const float2 wide = kIsHalf<T>
                                ? float2{__uint_as_float(scale_bits << 16), __uint_as_float(scale_bits & 0xFFFF0000u)}
                                : __half22float2(bits_as<half2>(scale_bits));
        if (w.bfloat_scales == kIsHalf<T>) scale_bits = bits_as<uint32_t>(rounded<T>(wide.x, wide.y));
        asm("" : "+r"(scale_bits));  // or the compiler does this again for every step
    }

    // code - zero for one step, exactly.
    __device__ __forceinline__ void expand(const Codes<V::kBits>& codes, int step, Pair<T> (&pairs)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const Pair<T> zero = i % 2 ? both_high(zeros) : both_low(zeros);
            if constexpr (V::kBits == 8) {
                pairs[i] = __hsub2(offset_codes<T, 8>(codes.words[2 * step + i / 2] >> i % 2 * 8), zero);
            } else if (kIsHalf<T> && i % 2) {
                const Pair<T> high = masked<T>(codes.words[step] >> i / 2 * 8, 0x00F000F0, 0x64006400);
                pairs[i] = __hfma2(high, bits_as<Pair<T>>(0x2C002C00u), __hneg2(zero));  // 1/16
            } else {
                pairs[i] = __hsub2(offset_codes<T, 4>(codes.words[step] >> 4 * i), zero);
            }
        }
    }
};

// -1 for none. The kernel before may have written the choices, so wait for it first.
__device__ __forceinline__ int expert_of(const Product& p, int group) {
    const int64_t choice = p.choices ? __ldcg(reinterpret_cast<const long long*>(p.choices) + group) : 0;
    return choice >= 0 && choice < p.experts ? static_cast<int>(choice) : -1;
}

__device__ __forceinline__ int strip_count(const Matrix& w) { return (w.outputs - 1) / (kTile * kStripTiles) + 1; }

// Where an output of the first row goes, and how far on that of the next.
template <typename T>
struct Column {
    T* top;
    int stride;

    __device__ __forceinline__ Column(const Product& p, int output) {
        int start = 0, end = p.w.outputs;
#pragma unroll
        for (const int cut : p.cuts) output >= cut ? start = cut : end = min(end, cut);
        top = static_cast<T*>(p.y) + int64_t{start} * (p.groups * p.rows) + (output - start), stride = end - start;
    }
};

// Outputs `output` and the next of one row, with their bias already added.
template <typename T>
__device__ __forceinline__ void store_outputs(const Product& p, int group, int row, int output, float first,
                                              float second) {
    if (row >= p.rows || output >= p.w.outputs) return;
    const Column<T> column(p, output);
    T* to = column.top + static_cast<int64_t>(group * p.rows + row) * column.stride;
    const Pair<T> pair = rounded<T>(first, second);
    if (p.w.outputs % 2 == 0) {
        *reinterpret_cast<Pair<T>*>(to) = pair;
    } else {
        to[0] = pair.x;
        if (output + 1 < p.w.outputs) to[1] = pair.y;
    }
}

__device__ __forceinline__ float2 bias_of(const Matrix& w, int expert, int output) {
    if (!w.bias || expert < 0 || output >= w.outputs) return {0, 0};
    const float* own = w.bias + int64_t{expert} * w.outputs + output;
    return {own[0], output + 1 < w.outputs ? own[1] : 0};
}

}  // namespace machete
