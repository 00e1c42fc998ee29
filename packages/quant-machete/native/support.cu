// Around the products: bringing x into order, expanding a whole weight, and asking whether a GPU can run.
#include <algorithm>

#include "expand.cuh"

namespace machete {
namespace {

constexpr int kThreads = 256;

// A thread moves two neighbouring values of each of its rows. It reads their places before it waits for x.
__global__ void __launch_bounds__(kThreads) gather_kernel(const uint16_t* from, int64_t row_stride, int64_t step, const int* order,
                                                          int inputs, uint32_t* to, int rows, int width) {
    allow_next_kernel();
    const int pair = blockIdx.x * kThreads + threadIdx.x;
    int64_t places[2];
    for (int i = 0; i < 2; ++i) places[i] = 2 * pair + i >= inputs ? -1 : (order ? order[2 * pair + i] : 2 * pair + i) * step;
    await_previous_kernel();
    if (2 * pair >= width) return;
#pragma unroll 4
    for (int64_t row = blockIdx.y; row < rows; row += gridDim.y) {
        const uint16_t* own = from + row * row_stride;
        to[row * (width / 2) + pair] = (places[0] < 0 ? 0 : own[places[0]]) | (places[1] < 0 ? 0 : uint32_t{own[places[1]]} << 16);
    }
}

// For many rows, scattered reads would be bound by the cache's tags, so a block goes through shared memory.
__global__ void __launch_bounds__(kThreads) gather_row_kernel(const uint4* from, int64_t row_stride, const int4* order, uint2* to, int width) {
    extern __shared__ uint4 row[];
    allow_next_kernel();
    await_previous_kernel();
#pragma unroll 4
    for (int i = threadIdx.x; i < width / 8; i += kThreads) row[i] = __ldcg(from + blockIdx.x * (row_stride / 8) + i);
    __syncthreads();
    const uint16_t* values = reinterpret_cast<const uint16_t*>(row);
#pragma unroll 4
    for (int i = threadIdx.x; i < width / 4; i += kThreads) {
        const int4 at = order[i];
        to[static_cast<int64_t>(blockIdx.x) * (width / 4) + i] = {values[at.x] | uint32_t{values[at.y]} << 16, values[at.z] | uint32_t{values[at.w]} << 16};
    }
}

// A warp expands an item.
template <typename V>
__global__ void __launch_bounds__(32 * kStripTiles) dequantize_kernel(const __grid_constant__ Matrix w, void* to, int type) {
    await_previous_kernel();
    const int tile = threadIdx.x / 32, lane = threadIdx.x % 32;
    const char* item = w.items + (static_cast<int64_t>(blockIdx.x) * kStripTiles + tile) * w.item_bytes;
    const int64_t output = (blockIdx.x / w.chunks * kStripTiles + tile) * kTile + lane / 4 * 2;
    Codes<V::kBits> codes;
    codes.load(item, lane);
#pragma unroll
    for (int step = 0; step < kChunk / 16; ++step) {
        Group<V> group;
        half2 pairs[4];
        group.load(w, item, lane, step / Group<V>::kSteps);
        group.expand(codes, step, pairs);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (output + i % 2 >= w.outputs) continue;
            const float scale = i % 2 ? group.scales(w).y : group.scales(w).x;
            const float2 values = {__low2float(pairs[i]) * scale, __high2float(pairs[i]) * scale};
            const int64_t place = ((output + i % 2) * w.chunks + blockIdx.x % w.chunks) * (kChunk / 2) + 8 * step + i / 2 * 4 + lane % 4;
            if (type == 0) static_cast<half2*>(to)[place] = rounded<half>(values.x, values.y);
            else if (type == 1) static_cast<nv_bfloat162*>(to)[place] = rounded<nv_bfloat16>(values.x, values.y);
            else static_cast<float2*>(to)[place] = values;
        }
    }
}

}  // namespace

void gather(const void* from, int64_t row_stride, int64_t step, const int* order, int inputs, void* to, int rows, int width, void* stream) {
    const bool aligned = step == 1 && inputs == width && row_stride % 8 == 0 && reinterpret_cast<uintptr_t>(from) % 16 == 0;
    if (order && aligned && rows > 32 && 2 * width <= 96 << 10) {
        launch<gather_row_kernel>({dim3(rows), kThreads, 2 * width}, stream, static_cast<const uint4*>(from), row_stride,
                                  reinterpret_cast<const int4*>(order), static_cast<uint2*>(to), width);
        return;
    }
    const int across = (width / 2 + kThreads - 1) / kThreads;
    launch<gather_kernel>({dim3(across, std::min(rows, rows > 32 ? 256 : std::max(128 / across, 1))), kThreads}, stream, static_cast<const uint16_t*>(from), row_stride, step, order,
                          inputs, static_cast<uint32_t*>(to), rows, width);
}

void dequantize(const Matrix& w, void* to, int type, void* stream) {
    const int strips = (w.outputs + kTile * kStripTiles - 1) / (kTile * kStripTiles);
    with_variant_of<half>(w, [&](auto variant) {
        launch<dequantize_kernel<decltype(variant)>>({dim3(strips * w.chunks), 32 * kStripTiles}, stream, w, to, type);
    });
}

std::string unavailable_reason() {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver / 1000 < CUDART_VERSION / 1000)
        return "the driver supports CUDA " + std::to_string(driver / 1000) + ", and this build needs " +
               std::to_string(CUDART_VERSION / 1000) + "; upgrade it, or rebuild with an older nvcc";
    cudaFuncAttributes facts;
    const cudaError_t status = cudaFuncGetAttributes(&facts, gather_kernel);
    cudaGetLastError();
    return status == cudaSuccess ? "" : std::string("this build cannot run on the GPU (") + cudaGetErrorString(status) + ")";
}

}  // namespace machete
