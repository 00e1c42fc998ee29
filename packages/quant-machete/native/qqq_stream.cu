// QQQ's product for few rows, on sm_80 and later. It divides the work and streams the weights as stream.cu does.
//
// Sums are integers, so the warps can add theirs up in any order and still repeat bit for bit. For up to four rows,
// every block rounds all of x for itself, which takes less time than waiting for another kernel.
#include "qqq.cuh"
#include "stream.cuh"

namespace machete {
namespace {

__device__ __forceinline__ void mma(int (&sum)[4], const Operand& a, uint32_t low, uint32_t high) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(low), "r"(high));
}

template <int kRowCount>
struct Streaming {
    static constexpr int kRows = kRowCount, kOctets = (kRows + 7) / 8, kPassTiles = 4;
    static constexpr bool kRounds = kRows == 4;
    static constexpr int kWarps = kRounds ? 16 : 8, kDepth = 80 / kWarps;
    // Two blocks fit on a multiprocessor, and if they need it, one of the rounding kernel.
    static constexpr int kRegisters = kRounds ? 64 : 112;
    static constexpr int kHeld = 7;  // octets of x in a thread that rounds

    // Passes take turns at two sets of sums, so each needs one barrier. The padding spreads rows over the banks.
    struct Totals {
        int sums[2][kRows][kPassTiles * kTile + 4];
        uint32_t maxima[16];
    };
};

// Rounds the group's rows into shared memory. The warps are divided among the rows. Returns the scale of row `warp`.
template <typename T, typename S>
__device__ __forceinline__ float round_inputs(const Product& p, char* to, uint32_t* maxima, int warp, int lane) {
    const int shift = p.rows > 2 ? 2 : p.rows - 1, row = warp & ((1 << shift) - 1), threads = 32 * S::kWarps >> shift;
    const int first = (warp >> shift) * 32 + lane, width = p.w.chunks * kChunk;
    const T* from = static_cast<const T*>(p.x) + blockIdx.z * p.group_stride + row * p.x_stride;
    Octet<T> held[S::kHeld];
    await_previous_kernel();
#pragma unroll
    for (int i = 0; i < S::kHeld; ++i) held[i].load(from, first + i * threads, row < p.rows ? p.width : 0);
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < S::kHeld; ++i) {
        if (8 * i * threads >= width) break;
        largest = max(largest, held[i].largest());
    }
    largest = __reduce_max_sync(~0u, largest);
    if (lane == 0) maxima[warp] = largest;
    __syncthreads();
    const Divider<T> divide(__reduce_max_sync(~0u, maxima[((lane << shift) + row) % S::kWarps]));
#pragma unroll
    for (int i = 0; i < S::kHeld; ++i) {
        const int number = first + i * threads;
        if (8 * number >= width || row >= p.rows) break;
        held[i].store(divide, to + row * width, number, true);
    }
    return divide.scale;
}

// A lane's share of a chunk of rounded x, as the right operands of its four steps.
template <typename S>
struct Inputs {
    uint4 parts[S::kOctets][2];

    __device__ __forceinline__ void load(const Product& p, const char* rounded, int chunk, int lane) {
#pragma unroll
        for (int octet = 0; octet < S::kOctets; ++octet) {
            const int row = (S::kRounds ? 0 : blockIdx.y * S::kRows) + 8 * octet + lane / 4;
            const uint4* from = reinterpret_cast<const uint4*>(rounded) + (row * p.w.chunks + chunk) * 8 + lane % 4;
#pragma unroll
            for (int i = 0; i < 2; ++i)
                parts[octet][i] = row >= p.rows ? uint4{} : S::kRounds ? from[4 * i] : __ldcg(from + 4 * i);
        }
    }

    template <typename Item>
    __device__ __forceinline__ void multiply(const Item& item, int (&sums)[S::kOctets][4]) const {
#pragma unroll
        for (int step = 0; step < 4; ++step) {
            Operand a;
            item.widen(step, a);
#pragma unroll
            for (int octet = 0; octet < S::kOctets; ++octet) {
                const uint4& b = parts[octet][step / 2];
                mma(sums[octet], a, step % 2 ? b.z : b.x, step % 2 ? b.w : b.y);
            }
        }
    }
};

template <typename Item, typename S>
__global__ void __maxnreg__(S::kRegisters)
    qqq_stream_kernel(const __grid_constant__ Product p, const __grid_constant__ Qqq q, int tiles_each,
                      int blocks_with_more) {
    extern __shared__ uint4 memory[];
    __shared__ typename S::Totals totals;
    allow_next_kernel();
    const Matrix& w = p.w;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, block = blockIdx.x;
    const int begin = block * tiles_each + min(block, blocks_with_more),
              end = begin + tiles_each + (block < blocks_with_more);
    char* const ring = reinterpret_cast<char*>(memory) + warp * S::kDepth * Item::kBytes;

    if (p.choices) await_previous_kernel();
    const int expert = __shfl_sync(~0u, expert_of(p, blockIdx.z), 0), chunks = expert < 0 ? 0 : w.chunks;
    const int skipped = expert * strip_count(w) * kStripTiles;
    Fetcher<Item, S> fetcher{skipped + (warp < chunks ? begin : end), skipped + end, skipped + begin, warp};
    Channels channels;
    channels.load(p, q, expert, begin * kTile + 2 * lane);
#pragma unroll 1
    for (int slot = 0; slot < S::kDepth; ++slot)
        fetcher.fetch(w, shared_address(ring) + slot * Item::kBytes, warp, lane);
    for (int i = threadIdx.x; i < sizeof totals.sums / sizeof(int); i += 32 * S::kWarps) (&totals.sums[0][0][0])[i] = 0;

    // Warp i finishes rows i and i + 8.
    const int first_row = blockIdx.y * S::kRows + warp;
    const int64_t rows_before = int64_t{blockIdx.z} * p.rows;
    float row_scales[S::kOctets];
    const char* rounded;
    Inputs<S> next;
    if constexpr (S::kRounds) {
        char* const own = reinterpret_cast<char*>(memory) + S::kWarps * S::kDepth * Item::kBytes;
        row_scales[0] = p.bfloat ? round_inputs<nv_bfloat16, S>(p, own, totals.maxima, warp, lane)
                                 : round_inputs<half, S>(p, own, totals.maxima, warp, lane);
        rounded = own;
        __syncthreads();
    } else {
        rounded = static_cast<const char*>(p.x) + rows_before * w.chunks * kChunk;
        __syncthreads();
        await_previous_kernel();
        if (warp < chunks) next.load(p, rounded, warp, lane);
#pragma unroll
        for (int i = 0; i < S::kOctets; ++i)
            row_scales[i] = first_row + 8 * i < p.rows ? __ldcg(q.row_scales + rows_before + first_row + 8 * i) : 0;
    }

    for (int first = begin, slot = 0, turn = 0; first < end; first += S::kPassTiles, turn ^= 1) {
        const int count = min(S::kPassTiles, end - first), output = first * kTile + 2 * lane;
        int sums[S::kPassTiles][S::kOctets][4] = {};
        if (first > begin) channels.load(p, q, expert, output);
        for (int chunk = warp; chunk < chunks; chunk += S::kWarps) {
            if constexpr (S::kRounds) next.load(p, rounded, chunk, lane);
            const Inputs<S> inputs = next;
            const bool is_last = chunk + S::kWarps >= chunks;
            if (!S::kRounds && (!is_last || first + S::kPassTiles < end))
                next.load(p, rounded, is_last ? warp : chunk + S::kWarps, lane);
#pragma unroll
            for (int tile = 0; tile < S::kPassTiles; ++tile) {
                if (tile >= count) break;
                const char* place = ring + slot * Item::kBytes;
                Item item;
                await_copies<S::kDepth - 1>();
                __syncwarp();
                item.load(place, lane);
                __syncwarp();
                fetcher.fetch(w, shared_address(place), warp, lane);
                slot = slot + 1 == S::kDepth ? 0 : slot + 1;
                inputs.multiply(item, sums[tile]);
            }
        }
#pragma unroll
        for (int tile = 0; tile < S::kPassTiles; ++tile)
#pragma unroll
            for (int i = 0; i < 4 * S::kOctets; ++i)
                if (const int row = i / 4 * 8 + lane % 4 * 2 + i % 2; tile < count && row < min(S::kRows, p.rows))
                    atomicAdd(&totals.sums[turn][row][kTile * tile + i / 2 % 2 * 8 + lane / 4], sums[tile][i / 4][i % 4]);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < S::kOctets; ++i) {
            if (warp >= S::kRows || lane >= 8 * count) break;
            int* const own = &totals.sums[turn][warp + 8 * i][lane / 8 * kTile + lane % 8];
            const float2 pair = channels.outputs(own[0], own[8], expert < 0 ? 0 : row_scales[i]);
            own[0] = own[8] = 0;
            if (first_row + 8 * i < p.rows) store_pair(p, q.type, rows_before + first_row + 8 * i, output, pair);
        }
    }
}

template <typename Item, int kRows>
void launch_streaming(const Product& p, const Qqq& q, int blocks, void* stream) {
    using S = Streaming<kRows>;
    const int tiles = p.w.outputs / kTile, width = p.w.chunks * kChunk;
    if (S::kRounds && (p.rows > kRows || (p.rows == 3 ? 4 : p.rows) * width > 8 * S::kHeld * 32 * S::kWarps))
        throw std::invalid_argument("x is too large for the streaming kernel to round");
    const Shape shape{dim3(blocks, (p.rows + kRows - 1) / kRows, p.groups), 32 * S::kWarps,
                      S::kWarps * S::kDepth * Item::kBytes + S::kRounds * p.rows * width};
    launch<qqq_stream_kernel<Item, S>>(shape, stream, p, q, tiles / blocks, tiles % blocks);
}

}  // namespace

void qqq_stream_product(const Product& p, const Qqq& q, int rows_at_once, int blocks, void* stream) {
    with_item(p.w, q.clamps, [&](auto item) {
        using Item = decltype(item);
        if (!q.row_scales) launch_streaming<Item, 4>(p, q, blocks, stream);
        else if (rows_at_once == 8) launch_streaming<Item, 8>(p, q, blocks, stream);
        else launch_streaming<Item, 16>(p, q, blocks, stream);
    });
}

}  // namespace machete
