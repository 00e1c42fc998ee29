// Finding one's way in a product: segments, groups, rows of x and the workspace.
#pragma once

#include <algorithm>

#include "api.h"
#include "warp.cuh"

namespace exl3::cuda {

struct Workspace {
    void* start;
    size_t used = 0;

    template <typename T>
    T* take(size_t count) {
        const size_t offset = used;
        used += (count * sizeof(T) + 127) / 128 * 128;
        return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(start) + offset);
    }
};

struct Owner {
    int segment, block;
};

__device__ __forceinline__ Owner owner_of(const Product& p, int block) {
    int segment = 0;
    while (block >= p.end_block[segment]) ++segment;
    return {segment, segment ? block - p.end_block[segment - 1] : block};
}

// -1 for none. Whichever kernel wrote the choices must have ended.
__device__ __forceinline__ int expert_of(const Product& p, int group) {
    if (!p.groups.choices) return 0;
    const int64_t choice = __ldcg(reinterpret_cast<const long long*>(p.groups.choices) + group);
    return choice >= 0 && choice < p.groups.experts ? static_cast<int>(choice) : -1;
}

constexpr int kBandPadding = 32;  // between bands in shared memory, against bank conflicts

inline int widest_band(const Product& p) {
    int half_bits = 0;
    for (int s = 0; s < p.count; ++s) half_bits = std::max(half_bits, p.segments[s].half_bits);
    return kBlockTiles * 4 * tile_words(half_bits);
}

// The tiles of one block of columns. Each band of 16 inputs is a piece of `bytes`, `stride` after the last.
struct Bands {
    const char* first;
    uint32_t bytes, stride;

    __device__ __forceinline__ Bands(const Product& p, Owner owner, int expert) {
        const Segment& segment = p.segments[owner.segment];
        bytes = kBlockTiles * 4 * tile_words(segment.half_bits), stride = segment.n / kBlock * bytes;
        first = reinterpret_cast<const char*>(segment.trellis) + size_t(expert) * (p.input.k / kTile) * stride +
                owner.block * bytes;
    }
    __device__ __forceinline__ const char* operator[](int band) const { return first + size_t(band) * stride; }
};

// Four inputs from each of the first `count` places, with all loads under way together. `place(i)` is a row's
// offset in x and a column. Columns beyond the row are zeros. `meanwhile` runs before any is waited for.
struct Place {
    int64_t row;
    int column;
};

template <int kMost, typename PlaceOf, typename Then>
__device__ __forceinline__ void load_inputs(const Input& input, int count, PlaceOf place, float (&v)[kMost][4],
                                            Then meanwhile) {
    const bool is_wide = input.dtype == Dtype::kFloat;
    uint2 low[kMost] = {}, high[kMost] = {};
#pragma unroll
    for (int i = 0; i < kMost; ++i)
        if (const Place at = place(i); i < count && at.column < input.in_features) {
            const auto* from = reinterpret_cast<const uint2*>(static_cast<const char*>(input.x) +
                                                              (at.row + at.column) * (is_wide ? 4 : 2));
            low[i] = __ldcg(from);
            if (is_wide) high[i] = __ldcg(from + 1);
        }
    meanwhile();
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
        const auto take = [&](uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
            v[i][0] = __uint_as_float(a), v[i][1] = __uint_as_float(b), v[i][2] = __uint_as_float(c),
            v[i][3] = __uint_as_float(d);
        };
        if (input.dtype == Dtype::kHalf) widen(low[i], v[i]);
        else if (is_wide) take(low[i].x, low[i].y, high[i].x, high[i].y);
        else take(low[i].x << 16, low[i].x & 0xFFFF0000u, low[i].y << 16, low[i].y & 0xFFFF0000u);
    }
}

// The bits of the largest magnitude in a warp. NaN counts as the largest.
__device__ __forceinline__ uint32_t largest_bits(const float (&v)[4]) {
    const auto bits = [&](int i) { return __float_as_uint(v[i]) & 0x7FFFFFFFu; };
    return __reduce_max_sync(kWholeWarp, max(max(bits(0), bits(1)), max(bits(2), bits(3))));
}

}  // namespace exl3::cuda
