// Small pieces that the kernels share: PTX instructions, element access and the warp's Hadamard.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../format.h"

namespace exl3::cuda {

constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

inline void check(cudaError_t status, const char* what) {
    if (status != cudaSuccess) throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

__device__ __forceinline__ half2 as_half2(uint32_t bits) { return *reinterpret_cast<const half2*>(&bits); }
__device__ __forceinline__ uint32_t as_bits(half2 pair) { return *reinterpret_cast<const uint32_t*>(&pair); }
__device__ __forceinline__ uint32_t pack_halves(float low, float high) { return as_bits(__floats2half2_rn(low, high)); }
__device__ __forceinline__ float load_half(const uint16_t* from, int i) { return __half2float(__ushort_as_half(from[i])); }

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

// 16 bytes from global to shared memory, past L1: nothing that we copy is read twice.
__device__ __forceinline__ void copy_async(void* shared, const void* global) {
    const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
}
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory"); }

// Programmatic dependent launch: a kernel may start early, and waits here for the one before it.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
__device__ __forceinline__ void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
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

}  // namespace exl3::cuda
