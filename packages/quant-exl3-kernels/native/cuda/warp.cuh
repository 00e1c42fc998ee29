// Small pieces that the kernels share: element access, a tensor-core product and the warp's Hadamard.
#pragma once

#include <device.cuh>

#include "../format.h"

namespace exl3::cuda {

using namespace quant;

constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

__device__ __forceinline__ half2 as_half2(uint32_t bits) { return *reinterpret_cast<const half2*>(&bits); }
__device__ __forceinline__ uint32_t as_bits(half2 pair) { return *reinterpret_cast<const uint32_t*>(&pair); }
__device__ __forceinline__ uint32_t pack_halves(float low, float high) { return as_bits(__floats2half2_rn(low, high)); }
__device__ __forceinline__ uint32_t pack_as(Dtype dtype, float low, float high) {
    const nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return dtype == Dtype::kHalf ? pack_halves(low, high) : *reinterpret_cast<const uint32_t*>(&pair);
}
__device__ __forceinline__ float load_half(const uint16_t* from, int i) {
    return __half2float(__ushort_as_half(from[i]));
}

__device__ __forceinline__ void widen(uint2 halves, float (&v)[4]) {
    const float2 low = __half22float2(as_half2(halves.x)), high = __half22float2(as_half2(halves.y));
    v[0] = low.x, v[1] = low.y, v[2] = high.x, v[3] = high.y;
}

__device__ __forceinline__ float load_as_float(const void* from, size_t i, Dtype dtype) {
    if (dtype == Dtype::kHalf) return __half2float(static_cast<const half*>(from)[i]);
    if (dtype == Dtype::kBfloat) return __bfloat162float(static_cast<const nv_bfloat16*>(from)[i]);
    return static_cast<const float*>(from)[i];
}

__device__ __forceinline__ void store_float(void* to, size_t i, float value, Dtype dtype) {
    if (dtype == Dtype::kHalf) static_cast<half*>(to)[i] = __float2half_rn(value);
    else if (dtype == Dtype::kBfloat) static_cast<nv_bfloat16*>(to)[i] = __float2bfloat16_rn(value);
    else static_cast<float*>(to)[i] = value;
}

// sum [16, 8] += a [16, 16] b [16, 8], float16 operands.
__device__ __forceinline__ void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The unnormalised transform of kCount values held by one thread.
template <int kCount>
__device__ __forceinline__ void thread_hadamard(float (&v)[kCount]) {
#pragma unroll
    for (int span = 1; span < kCount; span *= 2)
#pragma unroll
        for (int i = 0; i < kCount; ++i)
            if (!(i & span)) {
                const float a = v[i], b = v[i + span];
                v[i] = a + b;
                v[i + span] = a - b;
            }
}

// The same for 128 values, four consecutive ones in each lane.
__device__ __forceinline__ void warp_hadamard(float (&v)[4]) {
    thread_hadamard(v);
#pragma unroll
    for (int span = 1; span < 32; span *= 2) {
        const float sign = threadIdx.x & span ? -1.0f : 1.0f;
#pragma unroll
        for (int i = 0; i < 4; ++i) v[i] = fmaf(sign, v[i], __shfl_xor_sync(kWholeWarp, v[i], span));
    }
}

// Entries (row, column) and (row, column + 1) of the 16 x 16 transform, normalised.
__device__ __forceinline__ uint32_t hadamard16_pair(int row, int column) {
    const float first = __popc(row & column) % 2 ? -0.25f : 0.25f;
    return pack_halves(first, row % 2 ? -first : first);
}

// H128 / 16 for 128 float16 values, four consecutive ones in each lane. One product transforms the index's low
// four bits, and another the high three. Each also transposes, which brings the next bits into reach.
struct TensorHadamard {
    uint32_t low[4], high[4];

    // With `swapped`, bits 1 and 4 of the result's index change places.
    __device__ __forceinline__ explicit TensorHadamard(bool swapped) {
        const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            low[i] = hadamard16_pair(g % 2 + i % 2 * 2 + g / 2 * 4, 4 * t + i / 2 * 2);
            const int band = swapped ? g / 2 * 2 + i % 2 : g, bit_one = swapped ? g % 2 : i % 2;
            high[i] = bit_one == i / 2 ? hadamard16_pair(band, 2 * t) : 0;
        }
    }

    __device__ __forceinline__ void operator()(uint2 halves, float (&v)[4]) const {
        float middle[4] = {};
        mma(middle, low, halves.x, halves.y);
        v[0] = v[1] = v[2] = v[3] = 0;
        mma(v, high, pack_halves(middle[0], middle[1]), pack_halves(middle[2], middle[3]));
    }
};

}  // namespace exl3::cuda
