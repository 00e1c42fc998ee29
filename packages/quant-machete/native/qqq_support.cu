// Around QQQ's products: rounding x, and the two ends of a product that another library computes.
#include "qqq.cuh"

namespace machete {
namespace {

// A block rounds a slice of a row, and reads the rest only for the largest value. With few rows, narrow slices
// spread the work, and leave the block small enough to stand beside two of the streaming kernel's.
template <typename T, int kHeld>
__global__ void __maxnreg__(sizeof(T) == 4 ? 64 : kHeld > 1 ? 40 : 32)
    round_kernel(const T* x, int64_t stride, int inputs, char* to, int width, float* scales, bool for_streaming) {
    __shared__ uint32_t maxima[32];
    allow_next_kernel();
    const int threads = blockDim.x, slice = kHeld * threads, first = blockIdx.y * slice + threadIdx.x;
    const int lane = threadIdx.x % 32;
    const T* row = x + blockIdx.x * stride;
    await_previous_kernel();
    Octet<T> held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i].load(row, first + i * threads, inputs);
    uint32_t largest = 0;
    constexpr int kAtOnce = kHeld == 1 ? 3 : 1;
#pragma unroll 1
    for (int rest = threadIdx.x; rest < (gridDim.y - 1) * slice; rest += kAtOnce * threads) {
        Octet<T> others[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
            const int number = rest + i * threads;
            others[i].load(row, number < blockIdx.y * slice ? number : number + slice, inputs);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) largest = max(largest, others[i].largest());
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) largest = max(largest, held[i].largest());
    largest = __reduce_max_sync(~0u, largest);
    if (lane == 0) maxima[threadIdx.x / 32] = largest;
    __syncthreads();
    const Divider<T> divide(__reduce_max_sync(~0u, 32 * lane < threads ? maxima[lane] : 0));
    if (first == 0) scales[blockIdx.x] = divide.scale;
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
        if (const int number = first + i * threads; 8 * number < width)
            held[i].store(divide, to + int64_t{blockIdx.x} * width, number, for_streaming);
}

// A warp widens an item.
template <typename Item>
__global__ void __launch_bounds__(32 * kStripTiles) widen_kernel(const __grid_constant__ Matrix w, uint4* to) {
    await_previous_kernel();
    const int tile = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int64_t first = (blockIdx.x / w.chunks * kStripTiles + tile) * kTile;
    if (first >= w.outputs) return;
    __shared__ uint4 rows[kStripTiles][kTile][kChunk / 16 + 1];  // so that whole lines are stored
    Item item;
    item.load(w.items + (int64_t{blockIdx.x} * kStripTiles + tile) * Item::kBytes, lane);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        Operand a;
        item.widen(step, a);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            reinterpret_cast<uint32_t*>(&rows[tile][lane / 4 * 2 + i % 2][2 * step + i / 2])[lane % 4] = a[i];
    }
    __syncwarp();
#pragma unroll
    for (int row = lane / 8; row < kTile; row += 4)
        to[((first + row) * w.chunks + blockIdx.x % w.chunks) * 8 + lane % 8] = rows[tile][row][lane % 8];
}

constexpr int kFinishThreads = 256, kFinishRows = 8;

__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(const __grid_constant__ Product p, const __grid_constant__ Qqq q) {
    await_previous_kernel();
    const int output = 2 * (blockIdx.y * kFinishThreads + threadIdx.x);
    if (output >= p.w.outputs) return;
    Channels channels;
    channels.load(p, q, 0, output);
    const int64_t first = int64_t{blockIdx.x} * kFinishRows;
    int2 sums[kFinishRows];
#pragma unroll
    for (int i = 0; i < kFinishRows; ++i)
        if (first + i < p.rows) sums[i] = static_cast<const int2*>(p.x)[((first + i) * p.x_stride + output) / 2];
#pragma unroll
    for (int i = 0; i < kFinishRows; ++i)
        if (first + i < p.rows)
            store_pair(p, q.type, first + i, output, channels.outputs(sums[i].x, sums[i].y, q.row_scales[first + i]));
}

template <typename T>
void launch_rounding(const void* x, int64_t stride, int rows, int inputs, void* to, float* scales, const Rounding& how,
                     void* stream) {
    const auto [threads, held, for_streaming] = how;
    const int width = (inputs + kChunk - 1) / kChunk * kChunk;
    const Shape shape{dim3(rows, (width / 8 - 1) / (held * threads) + 1), threads};
    const auto* from = static_cast<const T*>(x);
    auto* bytes = static_cast<char*>(to);
    if (held == 1) launch<round_kernel<T, 1>>(shape, stream, from, stride, inputs, bytes, width, scales, for_streaming);
    else launch<round_kernel<T, 4>>(shape, stream, from, stride, inputs, bytes, width, scales, for_streaming);
}

}  // namespace

void round_rows(const void* x, int64_t stride, int type, int rows, int inputs, void* to, float* scales,
                const Rounding& how, void* stream) {
    const auto launcher = type == 0   ? launch_rounding<half>
                          : type == 1 ? launch_rounding<nv_bfloat16>
                                      : launch_rounding<float>;
    launcher(x, stride, rows, inputs, to, scales, how, stream);
}

void qqq_widen(const Matrix& w, void* to, void* stream) {
    const int strips = (w.outputs - 1) / (kTile * kStripTiles) + 1;
    const Shape shape{dim3(strips * w.chunks), 32 * kStripTiles};
    if (w.groups) launch<widen_kernel<QqqItem<true, true>>>(shape, stream, w, static_cast<uint4*>(to));
    else launch<widen_kernel<QqqItem<false, false>>>(shape, stream, w, static_cast<uint4*>(to));
}

void qqq_finish(const Product& p, const Qqq& q, void* stream) {
    const dim3 blocks((p.rows - 1) / kFinishRows + 1, (p.w.outputs / 2 - 1) / kFinishThreads + 1);
    launch<finish_kernel>({blocks, kFinishThreads}, stream, p, q);
}

}  // namespace machete
