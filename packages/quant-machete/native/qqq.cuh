// QQQ's arithmetic: codes to int8 weights, activations to int8, and int32 sums to outputs.
//
// Lane 4g + t holds outputs 2g and 2g + 1 of a tile, in the low and high halves of its bytes. Its word s holds
// inputs 16s + 4t to 16s + 4t + 3, so two words make the left operand of a product of depth 32.
#pragma once

#include "expand.cuh"

namespace machete {

// A lane's share of an item. Clamping costs half as much again, and a quantizer's weights seldom need it.
template <bool kGroups, bool kClamps>
struct QqqItem {
    static constexpr int kCodeBytes = kTile * kChunk / 2;
    static constexpr int kBytes = kCodeBytes + kGroups * 2 * kTile;
    Codes<4> codes;
    half2 scales;

    __device__ __forceinline__ void load(const char* item, int lane) {
        codes.load(item, lane);
        if constexpr (kGroups) scales = reinterpret_cast<const half2*>(item + kCodeBytes)[lane / 4];
    }

    // From 1024 to 2048, float16 counts in ones. So the sum with 1280 is the only rounding, to even, and leaves
    // the weight in its low byte. QQQ's own kernel rounds by such a sum too.
    static __device__ __forceinline__ uint32_t scaled(half2 centred, half2 scale) {
        half2 sum = __hfma2(centred, scale, bits_as<half2>(0x65006500u));
        if constexpr (kClamps) sum = __hmin2(__hmax2(sum, bits_as<half2>(0x64806480u)), bits_as<half2>(0x657F657Fu));
        return bits_as<uint32_t>(sum);
    }

    __device__ __forceinline__ void widen(int step, Operand& a) const {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const uint32_t word = codes.words[2 * step + i];
            if constexpr (kGroups) {
                uint32_t even[2], odd[2];
#pragma unroll
                for (int j = 0; j < 2; ++j) {
                    const half2 low = masked<half>(word >> 8 * j, 0x000F000F, 0x64006400);   // 1024 + code
                    const half2 high = masked<half>(word >> 8 * j, 0x00F000F0, 0x54005400);  // 64 + code
                    even[j] = scaled(__hsub2(low, bits_as<half2>(0x64086408u)), both_low(scales));
                    odd[j] = scaled(__hsub2(high, bits_as<half2>(0x54805480u)), both_high(scales));
                }
                a[2 * i] = __byte_perm(even[0], even[1], 0x6240), a[2 * i + 1] = __byte_perm(odd[0], odd[1], 0x6240);
            } else {
                a[2 * i] = bits_as<uint32_t>(masked<half>(word << 4, 0xF0F0F0F0, 0x80808080));
                a[2 * i + 1] = bits_as<uint32_t>(masked<half>(word, 0xF0F0F0F0, 0x80808080));
            }
        }
    }
};

template <typename Use>
void with_item(const Matrix& w, bool clamps, Use use) {
    if (!w.groups) use(QqqItem<false, false>{});
    else clamps ? use(QqqItem<true, true>{}) : use(QqqItem<true, false>{});
}

// Divides a row's values by its scale, and rounds them to whole numbers.
template <typename T>
struct Divider {
    float scale, boost, divisor, reciprocal;

    // `largest` is the bits of a float. Compared as integers, those let a NaN win, and so reach the row's outputs.
    __device__ __forceinline__ explicit Divider(uint32_t largest) {
        scale = __uint_as_float(largest) / 127;
        boost = !kIsHalf<T> && scale < 0x1p-64f ? 0x1p64f : 1;  // or the reciprocal could overflow
        divisor = scale * boost;
        reciprocal = scale > 0 ? 1 / divisor : 0;
    }

    // One correction by the remainder gives the quotient that a division would (Markstein). It is in the low byte.
    __device__ __forceinline__ uint32_t operator()(float value) const {
        value *= boost;
        const float guess = value * reciprocal;
        float quotient = fmaf(fmaf(-guess, divisor, value), reciprocal, guess);
        if constexpr (sizeof(T) == 4) quotient = fminf(fmaxf(quotient, -128), 127);  // a subnormal scale is coarse
        return __float_as_uint(quotient + 0x1.8p23f);
    }
};

// Eight neighbouring values of a row.
template <typename T>
struct Octet {
    uint4 parts[sizeof(T) / 2];

    // Zeros beyond the row's end.
    __device__ __forceinline__ void load(const T* row, int number, int inputs) {
#pragma unroll
        for (int i = 0; i < sizeof(T) / 2; ++i)
            parts[i] = 8 * number < inputs ? __ldcg(reinterpret_cast<const uint4*>(row + 8 * number) + i) : uint4{};
    }

    __device__ __forceinline__ uint32_t word(int i) const {
        const uint4& part = parts[i / 4];
        return i % 4 == 0 ? part.x : i % 4 == 1 ? part.y : i % 4 == 2 ? part.z : part.w;
    }

    __device__ __forceinline__ float value(int i) const {
        if constexpr (sizeof(T) == 4) return __uint_as_float(word(i));
        else return i % 2 ? __high2float(bits_as<Pair<T>>(word(i / 2))) : __low2float(bits_as<Pair<T>>(word(i / 2)));
    }

    __device__ __forceinline__ uint32_t largest() const {
        uint32_t most = 0;
        if constexpr (sizeof(T) == 4) {
#pragma unroll
            for (int i = 0; i < 8; ++i) most = max(most, word(i) & 0x7FFFFFFF);
        } else {
            Pair<T> pair = __habs2(bits_as<Pair<T>>(word(0)));
#pragma unroll
            for (int i = 1; i < 4; ++i) pair = __hmax2_nan(pair, __habs2(bits_as<Pair<T>>(word(i))));
            most = __float_as_uint(static_cast<float>(__hmax_nan(pair.x, pair.y)));
        }
        return most;
    }

    // For streaming, a lane's eight words of a chunk lie in two runs of 16 bytes.
    __device__ __forceinline__ void store(const Divider<T>& divide, char* row, int number, bool for_streaming) const {
        uint32_t words[2];
#pragma unroll
        for (int i = 0; i < 2; ++i)
            words[i] = __byte_perm(__byte_perm(divide(value(4 * i)), divide(value(4 * i + 1)), 0x40),
                                   __byte_perm(divide(value(4 * i + 2)), divide(value(4 * i + 3)), 0x40), 0x5410);
        if (for_streaming) {
            uint32_t* to = reinterpret_cast<uint32_t*>(row) + (number >> 3) * 16 + (number & 1) * 8 + (number >> 1 & 3);
            to[0] = words[0], to[4] = words[1];
        } else {
            reinterpret_cast<uint2*>(row)[number] = {words[0], words[1]};
        }
    }
};

// The channel scales and biases of two neighbouring outputs.
struct Channels {
    float2 scales, bias;

    __device__ __forceinline__ void load(const Product& p, const Qqq& q, int expert, int output) {
        scales = bias = {0, 0};
        if (expert < 0 || output >= p.w.outputs) return;
        const int64_t pair = (int64_t{expert} * p.w.outputs + output) / 2;
        scales = reinterpret_cast<const float2*>(q.channel_scales)[pair];
        if (p.w.bias) bias = reinterpret_cast<const float2*>(p.w.bias)[pair];
    }

    __device__ __forceinline__ float2 outputs(int first, int second, float row_scale) const {
        return {fmaf(first * row_scale, scales.x, bias.x), fmaf(second * row_scale, scales.y, bias.y)};
    }
};

__device__ __forceinline__ uint32_t narrowed(float2 pair, bool bfloat) {
    return bfloat ? bits_as<uint32_t>(rounded<nv_bfloat16>(pair.x, pair.y))
                  : bits_as<uint32_t>(rounded<half>(pair.x, pair.y));
}

// `row` counts through all groups.
__device__ __forceinline__ void store_pair(const Product& p, int type, int64_t row, int output, float2 pair) {
    if (type == 2) {
        const Column<float> column(p, output);
        *reinterpret_cast<float2*>(column.top + row * column.stride) = pair;
    } else {
        const Column<uint16_t> column(p, output);
        *reinterpret_cast<uint32_t*>(column.top + row * column.stride) = narrowed(pair, type);
    }
}

}  // namespace machete
