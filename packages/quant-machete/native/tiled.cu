// The product for many rows, on Hopper.
//
// wgmma takes only its left operand from registers, so this computes Y^T = W^T X^T, as Machete does,
// and expanded weights never touch memory. One thread feeds a ring of stages by bulk copies. Each
// consuming warpgroup expands the next 64 x 64 weights while the tensor cores work on the last.
//
// With enough tiles, the grid is persistent. With few, a cluster splits each tile's depth and adds
// up through its shared memory, in a fixed order. So there is no scratch memory and no atomic.
#include "tiled.cuh"

namespace machete {
namespace {

template <typename V, typename Shape>
__device__ __forceinline__ void multiply(const Matrix& w, const Work& work, Ring& ring, const char* own_items,
                                         int chunks, float (&sums)[Shape::kOwnStrips][Shape::kSums]) {
    using T = typename V::T;
    using G = Group<V>;
    const int lane = threadIdx.x % 32, strip_bytes = kStripTiles * w.item_bytes;
    uint32_t used = 0;  // the barrier of the stage that the products in flight still read
    Operand operands[2][4];
    pin(sums);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, ring.advance(work.stages)) {
        Codes<V::kBits> codes[Shape::kOwnStrips];
        G groups[Shape::kOwnStrips][G::kCount];
        barrier_await(ring.full(ring.stage), ring.phase);
#pragma unroll
        for (int strip = 0; strip < Shape::kOwnStrips; ++strip) {
            const char* item = own_items + (ring.stage * Shape::kStrips + strip) * strip_bytes;
            codes[strip].load(item, lane);
#pragma unroll
            for (int number = 0; number < G::kCount; ++number) {
                groups[strip][number].load(w, item, lane, number);
                groups[strip][number].narrow_scales(w);
            }
        }
        const uint32_t rows = describe_rows(ring.inputs + ring.stage * Shape::kInputBytes);
#pragma unroll
        for (int batch = 0; batch < 2 * Shape::kOwnStrips; ++batch) {
            const int side = batch / Shape::kOwnStrips, strip = batch % Shape::kOwnStrips;
            auto& a = operands[batch % 2];
#pragma unroll
            for (int step = 0; step < 4; ++step) {
                const G& group = groups[strip][(4 * side + step) / G::kSteps];
                const Pair<T> scales = bits_as<Pair<T>>(group.scale_bits);
                Pair<T> pairs[4];
                group.expand(codes[strip], 4 * side + step, pairs);
#pragma unroll
                for (int i = 0; i < 4; ++i)
                    a[step][i] = bits_as<uint32_t>(__hmul2(pairs[i], i % 2 ? both_high(scales) : both_low(scales)));
            }
            pin(a);
            begin_products();
#pragma unroll
            for (int step = 0; step < 4; ++step)
                wgmma<T>(sums[strip], a[step], rows + (side * Shape::kInputBytes / 2 + 32 * step) / 16);
            commit_products();
            await_products<1>();
            if (batch == 0 && chunk > 0) barrier_arrive(used);
        }
        used = ring.empty(ring.stage);
    }
    await_products<0>();
    pin(sums);
    if (chunks) barrier_arrive(used);
}

// A thread's sums come in fours: two rows of two outputs. The next four lie eight rows on.
template <typename T, typename Shape>
__device__ __forceinline__ void store_tile(const Product& p, int expert, int row, int output,
                                           const float (&sums)[Shape::kOwnStrips][Shape::kSums]) {
#pragma unroll
    for (int strip = 0; strip < Shape::kOwnStrips; ++strip, output += kStrip) {
        const float2 bias = bias_of(p.w, expert, output);
        const Column<T> column(p, output);
        const float (&own)[Shape::kSums] = sums[strip];
        const int rows_left = output < p.w.outputs ? p.groups * p.rows - row : 0, stride = column.stride;
        const auto store_with = [&](auto store) {
            T* to = column.top + static_cast<int64_t>(row) * stride;
#pragma unroll
            for (int i = 0; i < Shape::kSums / 2; to += (i % 2 ? 7 : 1) * stride, ++i)
                store(i / 2 * 8 + i % 2 < rows_left, to,
                      rounded<T>(own[i / 2 * 4 + i % 2] + bias.x, own[i / 2 * 4 + i % 2 + 2] + bias.y));
        };
        if (p.w.outputs % 2 == 0) {
            store_with([](bool inside, T* to, Pair<T> pair) {
                if (inside) *reinterpret_cast<Pair<T>*>(to) = pair;
            });
        } else {
            store_with([&](bool inside, T* to, Pair<T> pair) {
                if (inside) to[0] = pair.x;
                if (inside && output + 1 < p.w.outputs) to[1] = pair.y;
            });
        }
    }
}

// A parcel is one four from each lane of a warp. The cluster's blocks take turns at owning parcels. Each
// sends its parcels to their owners' inboxes, and then adds up and stores those that it owns.
template <typename T, typename Shape>
__device__ __forceinline__ void store_split_tile(const Product& p, int split, int rank, const float4* inbox,
                                                 uint32_t barrier, int row, int first_output,
                                                 const float (&sums)[Shape::kSums]) {
    constexpr int kWarps = Shape::kConsumers / 32;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, reciprocal = 65535 / split + 1;
    cluster_await();
#pragma unroll
    for (int four = 0; four < Shape::kSums / 4; ++four) {
        const int parcel = four * kWarps + warp, slot = parcel * reciprocal >> 16;
        send_to_block(parcel - slot * split, shared_address(inbox + (slot * split + rank) * 32 + lane), barrier,
                      sums + 4 * four);
    }
    barrier_await(barrier, 0);
    for (int slot = warp; slot * split + rank < Shape::kParcels; slot += kWarps) {
        const int parcel = slot * split + rank, output = first_output + parcel % kWarps * kTile + lane / 4 * 2;
        const float2 bias = bias_of(p.w, 0, output);
        float4 total = {bias.x, bias.x, bias.y, bias.y};
        for (int sender = 0; sender < split; ++sender) {
            const float4 part = inbox[(slot * split + sender) * 32 + lane];
            total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
        }
        store_outputs<T>(p, 0, row + parcel / kWarps * 8, output, total.x, total.z);
        store_outputs<T>(p, 0, row + parcel / kWarps * 8 + 1, output, total.y, total.w);
    }
}

template <typename V, typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kResident)
    tiled_kernel(const __grid_constant__ Product p, const __grid_constant__ CUtensorMap x,
                 const __grid_constant__ Work work) {
    extern __shared__ uint4 memory[];
    __shared__ uint64_t barriers[2 * kMostStages + 1];
    allow_next_kernel();
    char* const shared = reinterpret_cast<char*>(memory) + (-shared_address(memory) & 1023);  // as the swizzle needs
    char* const items = shared + work.stages * Shape::kInputBytes;
    Ring ring{shared_address(shared), shared_address(items), shared_address(barriers)};
    const int rank = blockIdx.x % work.split, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const uint32_t inbox_barrier = ring.full(kMostStages);
    if (threadIdx.x == 32 && work.split > 1) {
        barrier_init(inbox_barrier, 1);
        barrier_expect(inbox_barrier,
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
        if (threadIdx.x == Shape::kConsumers) produce<Shape>(p, x, work, ring, depth);
        __syncwarp();
        if (work.split > 1) cluster_await();
    } else {
        if constexpr (Shape::kTakesRegisters) take_registers<224>();
        const int first_tile = warp / 4 * Shape::kOwnStrips * kStripTiles + warp % 4;
        await_previous_kernel();
        for (int tile = blockIdx.x / work.split; tile < work.tiles(); tile += gridDim.x / work.split) {
            float sums[Shape::kOwnStrips][Shape::kSums] = {};
            const int2 place = work.place(tile);
            const int row = place.x * Shape::kRows + lane % 4 * 2;
            const int first_output = place.y * Shape::kStrips * kStrip;
            const int expert = p.choices ? __shfl_sync(~0u, expert_of(p, place.x * Shape::kRows / p.rows), 0) : 0;
            multiply<V, Shape>(p.w, work, ring, items + first_tile * p.w.item_bytes, expert < 0 ? 0 : depth.y - depth.x,
                               sums);
            if (Shape::kOwnStrips > 1 || work.split == 1) {
                store_tile<typename V::T, Shape>(p, expert, row, first_output + first_tile * kTile + lane / 4 * 2,
                                                 sums);
            } else {
                const auto* inbox = reinterpret_cast<const float4*>(items + work.stages * Shape::kStrips * kStripTiles *
                                                                                p.w.item_bytes);
                store_split_tile<typename V::T, Shape>(p, work.split, rank, inbox, inbox_barrier, row, first_output,
                                                       sums[0]);
            }
        }
    }
}

CUtensorMap map_of_inputs(const Product& p, int rows) {
    return map_of(p.x, CU_TENSOR_MAP_DATA_TYPE_UINT16, p.width, p.groups * p.rows, 2 * p.x_stride, 64, rows,
                  CU_TENSOR_MAP_SWIZZLE_128B);
}

template <typename V, typename Tiles>
bool launch_if_asked(const Product& p, const Tiling& t, void* stream) {
    const std::optional<Work> work = work_of<Tiles>(p, t);
    if (!work) return false;
    const int ring_bytes = t.stages * (Tiles::kInputBytes + Tiles::kStrips * kStripTiles * p.w.item_bytes);
    const int shared_bytes = 1024 + ring_bytes + (t.split > 1 ? (Tiles::kParcels + t.split) * kParcelBytes : 0);
    launch<tiled_kernel<V, Tiles>>({dim3(t.blocks), Tiles::kThreads, shared_bytes, t.split}, stream, p,
                                   map_of_inputs(p, t.rows), *work);
    return true;
}

template <typename V, typename... Tiles>
void launch_one_of(const Product& p, const Tiling& tiling, void* stream) {
    if (!(launch_if_asked<V, Tiles>(p, tiling, stream) || ...)) throw std::invalid_argument("there is no such tiling");
}

}  // namespace

void tiled_product(const Product& p, const Tiling& tiling, void* stream) {
    with_variant(p, [&](auto variant) {
        launch_one_of<decltype(variant), Tile<16, 1>, Tile<32, 1>, Tile<64, 1>, Tile<128, 1>, Tile<128, 2>>(p, tiling,
                                                                                                            stream);
    });
}

int resident_clusters(int size) {
    using Largest = Tile<128, 2>;
    constexpr auto kernel = tiled_kernel<Variant<half, 4, false>, Largest>;
    prepared<kernel>();
    cudaLaunchAttribute cluster = {};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
    const cudaLaunchConfig_t config = {dim3(size), dim3(Largest::kThreads), 200 << 10, nullptr, &cluster, 1};
    int count = 0;
    check(cudaOccupancyMaxActiveClusters(&count, kernel, &config), "counting clusters");
    return count;
}

}  // namespace machete
