// Tail-biting Viterbi search (see format.h), one thread block per tile.
//
// The whole codebook lives in the block's registers, as 64 float16 pairs per thread, so a pair of
// candidates costs three instructions: subtract, multiply-add, min. Steps store costs instead of
// predecessors, and the trace back repeats the comparisons along the winning path alone.
#include "api.h"
#include "decode.cuh"

namespace exl3::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
constexpr int kRun = 8;    // consecutive states, and nodes, in a thread's run
constexpr int kRuns = 16;  // per thread
constexpr uint16_t kInfinity = 0x7C00;

EXL3_HELPER int node_count(int half_bits) { return kStates >> half_bits / 2; }
// Two sets of 2^15 costs would not fit the shared memory of consumer cards.
EXL3_HELPER int cost_buffers(int half_bits) { return half_bits < 4 ? 1 : 2; }
// Above 4 bits there are too few nodes for every thread, so neighbouring lanes share a run of them.
EXL3_HELPER int sharing_lanes(int half_bits) { return half_bits <= 8 ? 1 : 1 << (half_bits / 2 - 4); }

__device__ __forceinline__ uint32_t value_pair(Codebook codebook, uint32_t state) {
    return codebook == Codebook::kMul1 ? ByteSumCodebook(codebook)(state, state + 1) : HalfPairCodebook(codebook)(state, state + 1);
}

struct Shared {
    float targets[kTileWeights];
    uint16_t states[kTileWeights];
    unsigned warp_least[2][kWarps];
    unsigned cheapest;
    int seam;
    bool closed;
    unsigned long long taken;
};

template <int kHalfBits>
struct Viterbi {
    static constexpr int kNodes = node_count(kHalfBits), kSharing = sharing_lanes(kHalfBits);
    static constexpr bool kInPlace = cost_buffers(kHalfBits) == 1;

    Shared& shared;
    uint16_t* costs;    // float16 bits; being positive, they also order as integers
    uint16_t* history;  // [257][kNodes]: the costs before each position
    Codebook codebook;
    half2 table[kRuns][kRun / 2];

    // The first state of a thread's run; the run's number is the state's top four bits.
    __device__ __forceinline__ static int first_state(int run) {
        return run << 12 | threadIdx.x % kSharing * (4096 / kSharing) | threadIdx.x / kSharing * kRun;
    }

    __device__ __forceinline__ void fill_table() {
#pragma unroll
        for (int run = 0; run < kRuns; ++run)
#pragma unroll
            for (int i = 0; i < kRun / 2; ++i) table[run][i] = as_half2(value_pair(codebook, first_state(run) + 2 * i));
    }

    // The costs of the nodes that a run's four pairs leave.
    template <int A>
    __device__ __forceinline__ static void load_sources(const uint16_t* from, half2 (&sources)[kRun / 2]) {
        if constexpr (A == 1) {
            const uint2 four = *reinterpret_cast<const uint2*>(from);
            sources[0] = __low2half2(as_half2(four.x)), sources[1] = __high2half2(as_half2(four.x));
            sources[2] = __low2half2(as_half2(four.y)), sources[3] = __high2half2(as_half2(four.y));
        } else if constexpr (A == 2) {
            const half2 two = *reinterpret_cast<const half2*>(from);
            sources[0] = sources[1] = __low2half2(two), sources[2] = sources[3] = __high2half2(two);
        } else {
            sources[0] = sources[1] = sources[2] = sources[3] = __half2half2(__ushort_as_half(*from));
        }
    }

    // Costs are kept small, and so precise, by subtracting the least cost of the step before.
    template <int kParity>
    __device__ __forceinline__ void step(int position, bool keep) {
        constexpr int A = new_bits(kHalfBits, kParity), B = new_bits(kHalfBits, kParity + 1);
        constexpr int kOutputs = B < 4 ? kRuns >> B : 1;
        const uint16_t* from = costs + (kInPlace ? 0 : kParity * kNodes) + (first_state(0) >> A);
        uint16_t* to = costs + (kInPlace ? 0 : (1 - kParity) * kNodes);
        const half2 target = __float2half2_rn(shared.targets[position]);
        const unsigned floor_bits = __reduce_min_sync(kWholeWarp, shared.warp_least[kParity][threadIdx.x % kWarps]);
        const half2 floor = as_half2(floor_bits * 0x10001u);

        half2 best[kOutputs][kRun / 2];
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            half2 sources[kRun / 2];
            load_sources<A>(from + (run << (12 - A)), sources);
#pragma unroll
            for (int i = 0; i < kRun / 2; ++i) {
                const half2 miss = __hsub2(table[run][i], target), cost = __hfma2(miss, miss, sources[i]);
                best[run % kOutputs][i] = run < kOutputs ? cost : __hmin2(best[run % kOutputs][i], cost);
            }
        }
        if (kInPlace) __syncthreads();

        half2 least = as_half2(kInfinity * 0x10001u);
#pragma unroll
        for (int out = 0; out < kOutputs; ++out) {
#pragma unroll
            for (half2& pair : best[out]) {
#pragma unroll
                for (int span = 1; span < kSharing; span *= 2) pair = __hmin2(pair, __shfl_xor_sync(kWholeWarp, pair, span));
                pair = __hsub2(pair, floor);
                least = __hmin2(least, pair);
            }
            if (threadIdx.x % kSharing) continue;
            const uint4 run = {as_bits(best[out][0]), as_bits(best[out][1]), as_bits(best[out][2]), as_bits(best[out][3])};
            *reinterpret_cast<uint4*>(to + first_state(out)) = run;
            if (keep) *reinterpret_cast<uint4*>(history + (position + 1) * kNodes + first_state(out)) = run;
        }
        const unsigned in_warp = __reduce_min_sync(kWholeWarp, min(as_bits(least) & 0xFFFF, as_bits(least) >> 16));
        if (threadIdx.x % 32 == 0) shared.warp_least[1 - kParity][threadIdx.x / 32] = in_warp;
        __syncthreads();
    }

    // From all nodes after a warm-up if `start` is negative, otherwise from that node alone.
    __device__ __forceinline__ void advance(int start) {
        for (int node = threadIdx.x; node < kNodes; node += kThreads) costs[node] = start < 0 || node == start ? 0 : kInfinity;
        if (threadIdx.x < kWarps) shared.warp_least[0][threadIdx.x] = 0;
        __syncthreads();
#pragma unroll 1
        for (int i = start < 0 ? -search_warmup(kHalfBits) : 0; i < kTileWeights; i += 2) {
            if (i == 0)
                for (int node = threadIdx.x * kRun; node < kNodes; node += kThreads * kRun)
                    *reinterpret_cast<uint4*>(history + node) = *reinterpret_cast<const uint4*>(costs + node);
            step<0>(i & 255, i >= 0);
            step<1>((i + 1) & 255, i >= 0);
        }
    }

    __device__ __forceinline__ int cheapest_end() {
        if (threadIdx.x == 0) shared.cheapest = ~0u;
        __syncthreads();
        unsigned least = ~0u;
        for (int node = threadIdx.x; node < kNodes; node += kThreads)
            least = min(least, unsigned(history[kTileWeights * kNodes + node]) << 16 | node);
        least = __reduce_min_sync(kWholeWarp, least);
        if (threadIdx.x % 32 == 0) atomicMin(&shared.cheapest, least);
        __syncthreads();
        return shared.cheapest & 0xFFFF;
    }

    // The history is far larger than L2, so each step back would wait for memory. A few steps on, the path can
    // only be at nodes whose low bits are known already, and those are few enough to fetch them all.
    __device__ __forceinline__ void fetch_ahead(int position, int node) const {
        constexpr int kAhead = kHalfBits <= 4 ? 12 / kHalfBits - 1 : 1;
        if (kHalfBits > 8 || position < kAhead) return;
        const int passed = end_bit(kHalfBits, position) - end_bit(kHalfBits, position - kAhead - 1);
        const int known = 16 - new_bits(kHalfBits, position + 1) - passed;
        const uint16_t* first = history + (position - kAhead) * kNodes + (node >> passed);
        for (int top = threadIdx.x << known; top < kStates >> new_bits(kHalfBits, position - kAhead); top += 32 << known)
            prefetch(first + top);
    }

    // One warp follows the best path into `node` at the end, and returns its first node. If the
    // states hold another path of the same pass, the two are equal from where they first meet.
    __device__ __forceinline__ int trace(int node, bool may_merge) {
        constexpr int kRounds = ((1 << new_bits(kHalfBits, 1)) + 31) / 32;
#pragma unroll 1
        for (int i = kTileWeights - 1; i >= 0; --i) {
            const int a = new_bits(kHalfBits, i), b = new_bits(kHalfBits, i + 1);
            fetch_ahead(i, node);
            unsigned least = ~0u;  // the cost, with the candidate's number in its last eight bits
#pragma unroll
            for (int round = 0; round < kRounds; ++round) {
                const int h = (round * 32 + threadIdx.x) & ((1 << b) - 1), state = h << (16 - b) | node;
                const float before = load_half(history, i * kNodes + (state >> a));
                const float miss = __low2float(as_half2(value_pair(codebook, state))) - shared.targets[i];
                least = min(least, (__float_as_uint(fmaf(miss, miss, before)) & ~255u) | h);
            }
            const int state = (__reduce_min_sync(kWholeWarp, least) & 255) << (16 - b) | node;
            if (may_merge && shared.states[i] == state) break;
            __syncwarp();
            if (threadIdx.x == 0) shared.states[i] = state;
            node = state >> a;
        }
        __syncwarp();
        const int first = shared.states[0] >> new_bits(kHalfBits, 0);
        __syncwarp();
        return first;
    }

    __device__ __forceinline__ void solve() {
#pragma unroll 1
        for (int seam = -1;; seam = shared.seam) {
            advance(seam);
            const bool forced = seam >= 0;
            const int cheapest = forced ? 0 : cheapest_end();
            if (threadIdx.x < 32) {
                if (!forced) seam = trace(cheapest, false);
                const int first = trace(seam, !forced);
                if (threadIdx.x == 0) shared.seam = seam, shared.closed = forced || first == seam;
            }
            __syncthreads();
            if (shared.closed) return;
        }
    }
};

template <int kHalfBits>
__global__ void __launch_bounds__(kThreads, 1)
    search_tiles(const float* targets, float* values, uint16_t* states, int64_t tiles, Codebook codebook, uint16_t* history,
 unsigned long long* taken) {
    extern __shared__ __align__(16) uint16_t costs[];
    __shared__ Shared shared;
    Viterbi<kHalfBits> viterbi{shared, costs, history + size_t(blockIdx.x) * (kTileWeights + 1) * node_count(kHalfBits), codebook};
    viterbi.fill_table();
    for (int64_t tile = blockIdx.x; tile < tiles; tile = gridDim.x + shared.taken) {
        const int64_t at = tile * kTileWeights + threadIdx.x;
        if (threadIdx.x < kTileWeights) shared.targets[threadIdx.x] = fminf(fmaxf(targets[at], -kTargetLimit), kTargetLimit);
        viterbi.solve();
        if (threadIdx.x == kThreads - 1) shared.taken = atomicAdd(taken, 1);  // tiles with a second pass take longer
        if (threadIdx.x < kTileWeights) {
            states[at] = shared.states[threadIdx.x];
            values[at] = __low2float(as_half2(value_pair(codebook, shared.states[threadIdx.x])));
        }
        __syncthreads();
    }
}

}  // namespace

size_t search_history_bytes(int half_bits) { return size_t{kTileWeights + 1} * node_count(half_bits) * sizeof(uint16_t); }

void search(const float* targets, float* values, uint16_t* states, int64_t tiles, int half_bits, Codebook codebook,
            void* history, void* counter, int blocks, void* stream) {
    using Kernel = decltype(&search_tiles<8>);
    static const Kernel up_to_four[] = {search_tiles<2>, search_tiles<3>, search_tiles<4>, search_tiles<5>,
                                        search_tiles<6>, search_tiles<7>, search_tiles<8>};
    static const Kernel above_four[] = {search_tiles<10>, search_tiles<12>, search_tiles<14>, search_tiles<16>};
    const Kernel kernel = half_bits <= 8 ? up_to_four[half_bits - 2] : above_four[half_bits / 2 - 5];
    const int shared_bytes = cost_buffers(half_bits) * node_count(half_bits) * sizeof(uint16_t);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), "preparing the tile search");
    kernel<<<blocks, kThreads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(targets, values, states, tiles, codebook,
                                                                                 static_cast<uint16_t*>(history), static_cast<unsigned long long*>(counter));
    check(cudaGetLastError(), "launching the tile search");
}

}  // namespace exl3::cuda
