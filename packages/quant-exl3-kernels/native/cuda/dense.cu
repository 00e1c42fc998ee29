// Whole matrices: decoding a trellis to plain numbers, and the stand-alone Hadamard transform.
#include "api.h"
#include "decode.cuh"

namespace exl3::cuda {
namespace {

__device__ __forceinline__ void decode_any(const uint32_t* tile, const WideStates& states, Codebook codebook,
                                           uint32_t (&pairs)[4]) {
    if (codebook == Codebook::kMul1) decode_tile(tile, states, ByteSumCodebook(codebook), pairs);
    else decode_tile(tile, states, HalfPairCodebook(codebook), pairs);
}

// One warp per tile.
__global__ void reconstruct_tiles(const uint32_t* trellis, uint16_t* q, int64_t tiles, int n, int half_bits, Codebook codebook) {
    const int64_t tile = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
    if (tile >= tiles) return;
    uint32_t pairs[4];
    decode_any(trellis + tile * tile_words(half_bits), WideStates(half_bits), codebook, pairs);
    uint16_t* corner = q + (tile / (n / kTile) * n + tile % (n / kTile)) * kTile;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const int position = 8 * threadIdx.x + i;
        corner[size_t(tile_row(position)) * n + tile_column(position)] = static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16);
    }
}

// Entries (row, column) and (row, column + 1) of the 16 x 16 transform, normalised.
__device__ __forceinline__ uint32_t hadamard16_pair(int row, int column) {
    const float first = __popc(row & column) % 2 ? -0.25f : 0.25f;
    return pack_halves(first, row % 2 ? -first : first);
}

// One thread block per 128 x 128 weights. H128 is H8 (x) H16: tensor cores apply H16 to both sides
// of each tile, and H8 runs across tiles in registers, first along a band and then down a column.
__global__ void __launch_bounds__(256) dequantize_blocks(const Segment segment, Dtype dtype) {
    __shared__ uint4 exchange[kBlockTiles][kBlockTiles][33];  // padded against bank conflicts
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, words = tile_words(segment.half_bits);
    const int row = lane / 4, column = lane % 4 * 2;
    // Being symmetric, it serves as either operand.
    const uint32_t h16[4] = {hadamard16_pair(row, column), hadamard16_pair(row + 8, column),
                             hadamard16_pair(row, column + 8), hadamard16_pair(row + 8, column + 8)};
    const WideStates states(segment.half_bits);
    const uint32_t* band =
        segment.trellis + (size_t(blockIdx.y * kBlockTiles + warp) * (segment.n / kTile) + blockIdx.x * kBlockTiles) * words;

    float v[8][kBlockTiles];  // [the lane's element of a tile][tile]
#pragma unroll
    for (int tile = 0; tile < kBlockTiles; ++tile) {
        uint32_t pairs[4];
        decode_any(band + tile * words, states, segment.codebook, pairs);
        float left[2][4] = {}, both[2][4] = {};
        mma(left[0], h16, pairs[0], pairs[1]);
        mma(left[1], h16, pairs[2], pairs[3]);
        const uint32_t rotated[4] = {pack_halves(left[0][0], left[0][1]), pack_halves(left[0][2], left[0][3]),
                                     pack_halves(left[1][0], left[1][1]), pack_halves(left[1][2], left[1][3])};
        mma(both[0], rotated, h16[0], h16[2]);
        mma(both[1], rotated, h16[1], h16[3]);
#pragma unroll
        for (int i = 0; i < 8; ++i) v[i][tile] = both[i / 4][i % 4];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) thread_hadamard(v[i]);
#pragma unroll
    for (int tile = 0; tile < kBlockTiles; ++tile)
        exchange[warp][tile][lane] = {pack_halves(v[0][tile], v[1][tile]), pack_halves(v[2][tile], v[3][tile]),
                                      pack_halves(v[4][tile], v[5][tile]), pack_halves(v[6][tile], v[7][tile])};
    __syncthreads();

    // A thread now takes eight consecutive columns of one row in each band, for 16-byte stores.
    const int my_row = 2 * warp + lane / 16, my_tile = lane % 16 / 2, my_half = lane % 2;
#pragma unroll
    for (int b = 0; b < kBlockTiles; ++b)
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const auto* held = reinterpret_cast<const uint32_t*>(&exchange[b][my_tile][my_row % 8 * 4 + i]);
            const float2 pair = __half22float2(as_half2(held[2 * my_half + my_row / 8]));
            v[2 * i][b] = pair.x, v[2 * i + 1][b] = pair.y;
        }
    const int out_column = blockIdx.x * kBlock + lane % 16 * 8;
    float svh[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) thread_hadamard(v[i]), svh[i] = load_half(segment.svh, out_column + i) / kBlockTiles;
#pragma unroll
    for (int b = 0; b < kBlockTiles; ++b) {
        const int out_row = blockIdx.y * kBlock + b * kTile + my_row;
        const float suh = load_half(segment.suh, out_row);
        const size_t at = size_t(out_row) * segment.n + out_column;
        float w[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) w[i] = v[i][b] * suh * svh[i];
        if (dtype == Dtype::kFloat) {
            auto* out = reinterpret_cast<float4*>(static_cast<float*>(segment.y) + at);
            out[0] = {w[0], w[1], w[2], w[3]}, out[1] = {w[4], w[5], w[6], w[7]};
            continue;
        }
        const auto pack = [&](int i) {
            if (dtype == Dtype::kHalf) return pack_halves(w[i], w[i + 1]);
            const nv_bfloat162 pair = __floats2bfloat162_rn(w[i], w[i + 1]);
            return *reinterpret_cast<const uint32_t*>(&pair);
        };
        *reinterpret_cast<uint4*>(static_cast<uint16_t*>(segment.y) + at) = {pack(0), pack(2), pack(4), pack(6)};
    }
}

// One warp per 128 values.
__global__ void hadamard_blocks(const void* x, void* y, const float* pre, const float* post, float scale, int64_t blocks,
                                int columns, Dtype dtype) {
    const int64_t block = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
    if (block >= blocks) return;
    const size_t at = block * kBlock + threadIdx.x * 4;
    const int column = at % columns;
    float v[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] = load_as_float(x, at + i, dtype) * (pre ? pre[column + i] : 1.0f);
    warp_hadamard(v);
#pragma unroll
    for (int i = 0; i < 4; ++i) store_float(y, at + i, v[i] * kHadamardNorm * scale * (post ? post[column + i] : 1.0f), dtype);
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
    dequantize_blocks<<<dim3(segment.n / kBlock, k / kBlock), 256, 0, static_cast<cudaStream_t>(stream)>>>(segment, dtype);
    check(cudaGetLastError(), "launching the EXL3 dequantization");
}

void hadamard(const void* x, void* y, const float* pre, const float* post, float scale, int64_t rows, int columns,
              Dtype dtype, void* stream) {
    const int64_t blocks = rows * (columns / kBlock);
    hadamard_blocks<<<warp_grid(blocks), dim3(32, kWarps), 0, static_cast<cudaStream_t>(stream)>>>(x, y, pre, post, scale, blocks,
                                                                                                 columns, dtype);
    check(cudaGetLastError(), "launching the Hadamard transform");
}

}  // namespace exl3::cuda
