// The product for a moderate number of rows on any GPU, as a chain of three kernels:
//
//   rotate    scales and transforms each row, into float16 in tensor-core order
//   multiply  streams the trellis, decodes it in registers and sums a slice of the depth
//   finish    adds the slices in a fixed order, transforms, scales and stores
//
// On Hopper and later each starts while the one before still runs, so `multiply` has its first
// weights in shared memory by the time the activations are ready.
#include <algorithm>

#include "decode.cuh"
#include "product.cuh"

namespace exl3::cuda {
namespace {

constexpr int kThreads = 128;   // of `multiply`: four warps, two tile columns each
constexpr int kStageBands = 4;  // tile rows per pipeline stage
constexpr int kGroupRows = 8;   // activation rows per tensor-core instruction
constexpr int kGroupWords = kGroupRows * kTile / 2;

EXL3_HELPER int stage_count(int groups) { return groups == 8 ? 3 : 4; }  // within 48 KB at any rate
EXL3_HELPER int stage_words(int tile_stride, int groups) {
    return kStageBands * (kBlockTiles * tile_stride + groups * kGroupWords);
}

struct Problem : Product {
    int octets;  // of rows in one chunk, which one thread block multiplies
    int chunks;
    int splits;
    int n;
    uint32_t* rotated;  // [segment][chunk][k / 16][group][lane][2]
    float* row_scales;  // [segment][row]
    float* partial;     // [split][row][n]
};

// One thread block per row and segment. A power of two per row keeps the result inside float16's
// range, whatever the size of the activations and scales.
__global__ void __launch_bounds__(1024) rotate(const __grid_constant__ Problem p) {
    __shared__ unsigned warp_largest[32];
    const int row = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const Input& input = p.input;
    const uint16_t* suh = p.segments[blockIdx.y].suh;
    await_previous_kernel();
    allow_next_kernel();  // only now: the previous kernel may have written the weights

    const auto load = [&](int block, float (&v)[4]) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int column = block * kBlock + lane * 4 + i, safe = min(column, input.in_features - 1);
            const float value = load_as_float(input.x, size_t(row) * input.in_features + safe, input.dtype) * load_half(suh, safe);
            v[i] = column == safe ? value : 0.0f;
        }
    };
    const int blocks = input.k / kBlock;
    float v[4], largest = 0.0f;
#pragma unroll 4
    for (int block = warp; block < blocks; block += warps) {
        load(block, v);
        largest = fmaxf(fmaxf(largest, fmaxf(fabsf(v[0]), fabsf(v[1]))), fmaxf(fabsf(v[2]), fabsf(v[3])));
    }
    const unsigned in_warp = __reduce_max_sync(kWholeWarp, __float_as_uint(largest));
    if (lane == 0) warp_largest[warp] = in_warp;
    __syncthreads();
    // The largest input becomes less than 2^8, so that a sum of 128 stays under 2^15.
    const int exponent = max(__reduce_max_sync(kWholeWarp, lane < warps ? warp_largest[lane] : 0u) >> 23, 16u);
    const float shrink = __uint_as_float((261 - exponent) << 23);
    if (threadIdx.x == 0) p.row_scales[blockIdx.y * input.rows + row] = __uint_as_float((exponent - 7) << 23);

    const int chunk_rows = p.octets * kGroupRows, band_words = p.octets * kGroupWords;
    uint32_t* out = p.rotated + size_t(blockIdx.y * p.chunks + row / chunk_rows) * (input.k / kTile) * band_words +
                    row % chunk_rows * 8 + lane % 2 * 4 + lane / 2 % 2;
#pragma unroll 2
    for (int block = warp; block < blocks; block += warps) {
        load(block, v);
#pragma unroll
        for (float& value : v) value *= shrink;
        warp_hadamard(v);
        uint32_t* band = out + (block * kBlockTiles + lane / 4) * band_words;
        band[0] = pack_halves(v[0], v[1]);
        band[2] = pack_halves(v[2], v[3]);
    }
}

// The weights are the tensor core's 16 x 16 operand and the activations its 16 x 8 one, so that a
// few rows cost one instruction per tile.
template <int kGroups, class States, class Values>
__device__ __forceinline__ void multiply_block(const Problem& p, Owner owner, uint32_t* shared) {
    constexpr int kStages = stage_count(kGroups), kStride = States::kMaxWords;
    constexpr int kStageWords = stage_words(kStride, kGroups), kWeightWords = stage_words(kStride, 0);
    constexpr int kInputWords = kStageWords - kWeightWords;
    const Segment& segment = p.segments[owner.segment];
    const States states(segment.half_bits);
    const Values values(segment.codebook);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;

    const int all_steps = p.input.k / (kTile * kStageBands);
    const int first = all_steps * blockIdx.y / p.splits, steps = all_steps * (blockIdx.y + 1) / p.splits - first;
    const int words = States::words(segment.half_bits);
    const size_t band_words = size_t(segment.n / kTile) * words;

    // A warp copies one band of each stage, and four lanes share a tile.
    const uint32_t* weights = segment.trellis + (first * kStageBands + warp) * band_words +
                              size_t(owner.block * kBlockTiles + lane / 4) * words + lane % 4 * 4;
    const auto fetch_weights = [&](int step, int stage) {
        uint32_t* to = shared + stage * kStageWords + (warp * kBlockTiles + lane / 4) * kStride + lane % 4 * 4;
        const uint32_t* from = weights + step * kStageBands * band_words;
#pragma unroll
        for (int word = 0; word < kStride; word += 16)
            if (word + lane % 4 * 4 < words) copy_async(shared_address(to + word), from + word);
    };
    const uint32_t* inputs = p.rotated + (size_t(owner.segment * p.chunks + blockIdx.z) * all_steps + first) * kInputWords;
    const auto fetch_inputs = [&](int step, int stage) {
#pragma unroll
        for (int base = 0; base < kInputWords; base += 4 * kThreads) {
            const int word = base + 4 * threadIdx.x;
            if (word < kInputWords) copy_async(shared_address(shared + stage * kStageWords + kWeightWords + word), inputs + step * kInputWords + word);
        }
    };

    for (int step = 0; step < min(kStages - 1, steps); ++step) fetch_weights(step, step);
    await_previous_kernel();
    for (int step = 0; step < kStages - 1; ++step) {
        if (step < steps) fetch_inputs(step, step);
        commit_copies();
    }

    float sums[2][kGroups][4] = {};
    for (int step = 0, stage = 0, spare = kStages - 1; step < steps; ++step, spare = stage, stage = (stage + 1) % kStages) {
        await_copies<kStages - 2>();
        __syncthreads();
        if (const int ahead = step + kStages - 1; ahead < steps) fetch_weights(ahead, spare), fetch_inputs(ahead, spare);
        commit_copies();
        const uint32_t* tiles = shared + stage * kStageWords + 2 * warp * kStride;
        const uint2* x = reinterpret_cast<const uint2*>(shared + stage * kStageWords + kWeightWords) + lane;
#pragma unroll
        for (int band = 0; band < kStageBands; ++band) {
            uint32_t transposed[2][4];
#pragma unroll
            for (int t = 0; t < 2; ++t) {
                uint32_t pairs[4];
                decode_tile(tiles + (band * kBlockTiles + t) * kStride, states, values, pairs);
                transposed[t][0] = pairs[0], transposed[t][1] = pairs[2], transposed[t][2] = pairs[1], transposed[t][3] = pairs[3];
            }
#pragma unroll
            for (int group = 0; group < kGroups; ++group) {
                const uint2 rows = x[(band * kGroups + group) * 32];
                mma(sums[0][group], transposed[0], rows.x, rows.y);
                mma(sums[1][group], transposed[1], rows.x, rows.y);
            }
        }
    }

    float* out = p.partial + size_t(blockIdx.y) * p.input.rows * p.n + blockIdx.x * kBlock + 2 * warp * kTile + lane / 4;
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int row = (blockIdx.z * kGroups + group) * kGroupRows + lane % 4 * 2 + i % 2;
            if (row >= p.input.rows) continue;
            out[size_t(row) * p.n + i / 2 * 8] = sums[0][group][i];
            out[size_t(row) * p.n + i / 2 * 8 + kTile] = sums[1][group][i];
        }
}

template <int kGroups, class Values>
__device__ __forceinline__ void multiply_at_rate(const Problem& p, Owner owner, uint32_t* shared) {
    const int half_bits = p.segments[owner.segment].half_bits;
    if (half_bits == 8) multiply_block<kGroups, FourBitStates, Values>(p, owner, shared);
    else if (half_bits <= 10) multiply_block<kGroups, NarrowStates, Values>(p, owner, shared);
    else multiply_block<kGroups, WideStates, Values>(p, owner, shared);
}

int tile_stride(int half_bits) {
    return half_bits == 8 ? FourBitStates::kMaxWords : half_bits <= 10 ? NarrowStates::kMaxWords : WideStates::kMaxWords;
}

// Grid: (block of 128 columns, slice of the depth, chunk of rows).
template <int kGroups>
__global__ void __launch_bounds__(kThreads, kGroups <= 2 ? 8 : 4) multiply(const __grid_constant__ Problem p) {
    extern __shared__ __align__(16) uint32_t stages[];
    allow_next_kernel();
    const Owner owner = owner_of(p, blockIdx.x);
    if (p.segments[owner.segment].codebook == Codebook::kMul1) multiply_at_rate<kGroups, ByteSumCodebook>(p, owner, stages);
    else multiply_at_rate<kGroups, HalfPairCodebook>(p, owner, stages);
}

// One warp per row and block of 128 columns.
__global__ void finish(const __grid_constant__ Problem p) {
    const int row = blockIdx.y * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
    const Owner owner = owner_of(p, blockIdx.x);
    const Segment& segment = p.segments[owner.segment];
    const int column = owner.block * kBlock + lane * 4;
    allow_next_kernel();
    float scale[4], bias[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        scale[i] = load_half(segment.svh, column + i);
        bias[i] = segment.bias ? load_half(segment.bias, column + i) : 0.0f;
    }
    await_previous_kernel();
    if (row >= p.input.rows) return;

    const float row_scale = __ldcg(p.row_scales + owner.segment * p.input.rows + row);
    const float* partial = p.partial + size_t(row) * p.n + blockIdx.x * kBlock + lane * 4;
    float v[4] = {};
    constexpr int kInFlight = 16;
    for (int first = 0; first < p.splits; first += kInFlight) {
        float4 parts[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
            parts[i] = first + i < p.splits ? __ldcg(reinterpret_cast<const float4*>(partial + size_t(first + i) * p.input.rows * p.n))
                                            : float4{};
#pragma unroll
        for (const float4& part : parts) v[0] += part.x, v[1] += part.y, v[2] += part.z, v[3] += part.w;
    }
    warp_hadamard(v);
#pragma unroll
    for (int i = 0; i < 4; ++i)
        if (column + i < segment.out_features)
            store_float(segment.y, size_t(row) * segment.out_features + column + i,
                        fmaf(v[i] * (scale[i] / kBlock), row_scale, bias[i]), p.input.dtype);
}

}  // namespace

size_t chain_product(const Product& product, int splits, void* workspace, void* stream) {
    const int rows = product.input.rows, k = product.input.k;
    Problem p{product, rows <= 8 ? 1 : rows <= 16 ? 2 : rows <= 32 ? 4 : 8};
    p.chunks = (rows - 1) / (p.octets * kGroupRows) + 1, p.splits = splits, p.n = p.blocks * kBlock;
    Workspace room{workspace};
    p.rotated = room.take<uint32_t>(size_t(p.count) * p.chunks * p.octets * kGroupRows * k / 2);
    p.partial = room.take<float>(size_t(splits) * rows * p.n);
    p.row_scales = room.take<float>(p.count * rows);
    if (!workspace) return room.used;

    int stride = 0;
    for (int s = 0; s < p.count; ++s) stride = std::max(stride, tile_stride(p.segments[s].half_bits));
    launch<rotate, false>({dim3(rows, p.count), 32 * std::min(32, k / kBlock)}, stream, p);
    const Shape shape{dim3(p.blocks, splits, p.chunks), kThreads, 4 * stage_count(p.octets) * stage_words(stride, p.octets)};
    if (p.octets == 1) launch<multiply<1>, false>(shape, stream, p);
    else if (p.octets == 2) launch<multiply<2>, false>(shape, stream, p);
    else if (p.octets == 4) launch<multiply<4>, false>(shape, stream, p);
    else launch<multiply<8>, false>(shape, stream, p);
    launch<finish, false>({dim3(p.blocks, (rows + 3) / 4), 128}, stream, p);
    return room.used;
}

}  // namespace exl3::cuda
