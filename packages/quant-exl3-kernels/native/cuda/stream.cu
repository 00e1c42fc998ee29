// The whole product for a few rows in one kernel, on sm_80 and later.
//
// A thread block takes 128 columns and a slice of the depth, and its warps take turns at the slice's chunks of 128
// inputs. A warp rotates its chunk of x itself. Values are never formed: a state's hash goes to the tensor core as
// it is, as four bytes or two float16 numbers that all meet the same input. For mul1 that input is a 16-bit
// integer, in two bytes that take a column each. The last slice's block adds up, rotates and scales.
#include "mail.cuh"
#include "product.cuh"
#include "run.cuh"

namespace exl3::cuda {
namespace {

constexpr int kRows = 4;
constexpr int kMostWarps = 16;                                   // that multiply
constexpr float kLargestInput = 127 * 256;                       // keeps a chunk's sum inside 32 bits
constexpr float kMul1Centre = -kMul1Offset / kMul1Slope - 1024;  // the byte sum whose value is 0

struct Work {
    int splits, chunks_each, splits_with_more;
    int warps;
    int step_bytes, warp_bytes;
    Letter* mail;  // [group][block of columns][row][split][2][lane]
    uint64_t stamp;
};

// Sums lie as the lanes hold them: outputs g and g + 8 side by side.
struct alignas(16) Row {
    float sums[kBlock + 4];
    uint16_t inputs[kBlock + 8];
};

// A warp's shared memory is the tiles of a chunk's two steps, and then its rows.
__device__ __forceinline__ Row* rows_of(const Work& work, char* own) {
    return reinterpret_cast<Row*>(own + 2 * work.step_bytes);
}

// What turns the sums of this lane's row into numbers.
struct Units {
    float scale;
    int bias;
};

// Eight lanes share each of a step's four bands. Both addresses are this lane's first.
template <typename Run>
__device__ __forceinline__ void copy_step(uint32_t to, const char* from) {
#pragma unroll
    for (int done = 0; done < kBlockTiles * Run::kTileBytes; done += 128) copy_async(to + done, from + done);
}

template <int kMost, typename Then>
__device__ __forceinline__ Units rotate_chunk(const Input& input, int64_t first_row, int rows, const uint16_t* suh,
                                              int chunk, bool as_bytes, Row* memory, Then meanwhile) {
    const int lane = threadIdx.x % 32, column = chunk * kBlock + 4 * lane;
    const uint2 halves = *reinterpret_cast<const uint2*>(suh + column);
    float x[kMost][4], scales[4];
    load_inputs(
        input, rows, [&](int row) { return Place{first_row + int64_t{row} * input.in_features, column}; }, x,
        meanwhile);
    widen(halves, scales);
    Units units = {};
#pragma unroll
    for (int row = 0; row < kMost && row < rows; ++row) {
        float (&v)[4] = x[row];
#pragma unroll
        for (int i = 0; i < 4; ++i) v[i] *= scales[i];
        warp_hadamard(v);
        const float unit = __uint_as_float(max(largest_bits(v), 16u << 23)) * (1 / kLargestInput),
                    inverse = __fdividef(1, unit);
        uint2 packed;
        int total = 0;
        if (as_bytes) {
            int whole[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) total += whole[i] = __float2int_rn(v[i] * inverse);
            total = __reduce_add_sync(kWholeWarp, total);
            // Both bytes are signed, so the high one is rounded.
            const auto pair = [&](int i) {
                return __byte_perm(whole[i] + 128, whole[i + 1] + 128, 0x5410) ^ 0x00800080u;
            };
            packed = {pair(0), pair(2)};
        } else {
            packed = {pack_halves(v[0] * inverse, v[1] * inverse), pack_halves(v[2] * inverse, v[3] * inverse)};
        }
        *reinterpret_cast<uint2*>(&memory[row].inputs[4 * lane]) = packed;
        if (lane % 4 == row) units = {as_bytes ? unit * kMul1Slope : unit, __float2int_rn(-kMul1Centre * total)};
    }
    return units;
}

// The inputs of this lane's band, each repeated for the parts of a hash. Columns 2r and 2r + 1 are row r's.
__device__ __forceinline__ void load_operands(const Row* memory, int rows, int step, bool as_bytes,
                                              uint32_t (&operands)[kTile]) {
    const int lane = threadIdx.x % 32;
    const uint16_t* from = memory[min(lane / 8, rows - 1)].inputs + step * kStep + lane % 4 * kTile;
    const uint32_t first = !as_bytes ? 0x1010 : lane & 4 ? 0x0000 : 0x1111;
#pragma unroll
    for (int i = 0; i < kTile; i += 8) {
        const uint4 eight = *reinterpret_cast<const uint4*>(from + i);
        const uint32_t pairs[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
        for (int j = 0; j < 8; ++j) operands[i + j] = __byte_perm(pairs[j / 2], 0, first + j % 2 * 0x2222);
    }
}

__device__ __forceinline__ void mma(int (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
using cuda::mma;

template <typename F>
__device__ __forceinline__ void multiply_step(const char* tiles, Codebook codebook, const uint32_t (&operands)[kTile],
                                              float scale, int bias, float2* sums, bool has_row) {
    using Run = typename F::Run;
    const HalfPairCodebook pairs(codebook);
#pragma unroll 1
    for (int tile = 0; tile < kBlockTiles; tile += 2, tiles += 2 * Run::kTileBytes, sums += kTile) {
        std::conditional_t<F::kSumsBytes, int, float> d[2][4] = {};
        Run runs[2];
        float2 before[2];
#pragma unroll
        for (int t = 0; t < 2; ++t)
            runs[t].load(tiles + t * Run::kTileBytes), before[t] = has_row ? sums[t * kTile / 2] : float2{};
#pragma unroll
        for (Run& run : runs) run.settle();
#pragma unroll
        for (int pair = 15; pair >= 0; --pair) {  // the first pairs wait for a neighbour's word
            const int position = pair / 4 * 8 + pair / 2 % 2 * 2;
            uint32_t a[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const uint32_t state = runs[pair % 2].state(position + i % 2 * 4 + i / 2);
                a[i] = F::kSumsBytes ? state * hash_multiplier(Codebook::kMul1) : pairs.halves(state);
            }
            mma(d[pair % 2], a, operands[tile_row(position)], operands[tile_row(position + 1)]);
        }
#pragma unroll
        for (int t = 0; t < 2; ++t) {
            const auto value = [&](int i) -> float {
                if constexpr (F::kSumsBytes) return static_cast<int>(256u * d[t][i] + d[t][i + 1] + bias);
                else return d[t][i];
            };
            const float2 after = {fmaf(value(0), scale, before[t].x), fmaf(value(2), scale, before[t].y)};
            if (has_row) sums[t * kTile / 2] = after;
        }
    }
}

// Warps come to it from different places, which __syncthreads does not allow.
__device__ __forceinline__ void meet() { asm volatile("barrier.sync 0;" ::: "memory"); }

// What a thread block is to do.
struct Task {
    int split, first_row, rows, expert;
    Owner owner;
};

__device__ __forceinline__ void multiply_slice(const Product& p, const Work& work, const Task& task, int warp,
                                               char* own) {
    const Segment& segment = p.segments[task.owner.segment];
    const int lane = threadIdx.x % 32, start = task.split * work.chunks_each + min(task.split, work.splits_with_more);
    const int first = start + warp, end = start + work.chunks_each + (task.split < work.splits_with_more);
    Row* const rows = rows_of(work, own);
#pragma unroll
    for (int row = 0; row < kRows; ++row)
        if (row < task.rows) *reinterpret_cast<float4*>(rows[row].sums + 4 * lane) = {};
    if (task.expert < 0 || first >= end) return;

    const Bands bands(p, task.owner, task.expert);
    const uint16_t* suh = segment.suh + size_t(task.expert) * p.input.k;
    const uint32_t to = shared_address(own) + lane / 8 * (bands.bytes + kBandPadding) + lane % 8 * 16;
    const char* from = bands[first * kBlockTiles + lane / 8] + lane % 8 * 16;
    const size_t step_stride = 4 * size_t{bands.stride};
    // Worked out here for any rate, or the compiler would keep each rate's in a register.
    const char* const tiles = own + lane % 4 * (bands.bytes + kBandPadding) + run_offset(segment.half_bits);
    const auto fetch_first = [&](int step) {
        uint32_t own_to = to + step * work.step_bytes;
        const char* own_from = from + step * step_stride;
#pragma unroll 1
        for (int left = segment.half_bits; left > 0; left -= 4, own_to += 512, own_from += 512)
#pragma unroll
            for (int i = 0; i < 4; ++i)
                if (i < left) copy_async(own_to + 128 * i, own_from + 128 * i);
        commit_copies();
    };
    // Prefetching into L2 is right whatever the kernel before still writes, so it need not wait.
    if (const int chunk = first + lane / 8 * work.warps; chunk < end) prefetch(suh + chunk * kBlock + lane % 8 * kTile);
#pragma unroll 1
    for (uint32_t done = lane % 4 * 128; done < bands.bytes; done += 512)
        prefetch(bands[first * kBlockTiles + lane / 4] + done);
    await_previous_kernel();
    allow_next_kernel();  // only now, so that its blocks are spread evenly

    const int64_t x_row = blockIdx.z * p.groups.stride + int64_t{task.first_row} * p.input.in_features;
    const bool as_bytes = segment.codebook == Codebook::kMul1;
    for (int chunk = first; chunk < end; chunk += work.warps) {
        // In this order, nothing that is needed first queues behind what is needed later.
        const auto meanwhile = [&] {
            if (chunk == first) fetch_first(0);
        };
        const Units units = task.rows == 1
                                ? rotate_chunk<1>(p.input, x_row, 1, suh, chunk, as_bytes, rows, meanwhile)
                                : rotate_chunk<kRows>(p.input, x_row, task.rows, suh, chunk, as_bytes, rows, meanwhile);
        if (chunk == first) fetch_first(1);
        from += 2 * work.warps * step_stride;
#pragma unroll 1
        for (int step = 0; step < 2; ++step) {
            uint32_t operands[kTile];
            await_copies<1>();
            __syncwarp();
            load_operands(rows, task.rows, step, as_bytes, operands);
            with_form(segment, [&](auto form) {
                multiply_step<decltype(form)>(
                    tiles + step * work.step_bytes, segment.codebook, operands, units.scale, step ? 0 : units.bias,
                    reinterpret_cast<float2*>(rows[lane % 4].sums) + lane / 4, lane % 4 < task.rows);
                __syncwarp();
                if (chunk + work.warps < end)
                    copy_step<typename decltype(form)::Run>(to + step * work.step_bytes, from + step * step_stride);
            });
            commit_copies();
        }
    }
}

// A warp of its own for each row, so that all else is ready when the sums are. A lane's four are of `column`, 8 on,
// 1 on and 9 on. The transform treats all bits of an index alike, so it keeps that order.
__device__ __forceinline__ void finish_row(const Product& p, const Work& work, const Task& task, int row,
                                           char* memory) {
    const Segment& segment = p.segments[task.owner.segment];
    const int lane = threadIdx.x % 32, column = task.owner.block * kBlock + lane / 4 * kTile + lane % 4 * 2;
    const size_t tile = (size_t{blockIdx.z} * gridDim.y + blockIdx.y) * p.input.rows + task.first_row + row;
    Letter* const letters = work.mail + (tile * work.splits + task.split) * 64 + lane;
    float v[4] = {};
    const auto add_own_sums = [&] {
        const char* from = reinterpret_cast<const char*>(rows_of(work, memory)[row].sums + 4 * lane);
        meet();
#pragma unroll
        for (int warp = 0; warp < kMostWarps; ++warp) {
            const float4 part =
                warp < work.warps ? *reinterpret_cast<const float4*>(from + warp * work.warp_bytes) : float4{};
            v[0] += part.x, v[1] += part.y, v[2] += part.z, v[3] += part.w;
            if (warp % 8 == 7 && warp + 1 >= work.warps) break;
        }
    };
    if (task.split + 1 < work.splits) {
        await_previous_kernel();
        add_own_sums();
        post(letters, {__float_as_uint(v[0]), __float_as_uint(v[1])}, work.stamp);
        post(letters + 32, {__float_as_uint(v[2]), __float_as_uint(v[3])}, work.stamp);
        return;
    }
    const size_t first = size_t(max(task.expert, 0)) * segment.n + column;
    prefetch(segment.svh + first);
    await_previous_kernel();
    const auto four_of = [&](const uint16_t* vector) {
        const auto* from = reinterpret_cast<const uint32_t*>(vector + first);
        return vector && task.expert >= 0 ? uint2{from[0], from[4]} : uint2{};
    };
    const uint2 svh = four_of(segment.svh), bias = four_of(segment.bias);
    const int64_t at = (int64_t{blockIdx.z} * p.input.rows + task.first_row + row) * segment.out_features + column;
    const bool in_pairs = p.input.dtype != Dtype::kFloat && segment.out_features % kTile == 0;
#pragma unroll 1
    for (int left = task.split; left > 0; left -= 4)
        collect<8>(
            2 * left, work.stamp, [&](int i) { return letters - 64 * left + 32 * i; },
            [&](int i, uint2 sums) {
                v[i % 2 * 2] += __uint_as_float(sums.x), v[i % 2 * 2 + 1] += __uint_as_float(sums.y);
            });
    add_own_sums();
    warp_hadamard(v);
    float scales[4], biases[4], y[4];
    widen(svh, scales), widen(bias, biases);
#pragma unroll
    for (int i = 0; i < 4; ++i) y[i] = fmaf(v[i % 2 * 2 + i / 2], scales[i] / kBlock, biases[i]);
    if (in_pairs) {
        auto* to = reinterpret_cast<uint32_t*>(static_cast<uint16_t*>(segment.y) + at);
        if (column < segment.out_features)
            to[0] = pack_as(p.input.dtype, y[0], y[1]), to[4] = pack_as(p.input.dtype, y[2], y[3]);
        return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
        if (const int on = i / 2 * 8 + i % 2; column + on < segment.out_features)
            store_float(segment.y, at + on, y[i], p.input.dtype);
}

// Grid: slices of the depth within tiles of rows, blocks of columns, groups.
__global__ void __maxnreg__(80) stream_kernel(const __grid_constant__ Product p, const __grid_constant__ Work work) {
    extern __shared__ __align__(16) char memory[];
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    Task task{static_cast<int>(blockIdx.x), 0, p.input.rows, 0, owner_of(p, blockIdx.y)};
    if (p.input.rows > kRows) {
        task.split = blockIdx.x % work.splits, task.first_row = blockIdx.x / work.splits * kRows;
        task.rows = min(kRows, p.input.rows - task.first_row);
    }
    if (p.groups.choices) {
        await_previous_kernel();
        task.expert = __shfl_sync(kWholeWarp, expert_of(p, blockIdx.z), 0);
    }
    if (warp < work.warps) multiply_slice(p, work, task, warp, memory + warp * work.warp_bytes);
    if (warp >= work.warps && warp - work.warps < task.rows) finish_row(p, work, task, warp - work.warps, memory);
    else meet();
}

}  // namespace

size_t stream_product(const Product& p, int splits, int warps, void* workspace, void* stream) {
    const int rows = std::min(kRows, p.input.rows), chunks = p.input.k / kBlock;
    if (warps < 1 || warps > kMostWarps || splits < 1) throw std::invalid_argument("there is no such plan");
    const dim3 grid((p.input.rows + kRows - 1) / kRows * splits, p.blocks, p.groups.count);
    Workspace room{workspace};
    Letter* mail = room.take<Letter>(splits > 1 ? size_t{grid.y} * grid.z * p.input.rows * splits * 64 : 1);
    const int step_bytes = 4 * (widest_band(p) + kBandPadding), warp_bytes = 2 * step_bytes + rows * sizeof(Row);
    warps = std::min(warps, (warps > 8 ? 224 << 10 : 96 << 10) / warp_bytes);  // only Hopper is asked for more than 8
    if (workspace)
        launch<stream_kernel>(
            {grid, 32 * (warps + rows), warps * warp_bytes}, stream, p,
            Work{splits, chunks / splits, chunks % splits, warps, step_bytes, warp_bytes, mail, new_stamp()});
    return room.used;
}

}  // namespace exl3::cuda
