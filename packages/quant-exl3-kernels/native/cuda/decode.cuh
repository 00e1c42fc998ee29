// A warp decodes one tile in registers. Lane l gets positions 8l .. 8l+7, which the format orders
// so that they are already the lane's part of a tensor-core operand.
#pragma once

#include "warp.cuh"

namespace exl3::cuda {

struct ByteSumCodebook {
    __device__ explicit ByteSumCodebook(Codebook) {}

    __device__ __forceinline__ uint32_t operator()(uint32_t first, uint32_t second) const {
        constexpr uint32_t kMultiplier = hash_multiplier(Codebook::kMul1);
        // 0x6400 + sum is the float16 number 1024 + sum.
        const uint32_t low = __dp4a(first * kMultiplier, 0x01010101u, 0x6400u);
        const uint32_t high = __dp4a(second * kMultiplier, 0x01010101u, 0x6400u);
        return as_bits(__hfma2(as_half2(__byte_perm(low, high, 0x5410)), as_half2(0x1EEE1EEEu), as_half2(0xC931C931u)));
    }
};

struct HalfPairCodebook {
    uint32_t multiplier, increment;

    __device__ explicit HalfPairCodebook(Codebook codebook)
        : multiplier(hash_multiplier(codebook)), increment(hash_increment(codebook)) {}

    __device__ __forceinline__ uint32_t halves(uint32_t state) const {
        uint32_t result;  // (hash & mask) ^ flip in one instruction
        asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(state * multiplier + increment), "n"(kPairMask), "n"(kPairFlip));
        return result;
    }

    __device__ __forceinline__ uint32_t operator()(uint32_t first, uint32_t second) const {
        const uint32_t a = halves(first), b = halves(second);
        // Additions pick their halves for free, and the integer pipe is the busy one.
        const auto sum = [](half2 h) { return as_bits(__hadd2(__low2half2(h), __high2half2(h))); };
        return __byte_perm(sum(as_half2(a)), sum(as_half2(b)), 0x5410);
    }
};

// At 4 bits a lane's states end in its own word and start in its neighbour's.
struct FourBitStates {
    static constexpr int kMaxWords = 32;
    int own, previous;

    __device__ explicit FourBitStates(int) : own(threadIdx.x % 32), previous((threadIdx.x + 31) % 32) {}
    __device__ static int words(int) { return kMaxWords; }

    __device__ __forceinline__ void operator()(const uint32_t* tile, uint32_t (&states)[8]) const {
        const uint32_t word = tile[own], before = tile[previous];
        const uint32_t shifted = __funnelshift_r(word, before, 4);
        states[0] = __funnelshift_r(word, before, 28) & 0xFFFF;
        states[1] = __funnelshift_r(word, before, 24) & 0xFFFF;
        states[2] = shifted >> 16;
        states[3] = word >> 16;
        states[4] = __byte_perm(shifted, 0, 0x4421);
        states[5] = __byte_perm(word, 0, 0x4421);
        states[6] = shifted & 0xFFFF;
        states[7] = word & 0xFFFF;
    }
};

// Any rate, known only at run time. A 32-bit window holds four states up to 5 bits, and two above.
template <int kPerWindow>
struct WindowStates {
    static constexpr int kMaxWords = kPerWindow == 4 ? 40 : 64;
    static constexpr int kWindows = 8 / kPerWindow;
    int last[kWindows], previous[kWindows], shift[kWindows], back[kPerWindow];

    __device__ explicit WindowStates(int half_bits) {
#pragma unroll
        for (int w = 0; w < kWindows; ++w) {
            const int end = end_bit(half_bits, threadIdx.x % 32 * 8 + (w + 1) * kPerWindow - 1);
            last[w] = (end - 1) / 32;
            previous[w] = (last[w] ? last[w] : tile_words(half_bits)) - 1;
            shift[w] = -end & 31;
        }
#pragma unroll
        for (int i = 0; i < kPerWindow; ++i) back[i] = end_bit(half_bits, kPerWindow - 1) - end_bit(half_bits, i);
    }
    __device__ static int words(int half_bits) { return tile_words(half_bits); }

    __device__ __forceinline__ void operator()(const uint32_t* tile, uint32_t (&states)[8]) const {
#pragma unroll
        for (int w = 0; w < kWindows; ++w) {
            const uint32_t window = __funnelshift_r(tile[last[w]], tile[previous[w]], shift[w]);
#pragma unroll
            for (int i = 0; i < kPerWindow; ++i) states[w * kPerWindow + i] = window >> back[i] & 0xFFFF;
        }
    }
};

using NarrowStates = WindowStates<4>;
using WideStates = WindowStates<2>;

// pairs[0..1] are the B operand of the tile's first eight columns, pairs[2..3] of the others.
template <class States, class Values>
__device__ __forceinline__ void decode_tile(const uint32_t* tile, const States& read, const Values& values,
                                            uint32_t (&pairs)[4]) {
    uint32_t states[8];
    read(tile, states);
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = values(states[2 * i], states[2 * i + 1]);
}

}  // namespace exl3::cuda
