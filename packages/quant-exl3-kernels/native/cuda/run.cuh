// A warp decodes a column of four tiles at once. Lane 4g + t takes the run of positions 32g .. 32g + 31 in tile t,
// which are all of that tile's inputs for outputs g and g + 8. A run starts on a word at every whole rate, so
// each state's place is known when compiling.
#pragma once

#include "decode.cuh"

namespace exl3::cuda {

constexpr int kStep = 4 * kTile;  // inputs

// The byte of its tile from which this lane loads.
__device__ __forceinline__ int run_offset(int half_bits) {
    return ((half_bits * (threadIdx.x % 32 / 4 + 1) - 1) / 2 - (half_bits - 1) / 2) * 4;
}

template <int kHalfBits>
struct Run {
    static constexpr int kOwn = kHalfBits / 2, kTileBytes = 4 * tile_words(kHalfBits);
    static constexpr bool kIsWhole = kHalfBits % 2 == 0;
    uint32_t words[kOwn + 2];  // once settled, the run ends with words[kOwn], and words[0] has the bits before it

    __device__ __forceinline__ void load(const char* from) {
        constexpr int kWidth = !kIsWhole || kOwn % 2 ? 1 : kOwn % 4 ? 2 : 4;
        struct alignas(4 * kWidth) Vector {
            uint32_t words[kWidth];
        };
#pragma unroll
        for (int i = 0; i < kOwn + !kIsWhole; i += kWidth) {
            const Vector vector = *reinterpret_cast<const Vector*>(from + 4 * i);
#pragma unroll
            for (int j = 0; j < kWidth; ++j) words[1 + i + j] = vector.words[j];
        }
    }

    // At half rates, an even run ends in the middle of a word and starts on a new one.
    __device__ __forceinline__ void settle() {
        words[0] = __shfl_sync(kWholeWarp, words[kOwn + !kIsWhole], threadIdx.x + 28);
        if constexpr (!kIsWhole) {
#pragma unroll
            for (int i = 0; i <= kOwn; ++i)
                words[i] = __funnelshift_r(words[i + 1], words[i], threadIdx.x & 4 ? 0 : 16);
        }
    }

    // One shifted word holds three states a byte apart, at the rates that have such.
    __device__ __forceinline__ uint32_t state(int position) const {
        const int back = 16 * kHalfBits - end_bit(kHalfBits, position);
        const bool in_place = back % 8 == 0 && back % 32 < 24;
        const int within = in_place ? back % 32 : back % 8 && 16 % kHalfBits == 0 ? back / 8 % 3 * 8 : 0;
        const int shift = back - within, word = kOwn - shift / 32;
        const uint32_t window = __funnelshift_r(words[word], word ? words[word - 1] : 0, shift % 32);
        return within == 0 ? window & 0xFFFF : within == 8 ? __byte_perm(window, 0, 0x4421) : window >> 16;
    }
};

template <int kRate, bool kIsMul1>
struct Form {
    using Run = cuda::Run<kRate>;
    using Values = std::conditional_t<kIsMul1, ByteSumCodebook, HalfPairCodebook>;
    static constexpr bool kSumsBytes = kIsMul1;
};

template <int kRate, int... kOthers, typename Use>
__device__ __forceinline__ void with_rate_among(const Segment& segment, Use use) {
    if constexpr (sizeof...(kOthers) > 0)
        if (segment.half_bits != kRate) return with_rate_among<kOthers...>(segment, use);
    if constexpr (kRate % 2 == 0)
        if (segment.codebook != Codebook::kMul1) return use(Form<kRate, false>{});
    use(Form<kRate, true>{});
}

// Calls `use` with the segment's Form.
template <typename Use>
__device__ __forceinline__ void with_form(const Segment& segment, Use use) {
    with_rate_among<8, 6, 12, 10, 4, 7, 5, 16, 14, 3, 2>(segment, use);
}

}  // namespace exl3::cuda
