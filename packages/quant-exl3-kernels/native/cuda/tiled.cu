// The product for many rows, on Hopper. It follows the kernel that rotates x.
//
// wgmma takes its left operand from registers, so this computes Y^T = Q^T X^T, and decoded weights never touch
// memory. One warp feeds a ring of stages by bulk copies. Each of eight others decodes a column of tiles, one step
// ahead of the tensor cores. Together they hold 128 outputs, which they rotate and scale on the way out.
//
// Tiles that do not fill a round of the grid are cut along their depth into equal runs of work, as in Stream-K
// (Osama et al., 2023). The block that has a tile's end collects the others' sums, in a fixed order.
#include <hopper.cuh>

#include "mail.cuh"
#include "rotate.cuh"
#include "run.cuh"

namespace exl3::cuda {
namespace {

constexpr int kTeam = 32 * kBlockTiles;  // threads
constexpr int kMostStages = 16;
constexpr int kPrefetched = 12;  // stages
constexpr int kSharedBytes = 224 << 10;
constexpr int kRowBytes = 2 * kBlock + 16;  // padded against bank conflicts
constexpr int kTogether = 2048;             // rows that run at the same time, so that they stay in L2

template <int kRowCount>
struct Tile {
    static constexpr int kRows = kRowCount, kSums = kRows / 2;
    static constexpr int kSteps = kRows == 256 ? 1 : 2;  // in a stage
    static constexpr int kStepBytes = kRows * 2 * kStep, kInputBytes = kSteps * kStepBytes;
    // With few rows, decoding sets the pace. Two teams then take turns at the stages, to hide each other's waits.
    static constexpr int kTeams = kRows <= 64 ? 2 : 1, kConsumers = kTeams * kTeam;
    static constexpr int kThreads = kConsumers + 128;
    static constexpr int kBufferBytes = kRows * kRowBytes;  // of each team
    static constexpr int kOwnRows = kRows / 8;              // of each warp, once they are in the buffer
};

// A box of bands takes in a little of the next columns, as their padding. At 8 bits it cannot be so wide.
constexpr __host__ __device__ int box_bytes(int tile_bytes) {
    return kBlockTiles * tile_bytes + (tile_bytes < 256 ? kBandPadding : 0);
}

struct Work {
    CUtensorMap trellises[kMaxSegments];  // of 8-byte words
    Rotated x;
    int whole, sharers, shared_chunks;
    int stages, stage_bytes;
    Letter* mail;  // [thread block][row][lane]
    uint64_t stamp;

    __device__ __forceinline__ int share_start(int block) const {
        return unsigned(min(block, sharers)) * shared_chunks / sharers;
    }
};

// Some chunks of one tile.
struct Piece {
    int from, to;
    int tile_start;  // among the shared chunks
    int row_tile, expert;
    Owner owner;

    __device__ __forceinline__ size_t rotated_tile(const Work& work) const {
        return size_t(owner.segment) * work.x.tiles + row_tile;
    }
};

// A block goes through its share backwards, so that it sends its sums before it waits for any.
struct Pieces {
    int first, end, next_whole;

    __device__ __forceinline__ explicit Pieces(const Work& work)
        : first(work.share_start(blockIdx.x)), end(work.share_start(blockIdx.x + 1)), next_whole(blockIdx.x) {}

    template <typename T>
    __device__ __forceinline__ bool next(const Product& p, const Work& work, Piece& piece) {
        const int chunks = p.input.k / kBlock;
        int tile = next_whole;
        if (end > first) {
            tile = (end - 1) / chunks;
            piece = {max(first - tile * chunks, 0), end - tile * chunks, tile * chunks};
            end = tile * chunks, tile += work.whole;
        } else {
            if (tile >= work.whole) return false;
            piece = {0, chunks};
            next_whole += gridDim.x;
        }
        constexpr int kHeight = kTogether / T::kRows;
        const int top = tile / (kHeight * p.blocks) * kHeight, height = min(kHeight, work.x.tiles - top),
                  within = tile - top * p.blocks;
        piece.row_tile = top + within % height;
        piece.owner = owner_of(p, within / height);
        piece.expert = expert_of(p, piece.row_tile / work.x.tiles_in_group);
        return true;
    }
};

// A stage is its rows of x, and then its bands of tiles.
struct Ring {
    uint32_t memory, barriers;
    int stage = 0, phase = 0;

    __device__ __forceinline__ char* at(int offset) const {
        return static_cast<char*>(__cvta_shared_to_generic(memory + offset));
    }
    __device__ __forceinline__ uint32_t full(int number) const { return barriers + 16 * number; }
    __device__ __forceinline__ uint32_t empty(int number) const { return barriers + 16 * number + 8; }
    __device__ __forceinline__ void advance(const Work& work, int step = 1) {
        if ((stage += step) >= work.stages) stage -= work.stages, phase ^= 1;
    }
};

template <typename T>
__device__ __forceinline__ void produce(const Product& p, const Work& work, Ring ring) {
    constexpr int kPerChunk = 2 / T::kSteps, kBands = 4 * T::kSteps;
    bool has_waited = false;
    Piece piece;
    for (Pieces pieces(work); pieces.next<T>(p, work, piece);) {
        if (piece.expert < 0) continue;
        const int tile_bytes = 4 * tile_words(p.segments[piece.owner.segment].half_bits);
        const char* x = work.x.values + piece.rotated_tile(work) * p.input.k * (2 * T::kRows);
        const CUtensorMap& trellis = work.trellises[piece.owner.segment];
        const int column = piece.owner.block * tile_bytes, top = piece.expert * (p.input.k / kTile);
        const int first = piece.from * kPerChunk, end = piece.to * kPerChunk;
        // Prefetching into L2 is right whatever the kernels before still write, so it need not wait.
#pragma unroll 1
        for (int part = first; !has_waited && part < min(first + kPrefetched, end); ++part)
            prefetch_box(trellis, column, top + part * kBands);
        await_previous_kernel();
        has_waited = true;
#pragma unroll 1
        for (int part = first; part < end; ++part, ring.advance(work)) {
            const uint32_t stage = ring.memory + ring.stage * work.stage_bytes, full = ring.full(ring.stage);
            barrier_await(ring.empty(ring.stage), ring.phase ^ 1);
            barrier_expect(full, T::kInputBytes + kBands * box_bytes(tile_bytes));
            copy_box(stage + T::kInputBytes, trellis, column, top + part * kBands, full);
            copy_bulk(stage, x + size_t(part) * T::kInputBytes, T::kInputBytes, full);
        }
    }
}

template <typename T>
__device__ __forceinline__ void consumers_meet() {
    asm volatile("bar.sync 1, %0;" ::"n"(T::kConsumers) : "memory");
}

// Leaves the sums in the buffer, as float16 rows.
template <typename T, typename F>
__device__ __forceinline__ void multiply(const Work& work, Ring& ring, int chunks, Codebook codebook, char* buffer) {
    using Run = typename F::Run;
    constexpr int kBandBytes = box_bytes(Run::kTileBytes);
    const typename F::Values values(codebook);
    uint32_t offset = ring.memory + T::kInputBytes + threadIdx.x % 4 * kBandBytes +
                      threadIdx.x % kTeam / 32 * Run::kTileBytes + run_offset(Run::kTileBytes / 16);
    offset = __shfl_sync(kWholeWarp, offset, threadIdx.x);  // or the compiler works it out again for every stage
    const char* own = static_cast<char*>(__cvta_shared_to_generic(offset));
    Operand operands[2][4] = {};
    Run runs[T::kSteps] = {};
    float sums[T::kSums] = {};
    const auto decode = [&](int side) {
        const int step = side % T::kSteps;
        if (step == 0) {
            barrier_await(ring.full(ring.stage), ring.phase);
#pragma unroll
            for (int i = 0; i < T::kSteps; ++i) runs[i].load(own + ring.stage * work.stage_bytes + 4 * i * kBandBytes);
#pragma unroll
            for (Run& run : runs) run.settle();
        }
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            const int position = i / 4 * 8 + i % 2 * 4 + i / 2 % 2 * 2;
            operands[side][i / 4][i % 4] = values(runs[step].state(position), runs[step].state(position + 1));
        }
        pin(operands[side]);
    };
    // Returns the barrier that frees the stage which these products read.
    const auto start_products = [&](int side) {
        const uint32_t barrier = ring.empty(ring.stage),
                       rows = describe_rows(ring.memory + ring.stage * work.stage_bytes);
        begin_products();
#pragma unroll
        for (int i = 0; i < 4; ++i)
            wgmma<half>(sums, operands[side][i], rows + (side % T::kSteps * T::kStepBytes + 32 * i) / 16);
        commit_products();
        if (side || T::kSteps == 1) ring.advance(work, T::kTeams);
        return barrier;
    };
    pin(sums);
    if (chunks) decode(0);
    // No product is in flight from one round to the next, or the compiler would keep every form's registers apart.
#pragma unroll 1
    while (chunks--) {
        const uint32_t first = start_products(0);
        decode(1);
        const uint32_t second = start_products(1);
        await_products<1>();
        if (T::kSteps == 1) barrier_arrive(first);
        if (chunks) decode(0);
        await_products<0>();
        barrier_arrive(second);
    }
    pin(sums);

    const int lane = threadIdx.x % 32;
    const uint32_t to = shared_address(buffer) + (lane / 16 * 8 + lane % 8) * kRowBytes +
                        threadIdx.x % kTeam / 32 * 32 + lane / 8 % 2 * 16;
    consumers_meet<T>();
#pragma unroll
    for (int i = 0; i < T::kRows / 16; ++i) {
        const auto pair = [&](int j) { return pack_halves(sums[8 * i + 2 * j], sums[8 * i + 2 * j + 1]); };
        asm volatile(
            "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to + 16 * i * kRowBytes),
            "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3))
            : "memory");
    }
    consumers_meet<T>();
}

// Of the buffer, warp w takes every eighth row from w on, and a lane four outputs of each.
__device__ __forceinline__ uint2& own_sums(char* buffer, int number) {
    return *reinterpret_cast<uint2*>(buffer + (8 * number + threadIdx.x / 32) * kRowBytes + threadIdx.x % 32 * 8);
}

template <typename T>
__device__ __forceinline__ Letter* own_letters(const Work& work, int block) {
    return work.mail + block * T::kOwnRows * kTeam + threadIdx.x;
}

template <typename T>
__device__ __forceinline__ void collect_sums(const Work& work, const Piece& piece, char* buffer) {
    constexpr int kBatch = T::kTeams > 1 ? 8 : 16, kEach = T::kOwnRows < kBatch ? T::kOwnRows : kBatch;
    // The first block whose share reaches into this tile.
    const int earliest = (unsigned(piece.tile_start + 1) * work.sharers - 1) / work.shared_chunks;
#pragma unroll 1
    for (int first = 0; first < T::kOwnRows; first += kEach) {
        float totals[kEach][4];
#pragma unroll
        for (int i = 0; i < kEach; ++i) widen(own_sums(buffer, first + i), totals[i]);
#pragma unroll 1
        for (int sender = earliest; sender < blockIdx.x; sender += kBatch / kEach) {
            Letter* const letters = own_letters<T>(work, sender) + first * kTeam;
            collect<kBatch>(
                kEach == kBatch ? kBatch : (blockIdx.x - sender) * kEach, work.stamp,
                [&](int i) { return letters + i * kTeam; },
                [&](int i, uint2 halves) {
                    float v[4];
                    widen(halves, v);
#pragma unroll
                    for (int j = 0; j < 4; ++j) totals[i % kEach][j] += v[j];
                });
        }
#pragma unroll
        for (int i = 0; i < kEach; ++i)
            own_sums(buffer, first + i) = {pack_halves(totals[i][0], totals[i][1]),
                                           pack_halves(totals[i][2], totals[i][3])};
    }
}

// The way from the buffer to y.
template <typename T>
struct Exit {
    int rows;
    float row_scale = 0;  // of this warp's row number `lane`
    uint2 svh = {}, bias = {};

    // Before the product, so that these loads are done by its end.
    __device__ __forceinline__ Exit(const Product& p, const Work& work, const Piece& piece) {
        const Segment& segment = p.segments[piece.owner.segment];
        const int lane = threadIdx.x % 32, row = threadIdx.x % kTeam / 32 + 8 * lane;
        rows = min(T::kRows, p.input.rows - piece.row_tile % work.x.tiles_in_group * T::kRows);
        if (piece.expert < 0) return;
        const size_t column = size_t(piece.expert) * segment.n + piece.owner.block * kBlock + 4 * lane;
        if (row < rows) row_scale = __ldcg(work.x.scales + piece.rotated_tile(work) * T::kRows + row);
        svh = *reinterpret_cast<const uint2*>(segment.svh + column);
        if (segment.bias) bias = *reinterpret_cast<const uint2*>(segment.bias + column);
    }

    __device__ __forceinline__ void store(const Product& p, const Work& work, const Piece& piece, char* buffer) const {
        const Segment& segment = p.segments[piece.owner.segment];
        const int warp = threadIdx.x / 32, column = piece.owner.block * kBlock + threadIdx.x % 32 * 4,
                  width = segment.out_features;
        const int64_t top = int64_t{piece.row_tile / work.x.tiles_in_group} * p.input.rows +
                            piece.row_tile % work.x.tiles_in_group * T::kRows;
        const int count = (rows - warp + 7) / 8, inside = column < width ? count : 0;
        const TensorHadamard hadamard(false);
        float scales[4], biases[4];
        widen(svh, scales), widen(bias, biases);
        const auto store_rows = [&](auto at_once, auto put) {
            int64_t at = (top + warp) * width + column;
#pragma unroll 1
            for (int first = 0; first < count; first += at_once.value) {
                float v[at_once.value][4];
#pragma unroll
                for (int i = 0; i < at_once.value; ++i) hadamard(own_sums(buffer, first + i), v[i]);
#pragma unroll
                for (int i = 0; i < at_once.value; ++i, at += 8 * int64_t{width}) {
                    const float own = __shfl_sync(kWholeWarp, row_scale, first + i);
#pragma unroll
                    for (int j = 0; j < 4; ++j) v[i][j] = fmaf(v[i][j] * scales[j], own, biases[j]);
                    put(first + i < inside, at, v[i]);
                }
            }
        };
        uint16_t* const y = static_cast<uint16_t*>(segment.y);
        const auto store_fours = [&](Dtype dtype) {
            store_rows(std::integral_constant<int, (T::kOwnRows < 8 ? T::kOwnRows : 8)>{},
                       [&](bool wanted, int64_t at, const float (&v)[4]) {
                           const uint2 four = {pack_as(dtype, v[0], v[1]), pack_as(dtype, v[2], v[3])};
                           if (wanted) *reinterpret_cast<uint2*>(y + at) = four;
                       });
        };
        if (width % 4 == 0 && p.input.dtype == Dtype::kHalf) return store_fours(Dtype::kHalf);
        if (width % 4 == 0 && p.input.dtype == Dtype::kBfloat) return store_fours(Dtype::kBfloat);
        store_rows(std::integral_constant<int, 1>{}, [&](bool wanted, int64_t at, const float (&v)[4]) {
#pragma unroll
            for (int j = 0; j < 4; ++j)
                if (wanted && column + j < width) store_float(y, at + j, v[j], p.input.dtype);
        });
    }
};

template <typename T>
__device__ __forceinline__ void consume(const Product& p, const Work& work, Ring ring) {
    char* const buffer = ring.at(work.stages * work.stage_bytes);
    const int team = T::kTeams > 1 ? __shfl_sync(kWholeWarp, threadIdx.x / kTeam, 0) : 0;
    int turn = ring.stage = team;  // how many of the next chunks are the other team's
    Piece piece;
    for (Pieces pieces(work); pieces.next<T>(p, work, piece);) {
        await_previous_kernel();
        const Segment& segment = p.segments[piece.owner.segment];
        const Exit<T> exit(p, work, piece);
        const int all = __shfl_sync(kWholeWarp, piece.expert < 0 ? 0 : piece.to - piece.from, 0);
        const int chunks = (all - turn + T::kTeams - 1) / T::kTeams;
        turn += chunks * T::kTeams - all;
        with_form(segment, [&](auto form) {
            multiply<T, decltype(form)>(work, ring, chunks, segment.codebook, buffer + team * T::kBufferBytes);
        });
        if (team) continue;
#pragma unroll
        for (int i = 0; T::kTeams > 1 && i < T::kOwnRows; ++i) {
            const uint2 own = own_sums(buffer, i), other = own_sums(buffer + T::kBufferBytes, i);
            own_sums(buffer, i) = {as_bits(as_half2(own.x) + as_half2(other.x)),
                                   as_bits(as_half2(own.y) + as_half2(other.y))};
        }
        if (piece.to * kBlock < p.input.k) {
#pragma unroll
            for (int i = 0; i < T::kOwnRows; ++i)
                post(own_letters<T>(work, blockIdx.x) + i * kTeam, own_sums(buffer, i), work.stamp);
        } else {
            if (piece.from > 0) collect_sums<T>(work, piece, buffer);
            exit.store(p, work, piece, buffer);
        }
    }
}

template <typename T>
__global__ void __launch_bounds__(T::kThreads, 1)
    tiled_kernel(const __grid_constant__ Product p, const __grid_constant__ Work work) {
    extern __shared__ uint4 memory[];
    __shared__ uint64_t barriers[2 * kMostStages];
    allow_next_kernel();
    // The swizzle needs the alignment. Shuffles keep both addresses in registers.
    const Ring ring{__shfl_sync(kWholeWarp, (shared_address(memory) + 1023) & ~1023, 0),
                    __shfl_sync(kWholeWarp, shared_address(barriers), 0)};
    if (threadIdx.x < work.stages) {
        barrier_init(ring.full(threadIdx.x), 1);
        barrier_init(ring.empty(threadIdx.x), kTeam);
        publish_barriers();
    }
    __syncthreads();
    if (p.groups.choices) await_previous_kernel();
    if (__shfl_sync(kWholeWarp, threadIdx.x, 0) >= T::kConsumers) {
        give_registers<(T::kTeams > 1 ? 32 : 40)>();
        if (threadIdx.x == T::kConsumers) produce<T>(p, work, ring);
    } else {
        take_registers<(T::kTeams > 1 ? 112 : 232)>();
        consume<T>(p, work, ring);
    }
}

template <int kRows>
bool launch_if_asked(const Product& p, const Tiling& tiling, Work& work, void* stream) {
    using T = Tile<kRows>;
    if (tiling.rows != kRows) return false;
    for (int s = 0; s < p.count; ++s) {
        const int tile_bytes = 4 * tile_words(p.segments[s].half_bits),
                  row_bytes = p.segments[s].n / kTile * tile_bytes;
        work.trellises[s] = map_of(p.segments[s].trellis, CU_TENSOR_MAP_DATA_TYPE_UINT64, row_bytes / 8,
                                   p.groups.experts * (p.input.k / kTile), row_bytes, box_bytes(tile_bytes) / 8,
                                   4 * T::kSteps, CU_TENSOR_MAP_SWIZZLE_NONE);
    }
    const int band_bytes = widest_band(p) + kBandPadding, fixed = 1024 + T::kTeams * T::kBufferBytes;
    work.stage_bytes = (T::kInputBytes + 4 * T::kSteps * band_bytes + 1023) / 1024 * 1024;
    work.stages = std::min(kMostStages, (kSharedBytes - fixed) / work.stage_bytes) / T::kTeams * T::kTeams;
    rotate_rows(p, work.x, stream);
    launch<tiled_kernel<T>>({dim3(tiling.blocks), T::kThreads, fixed + work.stages * work.stage_bytes}, stream, p,
                            work);
    return true;
}

}  // namespace

size_t tiled_product(const Product& p, const Tiling& tiling, void* workspace, void* stream) {
    const int in_group = (p.input.rows + tiling.rows - 1) / tiling.rows, row_tiles = p.groups.count * in_group;
    const int64_t tiles = int64_t{row_tiles} * p.blocks, shared = (tiles - tiling.whole) * (p.input.k / kBlock);
    if (tiles > INT32_MAX / 2 || shared < 0 || shared * tiling.blocks > INT32_MAX || tiling.sharers < 1 ||
        tiling.sharers > tiling.blocks || (shared && shared < tiling.sharers))
        throw std::invalid_argument("there is no such tiling");
    const size_t rows = size_t(p.count) * row_tiles * tiling.rows;
    Workspace room{workspace};
    const Rotated x{room.take<char>(2 * rows * p.input.k), room.take<float>(rows), tiling.rows, in_group, row_tiles};
    Letter* mail = room.take<Letter>(shared ? tiling.sharers * tiling.rows / 8 * kTeam : 0);
    if (!workspace) return room.used;
    Work work{{}, x, tiling.whole, tiling.sharers, static_cast<int>(shared), 0, 0, mail, new_stamp()};
    if (!launch_if_asked<16>(p, tiling, work, stream) && !launch_if_asked<64>(p, tiling, work, stream) &&
        !launch_if_asked<128>(p, tiling, work, stream) && !launch_if_asked<256>(p, tiling, work, stream))
        throw std::invalid_argument("there is no such tiling");
    return room.used;
}

}  // namespace exl3::cuda
