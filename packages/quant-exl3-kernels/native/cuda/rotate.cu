// Scales and rotates x for the tiled product, once for each segment.
#include "rotate.cuh"
#include "run.cuh"

namespace exl3::cuda {
namespace {

constexpr int kHeld = 4;  // chunks of 128 inputs in a warp's registers

// One thread block per row and segment. A power of two brings the row's largest input under 2^12 / k. Then
// float16 holds every sum that follows, whatever the size of the activations and scales.
__global__ void __launch_bounds__(1024)
    rotate_kernel(const __grid_constant__ Product p, const __grid_constant__ Rotated rotated) {
    __shared__ uint32_t warp_largest[32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32, chunks = p.input.k / kBlock;
    const int group = blockIdx.x / p.input.rows, in_group = blockIdx.x % p.input.rows, row = in_group % rotated.height;
    const size_t tile = size_t(blockIdx.y) * rotated.tiles + group * rotated.tiles_in_group + in_group / rotated.height;
    const int64_t source = group * p.groups.stride + int64_t{in_group} * p.input.in_features;
    const uint16_t* suh = p.segments[blockIdx.y].suh;
    const TensorHadamard hadamard(true);
    if (blockIdx.x == 0 && threadIdx.x * kTile < p.input.k) prefetch(suh + threadIdx.x * kTile);
    allow_next_kernel();
    await_previous_kernel();
    const int expert = expert_of(p, group);
    if (expert < 0) return;

    float v[kHeld][4];
    const auto load = [&](int first) {
        uint2 halves[kHeld] = {};
#pragma unroll
        for (int i = 0; i < kHeld; ++i)
            if (first + i < chunks)
                halves[i] = reinterpret_cast<const uint2*>(suh + size_t(expert) * p.input.k)[32 * (first + i) + lane];
        load_inputs(p.input, kHeld, [&](int i) { return Place{source, (first + i) * kBlock + 4 * lane}; }, v, [] {});
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
            float scales[4];
            widen(halves[i], scales);
#pragma unroll
            for (int j = 0; j < 4; ++j) v[i][j] *= scales[j];
        }
    };
    float largest = 0;
#pragma unroll 1
    for (int first = warp * kHeld; first < chunks; first += warps * kHeld) {
        load(first);
#pragma unroll
        for (int i = 0; i < 4 * kHeld; ++i) largest = fmaxf(largest, fabsf(v[i / 4][i % 4]));
    }
    const uint32_t in_warp = __reduce_max_sync(kWholeWarp, __float_as_uint(largest));
    if (lane == 0) warp_largest[warp] = in_warp;
    __syncthreads();
    const int found = __reduce_max_sync(kWholeWarp, lane < warps ? warp_largest[lane] : 0u) >> 23;
    const int exponent = min(max(found + 20 - __clz(p.input.k - 1), 2), 252);
    const float shrink = __uint_as_float((253 - exponent) << 23);
    if (threadIdx.x == 0) rotated.scales[tile * rotated.height + row] = __uint_as_float((exponent + 2) << 23);

    // A step's input 16t + 8h + 2s + e goes to place 16s + 8h + 2t + e. This lane has all four (t % 2, e).
    const int g = lane / 4, piece = (g % 2 + lane % 2 * 2) * 2 + lane / 2 % 2;
    const size_t step_bytes = rotated.height * 2 * kStep;
    char* const to = rotated.values + (tile * 2 * chunks + g / 4) * step_bytes + row * 2 * kStep +
                     (piece ^ row % 8) * 16 + g / 2 % 2 * 8;
#pragma unroll 1
    for (int first = warp * kHeld; first < chunks; first += warps * kHeld) {
        if (chunks > warps * kHeld) load(first);
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
            float r[4];
            hadamard({pack_halves(v[i][0] * shrink, v[i][1] * shrink), pack_halves(v[i][2] * shrink, v[i][3] * shrink)},
                     r);
            if (first + i < chunks)
                *reinterpret_cast<uint2*>(to + 2 * (first + i) * step_bytes) = {pack_halves(r[0], r[1]),
                                                                                pack_halves(r[2], r[3])};
        }
    }
}

}  // namespace

void rotate_rows(const Product& p, const Rotated& rotated, void* stream) {
    // With many rows, several small blocks on a multiprocessor gain more than reading x twice costs.
    const int warps = std::min(p.groups.count * p.input.rows > 128 ? 8 : 32, (p.input.k / kBlock + kHeld - 1) / kHeld);
    launch<rotate_kernel>({dim3(p.groups.count * p.input.rows, p.count), 32 * warps}, stream, p, rotated);
}

}  // namespace exl3::cuda
