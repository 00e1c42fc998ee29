// The product for few rows, which is bound by reading the weights. It runs on sm_80 and later.
//
// Each multiprocessor gets one block and an equal run of tiles, over their whole depth, so no sum
// ever crosses blocks. The block's warps take turns at the chunks. Each streams its items through a
// ring of its own, and meets the others only to add up a pass of a few tiles.
//
// A block leaves half of the multiprocessor free. The next layer's block moves in there and fills its
// rings, so that memory stays busy while this layer ends and that one waits for its input.
#include "stream.cuh"

namespace machete {
namespace {

constexpr int kRowBytes = 2 * kChunk + 16;  // the padding spreads rows over the banks
constexpr int kSharedBytes = 99 << 10;      // what every GPU allows
constexpr int kLeftForInputs = 20 << 10;
constexpr int kAloneBytes = 116 << 10;  // over half of a Hopper's

__device__ __forceinline__ void load_matrices(uint32_t* to, uint32_t from) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from)
                 : "memory");
}

#define MMA(type)                                                                                   \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                      \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                    \
        : "r"(bits_as<uint32_t>(a[0])), "r"(bits_as<uint32_t>(a[1])), "r"(bits_as<uint32_t>(a[2])), \
          "r"(bits_as<uint32_t>(a[3])), "r"(b[0]), "r"(b[1]))

template <typename T>
__device__ __forceinline__ void mma(float (&sum)[4], const Pair<T> (&a)[4], const uint32_t* b) {
    if constexpr (kIsHalf<T>) MMA("f16");
    else MMA("bf16");
}

template <typename V, int kRowCount, bool kWithOrder>
struct Streaming {
    static constexpr bool kGathers = kWithOrder;
    static constexpr int kRows = kRowCount;
    static constexpr int kPassTiles = kRows > 8 ? 3 : 4;  // as many as there are registers for
    static constexpr int kOctets = (kRows + 7) / 8;
    static constexpr int kWarps = kRows <= 2 ? 16 : 8;
    // Two blocks fit on a multiprocessor. With 120, so does one of a kernel that gathers or rotates x.
    static constexpr int kRegisters = kRows <= 2 ? 64 : V::kFine || V::kBits == 8 ? 128 : 120;
    static constexpr int kStagingBytes = kRows * kRowBytes;  // a chunk of x, and later a pass's sums
    static constexpr int kDepth =
        ((kSharedBytes - kGathers * kLeftForInputs) / kWarps - kStagingBytes) / V::kMostItemBytes;
    static constexpr int kWarpBytes = kStagingBytes + kDepth * V::kMostItemBytes;
};

// A warp's next chunk of x, on its way in registers. Half a warp reads each row. Asynchronous copies
// would be slower: they complete in order, so waiting for x would drain the ring.
template <typename S>
struct Inputs {
    uint4 parts[S::kRows / 2];  // when gathering, the places of four inputs instead

    __device__ __forceinline__ void request(const Product& p, int chunk, int lane) {
        if constexpr (S::kGathers) {
            const int input = chunk * kChunk + 4 * lane;
            parts[0] = input < p.width ? __ldg(reinterpret_cast<const uint4*>(p.order + input)) : uint4{~0u};
        } else {
            const int input = chunk * kChunk + lane % 16 * 8, row = blockIdx.y * S::kRows + lane / 16;
            const int rows_left = input < p.width ? p.rows - row : 0;
            const uint16_t* from =
                static_cast<const uint16_t*>(p.x) + blockIdx.z * p.group_stride + row * p.x_stride + input;
#pragma unroll
            for (int i = 0; i < S::kRows / 2; ++i, from += 2 * p.x_stride)
                parts[i] = 2 * i < rows_left ? __ldcg(reinterpret_cast<const uint4*>(from)) : uint4{};
        }
    }

    __device__ __forceinline__ void receive(const Product& p, const uint16_t* whole, char* staging, int lane,
                                            uint32_t (&b)[S::kOctets][16]) const {
        if constexpr (S::kGathers) {
            const uint4 at = parts[0];
            for (int row = 0; row < p.rows; ++row, whole += p.width)
                *reinterpret_cast<uint2*>(staging + row * kRowBytes + 8 * lane) =
                    at.x == ~0u
                        ? uint2{}
                        : uint2{whole[at.x] | uint32_t{whole[at.y]} << 16, whole[at.z] | uint32_t{whole[at.w]} << 16};
        } else {
#pragma unroll
            for (int i = 0; i < S::kRows / 2; ++i)
                *reinterpret_cast<uint4*>(staging + (2 * i + lane / 16) * kRowBytes + lane % 16 * 16) = parts[i];
        }
        __syncwarp();
#pragma unroll
        for (int octet = 0; octet < S::kOctets; ++octet)
#pragma unroll
            for (int i = 0; i < 4; ++i)
                load_matrices(
                    b[octet] + 4 * i,
                    shared_address(staging) + (8 * octet + lane % 8) % S::kRows * kRowBytes + 64 * i + lane / 8 * 16);
    }
};

// Scales are applied to each group's sums, which costs less than applying them to its weights.
template <typename V, int kOctets>
__device__ __forceinline__ void multiply(const Matrix& w, const Codes<V::kBits>& codes,
                                         const Group<V> (&groups)[Group<V>::kCount], const uint32_t (&b)[kOctets][16],
                                         float (&sums)[kOctets][4]) {
#pragma unroll
    for (int number = 0; number < Group<V>::kCount; ++number) {
        float own[kOctets][4] = {};
#pragma unroll
        for (int step = number * Group<V>::kSteps; step < (number + 1) * Group<V>::kSteps; ++step) {
            Pair<typename V::T> a[4];
            groups[number].expand(codes, step, a);
#pragma unroll
            for (int octet = 0; octet < kOctets; ++octet) mma<typename V::T>(own[octet], a, b[octet] + 2 * step);
        }
        const float2 scales = groups[number].scales(w);
#pragma unroll
        for (int i = 0; i < 4 * kOctets; ++i)
            sums[i / 4][i % 4] += own[i / 4][i % 4] * (i % 4 < 2 ? scales.x : scales.y);
    }
}

// Adds up the warps' sums, always in the same order.
template <typename V, typename S>
__device__ __forceinline__ void finish_pass(const Product& p, char* shared,
                                            const float (&sums)[S::kPassTiles][S::kOctets][4], int expert, int first,
                                            int count) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const auto place = [&](int owner, int row, int pair) {
        return reinterpret_cast<float2*>(shared + owner * S::kWarpBytes + row * kRowBytes) + pair;
    };
#pragma unroll
    for (int tile = 0; tile < S::kPassTiles; ++tile)
#pragma unroll
        for (int i = 0; i < 2 * S::kOctets; ++i)
            if (const int row = i / 2 * 8 + lane % 4 * 2 + i % 2; row < S::kRows)
                *place(warp, row, 8 * tile + lane / 4) = {sums[tile][i / 2][i % 2], sums[tile][i / 2][i % 2 + 2]};
    __syncthreads();
    for (int row = warp; row < S::kRows && lane < 8 * count; row += S::kWarps) {
        const int output = first * kTile + 2 * lane;
        float2 total = bias_of(p.w, expert, output);
#pragma unroll 8
        for (int owner = 0; owner < S::kWarps; ++owner) {
            const float2 part = *place(owner, row, lane);
            total.x += part.x, total.y += part.y;
        }
        store_outputs<typename V::T>(p, blockIdx.z, blockIdx.y * S::kRows + row, output, total.x, total.y);
    }
}

template <typename V, typename S>
__global__ void __maxnreg__(S::kRegisters)
    stream_kernel(const __grid_constant__ Product p, int tiles_each, int blocks_with_more) {
    extern __shared__ uint4 memory[];
    allow_next_kernel();
    const Matrix& w = p.w;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, block = blockIdx.x;
    const int begin = block * tiles_each + min(block, blocks_with_more),
              end = begin + tiles_each + (block < blocks_with_more);
    char* const shared = reinterpret_cast<char*>(memory);
    char* const staging = shared + warp * S::kWarpBytes;
    char* const ring = staging + S::kStagingBytes;

    if (p.choices) await_previous_kernel();
    const int expert = __shfl_sync(~0u, expert_of(p, blockIdx.z), 0), chunks = expert < 0 ? 0 : w.chunks;
    const int skipped = expert * strip_count(w) * kStripTiles;
    Fetcher<V, S> fetcher{skipped + (warp < chunks ? begin : end), skipped + end, skipped + begin, warp};
#pragma unroll 1
    for (int slot = 0; slot < S::kDepth; ++slot)
        fetcher.fetch(w, shared_address(ring) + slot * V::kMostItemBytes, warp, lane);
    Inputs<S> next;
    uint4* const whole = memory + S::kWarps * S::kWarpBytes / sizeof(uint4);  // all of x, to gather from
    if constexpr (S::kGathers) {
        next.request(p, warp, lane);
        await_previous_kernel();
        for (int row = 0; row < p.rows; ++row)
#pragma unroll 4
            for (int i = threadIdx.x; i < p.width / 8; i += 32 * S::kWarps)
                whole[row * (p.width / 8) + i] = __ldcg(static_cast<const uint4*>(p.x) + row * (p.x_stride / 8) + i);
        __syncthreads();
    } else {
        await_previous_kernel();
        next.request(p, warp, lane);
    }

    int slot = 0;
    for (int first = begin; first < end; first += S::kPassTiles) {
        const int count = min(S::kPassTiles, end - first);
        float sums[S::kPassTiles][S::kOctets][4] = {};
        if (first > begin) __syncthreads();  // the last pass's sums have been read
        for (int chunk = warp; chunk < chunks; chunk += S::kWarps) {
            uint32_t b[S::kOctets][16];
            next.receive(p, reinterpret_cast<const uint16_t*>(whole), staging, lane, b);
            const bool is_last = chunk + S::kWarps >= w.chunks;
            if (!is_last || first + S::kPassTiles < end) next.request(p, is_last ? warp : chunk + S::kWarps, lane);
#pragma unroll
            for (int tile = 0; tile < S::kPassTiles; ++tile) {
                if (tile >= count) break;
                const char* item = ring + slot * V::kMostItemBytes;
                Codes<V::kBits> codes;
                Group<V> groups[Group<V>::kCount];
                await_copies<S::kDepth - 1>();
                __syncwarp();
                codes.load(item, lane);
#pragma unroll
                for (int number = 0; number < Group<V>::kCount; ++number) groups[number].load(w, item, lane, number);
                __syncwarp();
                fetcher.fetch(w, shared_address(item), warp, lane);
                slot = slot + 1 == S::kDepth ? 0 : slot + 1;
                multiply<V>(w, codes, groups, b, sums[tile]);
            }
        }
        finish_pass<V, S>(p, shared, sums, expert, first, count);
    }
}

template <typename V, int kRows, bool kGathers = false>
void launch_streaming(const Product& p, int blocks, bool is_alone, void* stream) {
    using S = Streaming<V, kRows, kGathers>;
    const int tiles = (p.w.outputs + kTile - 1) / kTile;
    const Shape shape{dim3(blocks, (p.rows + kRows - 1) / kRows, p.groups), 32 * S::kWarps,
                      is_alone ? kAloneBytes : S::kWarps * S::kWarpBytes + kGathers * 2 * p.rows * p.width};
    launch<stream_kernel<V, S>>(shape, stream, p, tiles / blocks, tiles % blocks);
}

}  // namespace

void stream_product(const Product& p, int rows_at_once, int blocks, bool is_alone, void* stream) {
    with_variant(p, [&](auto variant) {
        using V = decltype(variant);
        if (p.order) launch_streaming<V, 2, true>(p, blocks, is_alone, stream);
        else if (rows_at_once == 2) launch_streaming<V, 2>(p, blocks, is_alone, stream);
        else if (rows_at_once == 8) launch_streaming<V, 8>(p, blocks, is_alone, stream);
        else launch_streaming<V, 16>(p, blocks, is_alone, stream);
    });
}

}  // namespace machete
