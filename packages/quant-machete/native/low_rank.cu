// y += (x A^T) B^T for few rows, behind the product that made y. It runs on sm_80 and later.
//
// The matrices are small, so nearly all the time is latency. Both kernels are light enough to wait on a
// multiprocessor beside the kernel before them, and ask for their matrix meanwhile.
#include "expand.cuh"

namespace machete {
namespace {

constexpr int kDownThreads = 512, kUpThreads = 128;
constexpr int kHeld = 4;  // the loads of eight values that a thread has in flight, for each operand

template <typename T>
__device__ __forceinline__ void widen(const uint4& packed, float (&values)[8]) {
    const uint32_t words[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const auto pair = bits_as<Pair<T>>(words[i]);
        values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
    }
}

template <typename T>
__device__ __forceinline__ float dot(const uint4& packed, const float (&others)[8]) {
    float values[8], sum = 0;
    widen<T>(packed, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(values[i], others[i], sum);
    return sum;
}

__device__ __forceinline__ const uint4* row_of(const Rows& rows, int64_t outer, int64_t row) {
    return reinterpret_cast<const uint4*>(rows.start + outer * rows.outer_stride + row * rows.stride);
}

// -1 for none.
__device__ __forceinline__ int chosen(const LowRank& u, int row) {
    const int64_t choice = u.choices ? __ldcg(reinterpret_cast<const long long*>(u.choices) + row / u.rows) : 0;
    return 0 <= choice && choice < u.experts ? choice : -1;
}

// A block multiplies one row of A with one of x.
template <typename T>
__global__ void __maxnreg__(48) down_kernel(const __grid_constant__ LowRank u) {
    __shared__ float sums[kDownThreads / 32];
    const int row = blockIdx.y, octets = u.inputs / 8;
    if (!u.choices)
        for (int i = 2 * threadIdx.x; i < octets; i += 2 * kDownThreads)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(row_of(u.a, 0, blockIdx.x) + i));
    await_previous_kernel();
    allow_next_kernel();  // only now, so that it may read all but `inner` before it waits
    const int expert = chosen(u, row);
    if (expert < 0) return;
    const uint4 *a = row_of(u.a, expert, blockIdx.x), *x = row_of(u.x, row / u.rows, row % u.rows);
    float sum = 0;
    for (int first = threadIdx.x; first < octets; first += kHeld * kDownThreads) {
        uint4 weights[kHeld] = {}, inputs[kHeld] = {};
#pragma unroll
        for (int i = 0; i < kHeld; ++i)
            if (const int at = first + i * kDownThreads; at < octets)
                weights[i] = __ldcg(a + at), inputs[i] = __ldcg(x + at);
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
            float values[8];
            widen<T>(inputs[i], values);
            sum += dot<T>(weights[i], values);
        }
    }
#pragma unroll
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x) return;
#pragma unroll
    for (int warp = 1; warp < kDownThreads / 32; ++warp) sum += sums[warp];
    u.inner[static_cast<int64_t>(row) * u.ranks + blockIdx.x] = sum;
}

// A warp adds to 32 outputs of one part and row. Four lanes share four outputs, and take turns at the rank.
template <typename T>
__global__ void __launch_bounds__(kUpThreads) up_kernel(const __grid_constant__ LowRank u) {
    allow_next_kernel();
    const LowRank::Part& part = u.parts[blockIdx.z];
    const int row = blockIdx.y, turn = threadIdx.x % 4, octets = part.rank / 8, expert = chosen(u, row);
    const int first = blockIdx.x * kUpThreads + threadIdx.x / 32 * 32 + threadIdx.x % 32 / 4, own = first + 8 * turn;
    const int outputs = expert < 0 ? 0 : part.outputs;
    uint4 weights[kHeld] = {};
    const auto request = [&](int octet) {
#pragma unroll
        for (int i = 0; i < kHeld; ++i)
            if (octet < octets && first + 8 * i < outputs)
                weights[i] = __ldcg(row_of(part.b, expert, first + 8 * i) + octet);
    };
    request(turn);
    T* const y = static_cast<T*>(part.y) + static_cast<int64_t>(row) * part.outputs + own;
    float total = own < outputs ? static_cast<float>(__ldcg(y)) : 0.f, sums[kHeld] = {};
    await_previous_kernel();
    const float4* inner = reinterpret_cast<const float4*>(u.inner + static_cast<int64_t>(row) * u.ranks + part.skipped);
    for (int octet = turn; octet < octets && first < outputs; request(octet += 4)) {
        const float4 low = __ldcg(inner + 2 * octet), high = __ldcg(inner + 2 * octet + 1);
        const float values[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int i = 0; i < kHeld; ++i) sums[i] += dot<T>(weights[i], values);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
        sums[i] += __shfl_xor_sync(~0u, sums[i], 1);
        sums[i] += __shfl_xor_sync(~0u, sums[i], 2);
        if (i == turn) total += sums[i];
    }
    if (own < outputs) *y = total;
}

template <typename T>
void launch_both(const LowRank& u, void* stream) {
    const unsigned rows = u.groups * u.rows;
    int widest = 0;
    for (int part = 0; part < u.part_count; ++part) widest = max(widest, u.parts[part].outputs);
    launch<down_kernel<T>>({dim3(u.ranks, rows), kDownThreads}, stream, u);
    const dim3 blocks((widest + kUpThreads - 1) / kUpThreads, rows, u.part_count);
    launch<up_kernel<T>>({blocks, kUpThreads}, stream, u);
}

}  // namespace

void add_low_rank(const LowRank& u, bool bfloat, void* stream) {
    bfloat ? launch_both<nv_bfloat16>(u, stream) : launch_both<half>(u, stream);
}

}  // namespace machete
