// Whole matrices: decoding a trellis to plain numbers, and the stand-alone Hadamard transform.
#include "api.h"
#include "run.cuh"

namespace exl3::cuda {
namespace {

__device__ __forceinline__ void decode_any(const uint32_t* tile, const WideStates& states, Codebook codebook,
                                           uint32_t (&pairs)[4]) {
    if (codebook == Codebook::kMul1) decode_tile(tile, states, ByteSumCodebook(codebook), pairs);
    else decode_tile(tile, states, HalfPairCodebook(codebook), pairs);
}

// One warp per tile.
__global__ void reconstruct_tiles(const uint32_t* trellis, uint16_t* q, int64_t tiles, int n, int half_bits,
                                  Codebook codebook) {
    const int64_t tile = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
    if (tile >= tiles) return;
    uint32_t pairs[4];
    decode_any(trellis + tile * tile_words(half_bits), WideStates(half_bits), codebook, pairs);
    uint16_t* corner = q + (tile / (n / kTile) * n + tile % (n / kTile)) * kTile;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const int position = 8 * threadIdx.x + i;
        corner[size_t(tile_row(position)) * n + tile_column(position)] =
            static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16);
    }
}

// One thread block per 128 x 128 weights. Each warp first transforms a column of tiles along the inputs, and then
// 16 rows along the outputs.
__global__ void __launch_bounds__(256, 3) dequantize_blocks(const __grid_constant__ Segment segment, Dtype dtype) {
    __shared__ uint2 rows[kBlock][kBlock / 4 + 2];  // float16, padded against bank conflicts
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
    // Of an input's bits, 1, 2 and 6 pick a thread's register, and a tensor core takes the other four.
    const auto input_of = [&](int registers, int rest) {
        return registers / 4 * kStep + registers % 4 * 2 + rest % 2 + rest / 2 % 4 * kTile + rest / 8 * 8;
    };
    const int top = blockIdx.y * kBlock, column = blockIdx.x * kBlock + 4 * lane;
    const uint2 svh = *reinterpret_cast<const uint2*>(segment.svh + column);
    const float suh = load_half(segment.suh, top + input_of(warp, lane % 16)) / 2;

    uint32_t pairs[32];
    with_form(segment, [&](auto form) {
        using Run = typename decltype(form)::Run;
        const typename decltype(form)::Values values(segment.codebook);
        Run runs[2];
#pragma unroll
        for (int step = 0; step < 2; ++step) {
            const size_t tile =
                size_t(top / kTile + 4 * step + t) * (segment.n / kTile) + blockIdx.x * kBlockTiles + warp;
            runs[step].load(reinterpret_cast<const char*>(segment.trellis) + tile * Run::kTileBytes +
                            run_offset(segment.half_bits));
        }
#pragma unroll
        for (int i = 0; i < 32; ++i) {
            if (i % 16 == 0) runs[i / 16].settle();
            pairs[i] = values(runs[i / 16].state(i % 16 * 2), runs[i / 16].state(i % 16 * 2 + 1));
        }
    });
    const uint32_t h16[4] = {hadamard16_pair(g, 2 * t), hadamard16_pair(g + 8, 2 * t), hadamard16_pair(g, 2 * t + 8),
                             hadamard16_pair(g + 8, 2 * t + 8)};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        float sums[4][8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            float d[4] = {};
            mma(d, h16, pairs[4 * i + 2 * side], pairs[4 * i + 2 * side + 1]);
            sums[0][i] = d[0], sums[1][i] = d[1], sums[2][i] = d[2], sums[3][i] = d[3];
        }
#pragma unroll
        for (auto& eight : sums) thread_hadamard(eight);
#pragma unroll
        for (int i = 0; i < 16; ++i)
            reinterpret_cast<uint32_t*>(rows[8 * i + g])[8 * warp + 4 * side + t] =
                pack_halves(sums[i % 2 * 2][i / 2], sums[i % 2 * 2 + 1][i / 2]);
    }
    __syncthreads();

    const TensorHadamard hadamard(false);
    float scales[4];
    widen(svh, scales);
    const auto store_as = [&](Dtype known) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            float w[4];
            hadamard(rows[16 * warp + i][lane], w);
            const float own = __shfl_sync(kWholeWarp, suh, i);
#pragma unroll
            for (int j = 0; j < 4; ++j) w[j] *= own * scales[j];
            const size_t at =
                (size_t(top + input_of(warp, 0)) * segment.n + column) / 4 + input_of(0, i) * (segment.n / 4);
            if (known == Dtype::kFloat) static_cast<float4*>(segment.y)[at] = {w[0], w[1], w[2], w[3]};
            else static_cast<uint2*>(segment.y)[at] = {pack_as(known, w[0], w[1]), pack_as(known, w[2], w[3])};
        }
    };
    if (dtype == Dtype::kHalf) store_as(Dtype::kHalf);
    else if (dtype == Dtype::kBfloat) store_as(Dtype::kBfloat);
    else store_as(Dtype::kFloat);
}

// One warp per 128 values.
__global__ void hadamard_blocks(const void* x, void* y, const float* pre, const float* post, float scale,
                                int64_t blocks, int columns, Dtype dtype) {
    const int64_t block = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
    if (block >= blocks) return;
    const size_t at = block * kBlock + threadIdx.x * 4;
    const int column = at % columns;
    float v[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] = load_as_float(x, at + i, dtype) * (pre ? pre[column + i] : 1.0f);
    warp_hadamard(v);
#pragma unroll
    for (int i = 0; i < 4; ++i)
        store_float(y, at + i, v[i] * kHadamardNorm * scale * (post ? post[column + i] : 1.0f), dtype);
}

constexpr int kWarps = 8;

unsigned warp_grid(int64_t warps) { return static_cast<unsigned>((warps + kWarps - 1) / kWarps); }

}  // namespace

std::string unavailable_reason() {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver / 1000 < CUDART_VERSION / 1000)
        return "this build needs a driver for CUDA " + std::to_string(CUDART_VERSION / 1000) +
               (CUDART_VERSION / 1000 == 13 ? " (580 or later)" : "") + ", but the installed one supports CUDA " +
               std::to_string(driver / 1000) + "." + std::to_string(driver % 1000 / 10);
    cudaFuncAttributes attributes;
    const cudaError_t status = cudaFuncGetAttributes(&attributes, hadamard_blocks);
    cudaGetLastError();
    return status == cudaSuccess ? "" : std::string("this build cannot run on the GPU: ") + cudaGetErrorString(status);
}

void reconstruct(const uint32_t* trellis, void* q, int k, int n, int half_bits, Codebook codebook, void* stream) {
    const int64_t tiles = int64_t(k / kTile) * (n / kTile);
    reconstruct_tiles<<<warp_grid(tiles), dim3(32, kWarps), 0, static_cast<cudaStream_t>(stream)>>>(
        trellis, static_cast<uint16_t*>(q), tiles, n, half_bits, codebook);
    check(cudaGetLastError(), "launching the EXL3 reconstruction");
}

void dequantize(const Segment& segment, int k, Dtype dtype, void* stream) {
    dequantize_blocks<<<dim3(segment.n / kBlock, k / kBlock), 256, 0, static_cast<cudaStream_t>(stream)>>>(segment,
                                                                                                           dtype);
    check(cudaGetLastError(), "launching the EXL3 dequantization");
}

void hadamard(const void* x, void* y, const float* pre, const float* post, float scale, int64_t rows, int columns,
              Dtype dtype, void* stream) {
    const int64_t blocks = rows * (columns / kBlock);
    hadamard_blocks<<<warp_grid(blocks), dim3(32, kWarps), 0, static_cast<cudaStream_t>(stream)>>>(
        x, y, pre, post, scale, blocks, columns, dtype);
    check(cudaGetLastError(), "launching the Hadamard transform");
}

}  // namespace exl3::cuda
