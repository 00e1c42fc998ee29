// QQQ's product for many rows, on Hopper. It tiles and feeds the work as tiled.cu does, and multiplies in int8.
//
// The tensor cores need half the time for a tile, so storing it would weigh twice as much. Large tiles therefore
// go to shared memory, and the copy engine stores them while the next are multiplied.
#include "qqq.cuh"
#include "tiled.cuh"

namespace machete {
namespace {

template <int kRowCount, int kStripsEach>
struct Int8Tile : Tile<kRowCount, kStripsEach, 1> {
    static constexpr bool kStaged = kRowCount >= 128;
    // 144 leave room for blocks of the rounding kernel, which can then start as soon as this one ends.
    static constexpr int kRegisters = kRowCount * kStripsEach > 128 ? 168 : kStaged ? 144 : 96;
    static constexpr int kStagedStripBytes = kRowCount * kStrip * 2;

    // Of the inbox, or of the tile on its way out.
    static __host__ __device__ int exchange_bytes(int split) {
        using Base = Tile<kRowCount, kStripsEach, 1>;
        return split > 1 ? (Base::kParcels + split) * kParcelBytes : kStaged * Base::kStrips * kStagedStripBytes;
    }
};

struct alignas(1024) Header {  // as the swizzle of what follows needs
    float row_scales[256];
    uint64_t barriers[2 * kMostStages + 1];
};

struct Maps {
    CUtensorMap x, y[kMostCuts + 1];
};

template <typename Shape>
__device__ __forceinline__ void meet_consumers() {
    asm volatile("bar.sync 1, %0;" ::"n"(Shape::kConsumers) : "memory");
}

// A batch of products is widened while the tensor cores work on the last. It is a strip's chunk, or half of one where
// two blocks share the registers. The next chunk's codes are read before a chunk's last batch starts, so the ring
// needs three stages.
template <typename Item, typename Shape>
__device__ __forceinline__ void multiply(const Work& work, Ring& ring, const char* own_items, int chunks,
                                         int (&sums)[Shape::kOwnStrips][Shape::kSums]) {
    constexpr int kSteps = 4 / Shape::kResident, kBatches = Shape::kOwnStrips * Shape::kResident;  // in a chunk
    const int lane = threadIdx.x % 32;
    uint32_t used = 0;  // the barrier of the stage that the products in flight still read
    Operand operands[2][kSteps];
    Item items[Shape::kOwnStrips];
    const auto read_items = [&](bool exist) {
        if (exist) barrier_await(ring.full(ring.stage), ring.phase);
#pragma unroll
        for (int i = 0; i < Shape::kOwnStrips; ++i)
            if (exist) items[i].load(own_items + (ring.stage * Shape::kStrips + i) * kStripTiles * Item::kBytes, lane);
    };
    const auto run_batch = [&](Operand (&a)[kSteps], int number, bool is_first, bool is_last) {
        const int strip = number * kSteps / 4, first_step = number * kSteps % 4, stage = ring.stage;
        const uint32_t rows = describe_rows(ring.inputs + stage * Shape::kInputBytes);
#pragma unroll
        for (int step = 0; step < kSteps; ++step) items[strip].widen(first_step + step, a[step]);
        pin(a);
        if (number == kBatches - 1) ring.advance(work.stages), read_items(!is_last);
        begin_products();
#pragma unroll
        for (int step = 0; step < kSteps; ++step) wgmma(sums[strip], a[step], rows + 2 * (first_step + step));
        commit_products();
        await_products<1>();
        if (number == 0 && !is_first) barrier_arrive(used);
        if (number == kBatches - 1) used = ring.empty(stage);
    };
    const int batches = chunks * kBatches;
    read_items(chunks > 0);
    pin(sums);
#pragma unroll 1
    for (int batch = 0; batch + 1 < batches; batch += 2) {
        run_batch(operands[0], 0, batch == 0, false);
        run_batch(operands[1], kBatches - 1, false, batch + 2 == batches);
    }
    if (batches % 2) run_batch(operands[0], 0, batches == 1, true);
    await_products<0>();
    pin(sums);
    if (chunks) barrier_arrive(used);
}

// A thread's sums come in fours: two rows of two outputs. The next four lie eight rows on.
// `put` takes a row, counted from the thread's first, and its two outputs.
template <typename T, int kSums, typename Put>
__device__ __forceinline__ void finish_strip(const int (&sums)[kSums], const Channels& channels,
                                             const float* row_scales, Put put) {
#pragma unroll
    for (int i = 0; i < kSums / 4; ++i) {
        const float2 scales = reinterpret_cast<const float2*>(row_scales)[4 * i + threadIdx.x % 4];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
            const float2 pair = channels.outputs(sums[4 * i + j], sums[4 * i + j + 2], j ? scales.y : scales.x);
            put(8 * i + j, bits_as<uint32_t>(rounded<T>(pair.x, pair.y)));
        }
    }
}

// To memory, or to `staging` in the 128-byte swizzle, which also spreads a warp's four rows over the banks.
template <typename T, typename Shape>
__device__ __forceinline__ void store_tile(const Product& p, int first_row, int output, char* staging,
                                           const Channels (&channels)[Shape::kOwnStrips], const float* row_scales,
                                           const int (&sums)[Shape::kOwnStrips][Shape::kSums]) {
    const int own_row = threadIdx.x % 4 * 2;
#pragma unroll
    for (int strip = 0; strip < Shape::kOwnStrips; ++strip) {
        if constexpr (Shape::kStaged) {
            char* const top =
                staging + (threadIdx.x / 128 * Shape::kOwnStrips + strip) * Shape::kStagedStripBytes + 128 * own_row;
            finish_strip<T>(sums[strip], channels[strip], row_scales, [&](int row, uint32_t pair) {
                *reinterpret_cast<uint32_t*>(top + 128 * row + (threadIdx.x % 128 / 4 * 4 ^ 16 * (own_row + row % 2))) =
                    pair;
            });
        } else {
            const Column<T> column(p, output);
            const int rows_left = output < p.w.outputs ? p.groups * p.rows - first_row - own_row : 0;
            T* const top = column.top + int64_t{first_row + own_row} * column.stride;
            finish_strip<T>(sums[strip], channels[strip], row_scales, [&](int row, uint32_t pair) {
                if (row < rows_left) *reinterpret_cast<uint32_t*>(top + row * column.stride) = pair;
            });
        }
    }
}

template <typename Shape>
__device__ __forceinline__ void send_staged(const Product& p, const Maps& maps, int row, int output, uint32_t staging) {
#pragma unroll 1
    for (int strip = 0; strip < Shape::kStrips && output < p.w.outputs; ++strip, output += kStrip) {
        int part = 0, start = 0;
#pragma unroll
        for (const int cut : p.cuts)
            if (output >= cut) ++part, start = cut;
        store_box(maps.y[part], output - start, row, staging + strip * Shape::kStagedStripBytes);
    }
}

// As in tiled.cu. The parcels that a warp adds up all have the same outputs.
template <typename Shape>
__device__ __forceinline__ void store_split_tile(const Product& p, int type, int split, int rank, const int4* inbox,
                                                 uint32_t barrier, int first_row, int output, const Channels& channels,
                                                 const float* row_scales, const int (&sums)[Shape::kSums]) {
    constexpr int kWarps = Shape::kConsumers / 32;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, reciprocal = 65535 / split + 1;
    cluster_await();
#pragma unroll
    for (int four = 0; four < Shape::kSums / 4; ++four) {
        const int parcel = four * kWarps + warp, slot = parcel * reciprocal >> 16;
        float bits[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) bits[i] = __int_as_float(sums[4 * four + i]);
        send_to_block(parcel - slot * split, shared_address(inbox + (slot * split + rank) * 32 + lane), barrier, bits);
    }
    barrier_await(barrier, 0);
    if (output >= p.w.outputs) return;
    const Column<uint16_t> column(p, output);
    const int count = (Shape::kParcels - 1 - rank - warp * split + kWarps * split) / (kWarps * split);
    constexpr int kAtOnce = Shape::kRows >= 128 ? 4 : 2;
#pragma unroll 1
    for (int first = 0; first < count; first += kAtOnce) {
        int4 totals[kAtOnce] = {};
#pragma unroll 1
        for (int sender = 0; sender < split; ++sender)
#pragma unroll
            for (int i = 0; i < kAtOnce; ++i) {
                const int4 part = inbox[((warp + min(first + i, count - 1) * kWarps) * split + sender) * 32 + lane];
                totals[i].x += part.x, totals[i].y += part.y, totals[i].z += part.z, totals[i].w += part.w;
            }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
            const int own = ((warp * split + rank) / kWarps + min(first + i, count - 1) * split) * 8 + lane % 4 * 2;
            const uint32_t upper = narrowed(channels.outputs(totals[i].x, totals[i].z, row_scales[own]), type);
            const uint32_t lower = narrowed(channels.outputs(totals[i].y, totals[i].w, row_scales[own + 1]), type);
            const int rows_left = first + i < count ? p.rows - first_row - own : 0;
            uint16_t* const to = column.top + int64_t{first_row + own} * column.stride;
            if (rows_left > 0) *reinterpret_cast<uint32_t*>(to) = upper;
            if (rows_left > 1) *reinterpret_cast<uint32_t*>(to + column.stride) = lower;
        }
    }
}

template <typename Item, typename Shape>
__device__ __forceinline__ void consume(const Product& p, const Qqq& q, const Maps& maps, const Work& work, Ring ring,
                                        Header& header, char* exchange, const char* items, int chunks) {
    const int rank = blockIdx.x % work.split, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const bool is_split = !Shape::kTakesRegisters && work.split > 1;
    const int first_tile = warp / 4 * Shape::kOwnStrips * kStripTiles + warp % 4;
    const int finished_tile = is_split ? (warp * work.split + rank) % (Shape::kConsumers / 32) : first_tile;
    await_previous_kernel();
    for (int tile = blockIdx.x / work.split; tile < work.tiles(); tile += gridDim.x / work.split) {
        const int2 place = work.place(tile);
        const int first_row = place.x * Shape::kRows, first_output = place.y * Shape::kStrips * kStrip;
        const int output = first_output + finished_tile * kTile + lane / 4 * 2;
        const int expert = p.choices ? __shfl_sync(~0u, expert_of(p, first_row / p.rows), 0) : 0;
        const bool has_row = threadIdx.x < min(Shape::kRows, p.groups * p.rows - first_row) && expert >= 0;
        const float row_scale = has_row ? __ldcg(q.row_scales + first_row + threadIdx.x) : 0;
        Channels channels[Shape::kOwnStrips];
#pragma unroll
        for (int strip = 0; strip < Shape::kOwnStrips; ++strip)
            channels[strip].load(p, q, expert, output + strip * kStrip);
        int sums[Shape::kOwnStrips][Shape::kSums] = {};
        multiply<Item, Shape>(work, ring, items + first_tile * Item::kBytes, expert < 0 ? 0 : chunks, sums);

        header.row_scales[threadIdx.x] = row_scale;
        if (Shape::kStaged && threadIdx.x == 0) await_stores();
        meet_consumers<Shape>();
        if (is_split)
            return store_split_tile<Shape>(p, q.type, work.split, rank, reinterpret_cast<const int4*>(exchange),
                                           ring.full(kMostStages), first_row, output, channels[0], header.row_scales,
                                           sums[0]);
        if (q.type) store_tile<nv_bfloat16, Shape>(p, first_row, output, exchange, channels, header.row_scales, sums);
        else store_tile<half, Shape>(p, first_row, output, exchange, channels, header.row_scales, sums);
        if (Shape::kStaged) publish_to_copies();
        meet_consumers<Shape>();
        if (Shape::kStaged && threadIdx.x == 0)
            send_staged<Shape>(p, maps, first_row, first_output, shared_address(exchange));
        __syncwarp();
    }
    if (Shape::kStaged && threadIdx.x == 0) await_stores();
}

template <typename Item, typename Shape>
__global__ void __maxnreg__(Shape::kRegisters)
    qqq_tiled_kernel(const __grid_constant__ Product p, const __grid_constant__ Qqq q,
                     const __grid_constant__ Maps maps, const __grid_constant__ Work work) {
    extern __shared__ Header headers[];
    allow_next_kernel();
    uint32_t start = shared_address(headers);
    pin(start);  // or the compiler asks the hardware for it again in every chunk
    Header* const header = static_cast<Header*>(__cvta_shared_to_generic(__shfl_sync(~0u, start, 0)));
    char* const inputs = reinterpret_cast<char*>(header + 1);
    char* const exchange = inputs + work.stages * Shape::kInputBytes;
    char* const items = exchange + Shape::exchange_bytes(work.split);
    const Ring ring{shared_address(inputs), shared_address(items), shared_address(header->barriers)};
    const int rank = blockIdx.x % work.split, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (threadIdx.x == 32 && work.split > 1) {
        barrier_init(ring.full(kMostStages), 1);
        barrier_expect(ring.full(kMostStages),
                       (Shape::kParcels - rank + work.split - 1) / work.split * work.split * kParcelBytes);
        publish_barriers();
    }
    if (threadIdx.x < work.stages) {
        barrier_init(ring.full(threadIdx.x), 1);
        barrier_init(ring.empty(threadIdx.x), Shape::kConsumers);
        publish_barriers();
    }
    __syncthreads();
    if (work.split > 1) cluster_arrive();
    const int2 depth = {p.w.chunks * rank / work.split, p.w.chunks * (rank + 1) / work.split};

    if (warp >= Shape::kConsumers / 32) {
        if constexpr (Shape::kTakesRegisters) give_registers<56>();
        if (warp == Shape::kConsumers / 32 && is_elected()) produce<Shape>(p, maps.x, work, ring, depth);
        __syncwarp();
        if (work.split > 1) cluster_await();
    } else {
        if constexpr (Shape::kTakesRegisters) take_registers<224>();
        consume<Item, Shape>(p, q, maps, work, ring, *header, exchange, items, depth.y - depth.x);
    }
}

Maps maps_of(const Product& p, int tile_rows, bool is_staged) {
    const int rows = p.groups * p.rows, width = p.w.chunks * kChunk;
    Maps maps{map_of(p.x, CU_TENSOR_MAP_DATA_TYPE_UINT8, width, rows, width, kChunk, tile_rows,
                     CU_TENSOR_MAP_SWIZZLE_128B)};
    for (int part = 0, start = 0; is_staged && start < p.w.outputs; ++part) {
        const int end = part < kMostCuts ? p.cuts[part] : p.w.outputs;
        maps.y[part] = map_of(static_cast<uint16_t*>(p.y) + int64_t{start} * rows, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                              end - start, rows, 2 * (end - start), kStrip, tile_rows, CU_TENSOR_MAP_SWIZZLE_128B);
        start = end;
    }
    return maps;
}

template <typename Item, typename Tiles>
bool launch_if_asked(const Product& p, const Qqq& q, const Tiling& t, void* stream) {
    const std::optional<Work> work = work_of<Tiles>(p, t);
    if (!work || t.stages < 3 || q.type == 2) return false;
    const int stage_bytes = Tiles::kInputBytes + Tiles::kStrips * kStripTiles * Item::kBytes;
    const int shared_bytes = sizeof(Header) + t.stages * stage_bytes + Tiles::exchange_bytes(t.split);
    launch<qqq_tiled_kernel<Item, Tiles>>({dim3(t.blocks), Tiles::kThreads, shared_bytes, t.split}, stream, p, q,
                                          maps_of(p, t.rows, Tiles::kStaged && t.split == 1), *work);
    return true;
}

template <typename Item, typename... Tiles>
void launch_one_of(const Product& p, const Qqq& q, const Tiling& tiling, void* stream) {
    if (!(launch_if_asked<Item, Tiles>(p, q, tiling, stream) || ...))
        throw std::invalid_argument("there is no such tiling");
}

}  // namespace

void qqq_tiled_product(const Product& p, const Qqq& q, const Tiling& tiling, void* stream) {
    with_item(p.w, q.clamps, [&](auto item) {
        launch_one_of<decltype(item), Int8Tile<32, 1>, Int8Tile<64, 1>, Int8Tile<128, 1>, Int8Tile<128, 2>,
                      Int8Tile<256, 1>>(p, q, tiling, stream);
    });
}

}  // namespace machete
