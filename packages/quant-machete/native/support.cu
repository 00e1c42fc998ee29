// Around the products: bringing x into order, expanding a whole weight, and asking whether a GPU can run.
#include <algorithm>

#include "expand.cuh"

namespace machete {
namespace {

constexpr int kFewThreads = 128;
constexpr int kOctetsEach = 2;

// A thread moves eight neighbouring outputs of each of its rows, and reads their places before it waits for x.
// A block is small enough to stand beside two of the product's, so that it does not unbalance them.
__global__ void __maxnreg__(32) gather_kernel(const uint16_t* from, int64_t row_stride, int64_t step, const int* order,
                                              int inputs, uint4* to, int rows, int width) {
    allow_next_kernel();
    const int octet = blockIdx.x * kFewThreads + threadIdx.x;
    int places[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) places[i] = 8 * octet + i >= inputs ? -1 : order ? order[8 * octet + i] : 8 * octet + i;
    await_previous_kernel();
    if (8 * octet >= width) return;
#pragma unroll 1
    for (int64_t row = blockIdx.y; row < rows; row += gridDim.y) {
        uint16_t values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = places[i] < 0 ? 0 : from[row * row_stride + places[i] * step];
        to[row * (width / 8) + octet] = bits_as<uint4>(values);
    }
}

// For many rows, scattered reads would be bound by the cache's tags, so a block takes its row through shared memory.
__global__ void __launch_bounds__(1024)
    gather_row_kernel(const uint4* from, int64_t row_stride, const int4* order, uint4* to, int rows, int octets) {
    extern __shared__ uint4 own_row[];
    allow_next_kernel();
    const int first = blockIdx.x * kOctetsEach * blockDim.x + threadIdx.x;
    int4 places[kOctetsEach][2];
#pragma unroll
    for (int i = 0; i < 2 * kOctetsEach; ++i)
        places[i / 2][i % 2] = order[2 * min(first + i / 2 * int(blockDim.x), octets - 1) + i % 2];
    await_previous_kernel();
    const uint16_t* values = reinterpret_cast<const uint16_t*>(own_row);
    const auto pair = [&](int low, int high) { return values[low] | uint32_t{values[high]} << 16; };
    for (int64_t row = blockIdx.y; row < rows; row += gridDim.y) {
        for (int i = threadIdx.x; i < octets; i += blockDim.x)
            copy_async(shared_address(own_row + i), from + row * (row_stride / 8) + i);
        commit_copies();
        await_copies<0>();
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kOctetsEach; ++i) {
            const auto& [low, high] = places[i];
            if (const int octet = first + i * blockDim.x; octet < octets)
                to[row * octets + octet] = {pair(low.x, low.y), pair(low.z, low.w), pair(high.x, high.y),
                                            pair(high.z, high.w)};
        }
        __syncthreads();
    }
}

// A warp expands an item.
template <typename V>
__global__ void __launch_bounds__(32 * kStripTiles)
    dequantize_kernel(const __grid_constant__ Matrix w, void* to, int type) {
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
            const int64_t place =
                ((output + i % 2) * w.chunks + blockIdx.x % w.chunks) * (kChunk / 2) + 8 * step + i / 2 * 4 + lane % 4;
            if (type == 0) static_cast<half2*>(to)[place] = rounded<half>(values.x, values.y);
            else if (type == 1) static_cast<nv_bfloat162*>(to)[place] = rounded<nv_bfloat16>(values.x, values.y);
            else static_cast<float2*>(to)[place] = values;
        }
    }
}

}  // namespace

void gather(const void* from, int64_t row_stride, int64_t step, const int* order, int inputs, void* to, int rows,
            int width, const Gathering& how, void* stream) {
    const int octets = width / 8;
    if (how.threads) {
        const Shape shape{dim3((octets - 1) / (kOctetsEach * how.threads) + 1, how.down), how.threads, 2 * width};
        launch<gather_row_kernel>(shape, stream, static_cast<const uint4*>(from), row_stride,
                                  reinterpret_cast<const int4*>(order), static_cast<uint4*>(to), rows, octets);
    } else {
        const Shape shape{dim3((octets - 1) / kFewThreads + 1, how.down), kFewThreads};
        launch<gather_kernel>(shape, stream, static_cast<const uint16_t*>(from), row_stride, step, order, inputs,
                              static_cast<uint4*>(to), rows, width);
    }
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
    return status == cudaSuccess ? ""
                                 : std::string("this build cannot run on the GPU (") + cudaGetErrorString(status) + ")";
}

}  // namespace machete
