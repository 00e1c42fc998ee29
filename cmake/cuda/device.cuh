// What the kernel packages share on every GPU: launching, and asynchronous copies.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace quant {

inline void check(cudaError_t status, const char* what) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // or the next launch would report it again
    throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, half>;
using Operand = uint32_t[4];

struct Shape {
    dim3 blocks;
    int threads, shared_bytes = 0, cluster = 1;
};

// Sets a kernel up once for each device. Returns whether it was built with dependent launch in it.
template <auto kKernel, bool kPrefersShared = true>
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
        if (kPrefersShared)
            check(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100),
                  "raising shared memory");
        architecture = facts.ptxVersion;
        if (device < kMostDevices) architectures[device] = architecture;
    }
    return architecture >= 90;
}

// The kernel may start before the one ahead of it ends. It must call await_previous_kernel.
template <auto kKernel, bool kPrefersShared = true, typename... Arguments>
void launch(const Shape& shape, void* stream, const Arguments&... arguments) {
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (prepared<kKernel, kPrefersShared>()) {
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

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Past L1: nothing is read twice.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
__device__ __forceinline__ void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace quant
