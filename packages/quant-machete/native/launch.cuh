// Choosing a kernel's variant, and launching it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>

#include "api.h"

namespace machete {

inline void check(cudaError_t status, const char* what) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // or the next launch would report it again
    throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

// `kFine` is for groups smaller than a chunk.
template <typename Value, int kWidth, bool kIsFine>
struct Variant {
    using T = Value;
    static constexpr int kBits = kWidth;
    static constexpr bool kFine = kIsFine;
    static constexpr int kCodeBytes = kTile * kChunk * kBits / 8;
    static constexpr int kMostItemBytes = kCodeBytes + (kFine ? 256 : 64);
};

template <typename T, typename Use>
void with_variant_of(const Matrix& w, Use use) {
    if (w.bits == 4) w.groups > 1 ? use(Variant<T, 4, true>{}) : use(Variant<T, 4, false>{});
    else w.groups > 1 ? use(Variant<T, 8, true>{}) : use(Variant<T, 8, false>{});
}

template <typename Use>
void with_variant(const Product& p, Use use) {
    p.bfloat ? with_variant_of<nv_bfloat16>(p.w, use) : with_variant_of<half>(p.w, use);
}

struct Shape {
    dim3 blocks;
    int threads, shared_bytes = 0, cluster = 1;
};

// Sets a kernel up once for each device. Returns whether it was built with dependent launch in it.
template <auto kKernel>
bool prepared() {
    constexpr int kMostDevices = 64;
    static std::atomic<int> architectures[kMostDevices];
    int device = 0;
    check(cudaGetDevice(&device), "finding the device");
    int architecture = device < kMostDevices ? architectures[device].load() : 0;
    if (!architecture) {
        cudaFuncAttributes facts;
        int room = 0;
        check(cudaFuncGetAttributes(&facts, kKernel), "loading a kernel");
        check(cudaDeviceGetAttribute(&room, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "sizing shared memory");
        room -= static_cast<int>(facts.sharedSizeBytes);
        check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room),
              "raising shared memory");
        // Kernels that divide L1 and shared memory alike can be on a multiprocessor together.
        check(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100),
              "raising shared memory");
        architecture = facts.ptxVersion;
        if (device < kMostDevices) architectures[device] = architecture;
    }
    return architecture >= 90;
}

// The kernel may start before the one ahead of it ends. It must call await_previous_kernel.
template <auto kKernel, typename... Arguments>
void launch(const Shape& shape, void* stream, const Arguments&... arguments) {
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (prepared<kKernel>()) {
        attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.cluster > 1) {
        attributes[count].id = cudaLaunchAttributeClusterDimension;
        attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
    }
    const cudaLaunchConfig_t config = {shape.blocks,
                                       dim3(shape.threads),
                                       static_cast<size_t>(shape.shared_bytes),
                                       static_cast<cudaStream_t>(stream),
                                       attributes,
                                       count};
    check(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}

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

}  // namespace machete
