// y = ((x * suh) H) Q H * svh + bias for several matrices at once, as a chain of three kernels:
//
//   rotate    scales and transforms each row, into float16 in tensor-core order
//   multiply  streams the trellis, decodes it in registers and sums a slice of the depth
//   finish    adds the slices in a fixed order, transforms, scales and stores
//
// On Hopper and later each starts while the one before still runs, so `multiply` has its first
// weights in shared memory by the time the activations are ready.
#include <algorithm>
#include <atomic>

#include "api.h"
#include "decode.cuh"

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

struct Problem {
    Input input;
    Segment segments[kMaxSegments];
    int end_block[kMaxSegments];  // running total of 128-column blocks
    int groups;                   // of rows in one chunk, which one thread block multiplies
    int chunks;
    int splits;
    int n;
    uint32_t* rotated;  // [segment][chunk][k / 16][group][lane][2]
    float* row_scales;  // [segment][row]
    float* partial;     // [split][row][n]
};

struct Owner {
    int segment, block;
};

__device__ __forceinline__ Owner owner_of(const Problem& p, int block) {
    int segment = 0;
    while (block >= p.end_block[segment]) ++segment;
    return {segment, segment ? block - p.end_block[segment - 1] : block};
}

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

    const int chunk_rows = p.groups * kGroupRows, band_words = p.groups * kGroupWords;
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
            if (word + lane % 4 * 4 < words) copy_async(to + word, from + word);
    };
    const uint32_t* inputs = p.rotated + (size_t(owner.segment * p.chunks + blockIdx.z) * all_steps + first) * kInputWords;
    const auto fetch_inputs = [&](int step, int stage) {
#pragma unroll
        for (int base = 0; base < kInputWords; base += 4 * kThreads) {
            const int word = base + 4 * threadIdx.x;
            if (word < kInputWords) copy_async(shared + stage * kStageWords + kWeightWords + word, inputs + step * kInputWords + word);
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
    const int row = blockIdx.y * blockDim.y + threadIdx.y;
    const Owner owner = owner_of(p, blockIdx.x);
    const Segment& segment = p.segments[owner.segment];
    const int column = owner.block * kBlock + threadIdx.x * 4;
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
    const float* partial = p.partial + size_t(row) * p.n + blockIdx.x * kBlock + threadIdx.x * 4;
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

// Whether the code that this device runs has the waits in it. A new GPU may be running old PTX.
bool can_overlap() {
    static std::atomic<int> known[64];
    int device;
    check(cudaGetDevice(&device), "finding the current device");
    if (device >= 64) return false;
    if (!known[device]) {
        cudaFuncAttributes attributes;
        check(cudaFuncGetAttributes(&attributes, rotate), "loading the EXL3 matmul");
        known[device] = attributes.ptxVersion;
    }
    return known[device] >= 90;
}

int groups_for(int rows) { return rows <= 8 ? 1 : rows <= 16 ? 2 : rows <= 32 ? 4 : 8; }

struct Layout {
    int groups, chunks;
    size_t partial, row_scales, total;  // byte offsets; the rotated inputs come first

    Layout(int rows, int k, int n, int segments, int splits)
        : groups(groups_for(rows)),
          chunks((rows - 1) / (groups * kGroupRows) + 1),
          partial(size_t(segments) * chunks * groups * kGroupRows * k * sizeof(half)),
          row_scales(partial + size_t(splits) * rows * n * sizeof(float)),
          total(row_scales + size_t(segments) * rows * sizeof(float)) {}
};

}  // namespace

size_t matmul_workspace_bytes(int rows, int k, int n, int segments, int splits) {
    return Layout(rows, k, n, segments, splits).total;
}

void matmul(const Input& input, const std::vector<Segment>& segments, int splits, void* workspace, void* stream) {
    const int count = static_cast<int>(segments.size());
    if (count > kMaxSegments) throw std::invalid_argument("too many matrices for one launch");
    Problem p{input};
    int stride = 0;
    for (int s = 0; s < count; ++s) {
        p.segments[s] = segments[s];
        p.n += segments[s].n;
        p.end_block[s] = p.n / kBlock;
        stride = std::max(stride, tile_stride(segments[s].half_bits));
    }
    const Layout layout(input.rows, input.k, p.n, count, splits);
    p.groups = layout.groups, p.chunks = layout.chunks, p.splits = splits;
    p.rotated = static_cast<uint32_t*>(workspace);
    p.partial = reinterpret_cast<float*>(static_cast<char*>(workspace) + layout.partial);
    p.row_scales = reinterpret_cast<float*>(static_cast<char*>(workspace) + layout.row_scales);

    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const unsigned attributes = can_overlap() ? 1 : 0;
    const auto launch = [&](void (*kernel)(Problem), dim3 grid, dim3 block, size_t shared_bytes) {
        const cudaLaunchConfig_t config{grid, block, shared_bytes, static_cast<cudaStream_t>(stream), &overlap, attributes};
        check(cudaLaunchKernelEx(&config, kernel, p), "launching the EXL3 matmul");
    };
    launch(rotate, dim3(input.rows, count), 32 * std::min(32, input.k / kBlock), 0);
    launch(p.groups == 1 ? multiply<1> : p.groups == 2 ? multiply<2> : p.groups == 4 ? multiply<4> : multiply<8>,
           dim3(p.n / kBlock, splits, p.chunks), kThreads, stage_count(p.groups) * stage_words(stride, p.groups) * sizeof(uint32_t));
    const int warps = std::min(input.rows, 4);
    launch(finish, dim3(p.n / kBlock, (input.rows - 1) / warps + 1), dim3(32, warps), 0);
}

}  // namespace exl3::cuda
