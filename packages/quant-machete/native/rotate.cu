// ParoQuant's channel scales and rounds of plane rotations, in registers.
//
// A warp takes a chunk of 128 channels, and each lane two of a round's pairs. The pairs of two rounds form even
// cycles, so each pair can keep one value for the next round and send the other on. That takes two shuffles a round,
// a quarter of the traffic of going through shared memory. _rotation.py works the routes out.
#include "expand.cuh"

namespace machete {
namespace {

// A chunk's first record has the scales of the four channels that a lane starts with, and their numbers as bytes.
// Each round's has a cosine and a sine for both pairs, and a route.
struct Record {
    float4 factors[32];
    uint32_t words[32];
};

// A route starts with four lanes of five bits: whom each shuffle is taken from, and whom it goes to.
constexpr uint32_t kCrossesOut = 1 << 20;  // the first pair sends by the second shuffle
constexpr uint32_t kCrossesIn = 1 << 21;   // the first pair receives by it
constexpr uint32_t kKeepsOdd = 1 << 22;    // in the last round: the first pair ends reversed. The next bit is the second's

// Of one row, as kept and sent of the first pair, then of the second.
using Values = float[4];

__device__ __forceinline__ void turn(Values& v, float4 f) {
    const float first = fmaf(f.x, v[0], f.y * v[1]), second = fmaf(f.z, v[2], f.w * v[3]);
    v[1] = fmaf(f.x, v[1], -f.y * v[0]), v[3] = fmaf(f.z, v[3], -f.w * v[2]);
    v[0] = first, v[2] = second;
}

__device__ __forceinline__ void exchange(Values& v, uint32_t lanes, bool crosses_out, bool crosses_in) {
    const float first = __shfl_sync(~0u, crosses_out ? v[3] : v[1], lanes);
    const float second = __shfl_sync(~0u, crosses_out ? v[1] : v[3], lanes >> 5);
    v[1] = crosses_in ? second : first, v[3] = crosses_in ? first : second;
}

template <typename T>
__device__ __forceinline__ void store_in_order(T* to, const Values& v, uint32_t route) {
    const bool first = route & kKeepsOdd, second = route & 2 * kKeepsOdd;
    if constexpr (sizeof(T) == 4) {
        *reinterpret_cast<float4*>(to) = {first ? v[1] : v[0], first ? v[0] : v[1], second ? v[3] : v[2],
                                          second ? v[2] : v[3]};
    } else {
        *reinterpret_cast<uint2*>(to) = {
            __byte_perm(bits_as<uint32_t>(rounded<T>(v[0], v[1])), 0, first ? 0x1032 : 0x3210),
            __byte_perm(bits_as<uint32_t>(rounded<T>(v[2], v[3])), 0, second ? 0x1032 : 0x3210)};
    }
}

// The lanes' scattered reads of a row fall in two cache lines. Rows beyond `count` repeat the last. `channels` are
// those left to read and to write. One that is not there has the scale zero.
template <typename T, int kRows>
__device__ __forceinline__ void rotate_rows(const Rotating& r, const Record* table, const T* from, T* to, int count,
                                            int2 channels) {
    const int lane = threadIdx.x % 32;
    const uint32_t sources = table->words[lane];
    Values v[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int channel = sources >> 8 * i & 255;
            v[row][i] = static_cast<float>(from[channel < channels.x ? channel : 0]);
        }
        if (row + 1 < count) from += r.x_stride;
    }
    const float4 scales = table->factors[lane];
#pragma unroll
    for (Values& own : v) own[0] *= scales.x, own[1] *= scales.y, own[2] *= scales.z, own[3] *= scales.w;
    uint32_t route = 0;
#pragma unroll(kRows == 1 ? 4 : 1)
    for (int round = 1; round <= r.rounds; ++round) {
        const float4 factors = table[round].factors[lane];
        route = table[round].words[lane];
#pragma unroll
        for (Values& own : v) turn(own, factors), exchange(own, route, route & kCrossesOut, route & kCrossesIn);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row, to += r.outputs)
        if (row < count && 4 * lane < channels.y) store_in_order(to + 4 * lane, v[row], route);
}

// For gradients: every step transposed, from the last to the first.
template <typename T>
__device__ __forceinline__ void rotate_row_back(const Rotating& r, const Record* table, const T* from, T* to,
                                                int2 channels) {
    const int lane = threadIdx.x % 32;
    Values v;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const bool is_reversed = table[r.rounds].words[lane] & kKeepsOdd << i / 2;
        v[i] = 4 * lane < channels.x ? static_cast<float>(from[4 * lane + (i ^ is_reversed)]) : 0;
    }
    for (int round = r.rounds; round > 0; --round) {
        const float4 f = table[round].factors[lane];
        const uint32_t route = table[round].words[lane];
        exchange(v, route >> 10, route & kCrossesIn, route & kCrossesOut);
        turn(v, {f.x, -f.y, f.z, -f.w});
    }
    const float4 f = table->factors[lane];
    const Values scales = {f.x, f.y, f.z, f.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
        if (const int channel = table->words[lane] >> 8 * i & 255; channel < channels.y)
            to[channel] = static_cast<T>(v[i] * scales[i]);
}

// The table is fetched while the kernel before still runs. With few rows, a block is small enough to stand beside
// two of the streaming kernel's, so the product that follows fetches its weights meanwhile too.
template <typename T, int kRows>
__global__ void __maxnreg__(kRows > 4 ? 64 : 32) rotate_kernel(const __grid_constant__ Rotating r, int chunks, int down) {
    extern __shared__ uint4 memory[];
    allow_next_kernel();
    const int chunk = blockIdx.x % chunks, group = blockIdx.y, part = blockIdx.z, warps = blockDim.x / 32;
    int64_t expert = 0;
    if (r.choices) {
        await_previous_kernel();
        expert = __ldcg(reinterpret_cast<const long long*>(r.choices) + group);
        if (expert < 0 || expert >= r.experts) return;
    }
    const int bytes = (1 + r.rounds) * sizeof(Record);
    const char* own = r.tables + ((expert * r.parts + part) * chunks + chunk) * bytes;
    for (int done = 16 * threadIdx.x; done < bytes; done += 16 * blockDim.x)
        copy_async(shared_address(memory) + done, own + done);
    commit_copies();
    await_copies<0>();
    __syncthreads();
    await_previous_kernel();

    constexpr int kStep = kRows ? kRows : 1;
    const Record* table = reinterpret_cast<const Record*>(memory);
    const int2 channels = {r.inputs - chunk * kChunk, r.outputs - chunk * kChunk};
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
#pragma unroll 1
    for (int row = (blockIdx.x / chunks * warps + warp) * kStep; row < r.rows; row += down * warps * kStep) {
        const T* from = static_cast<const T*>(r.x) + group * r.group_stride + row * r.x_stride + chunk * kChunk;
        T* to = static_cast<T*>(r.y) + (int64_t{part * r.groups + group} * r.rows + row) * r.outputs + chunk * kChunk;
        if constexpr (kRows) rotate_rows<T, kRows>(r, table, from, to, r.rows - row, channels);
        else rotate_row_back(r, table, from, to, channels);
    }
}

template <typename T>
void launch_rotation(const Rotating& r, int rows_at_once, int warps, int down, void* stream) {
    const int chunks = (r.outputs + kChunk - 1) / kChunk;
    const Shape shape{dim3(chunks * down, r.groups, r.parts), 32 * warps, (1 + r.rounds) * int{sizeof(Record)}};
    if (rows_at_once == 0) launch<rotate_kernel<T, 0>>(shape, stream, r, chunks, down);
    else if (rows_at_once == 1) launch<rotate_kernel<T, 1>>(shape, stream, r, chunks, down);
    else if (rows_at_once == 4) launch<rotate_kernel<T, 4>>(shape, stream, r, chunks, down);
    else launch<rotate_kernel<T, 8>>(shape, stream, r, chunks, down);
}

}  // namespace

void rotate(const Rotating& r, int type, int rows_at_once, int warps, int down, void* stream) {
    const auto launcher = type == 0   ? launch_rotation<half>
                          : type == 1 ? launch_rotation<nv_bfloat16>
                                      : launch_rotation<float>;
    launcher(r, rows_at_once, warps, down, stream);
}

}  // namespace machete
