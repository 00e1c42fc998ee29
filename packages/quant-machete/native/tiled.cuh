// What Hopper's kernels share: tiles, their order, and the thread that feeds the ring of stages.
#pragma once

#include <algorithm>
#include <hopper.cuh>
#include <optional>

#include "expand.cuh"

namespace machete {

constexpr int kStrip = kTile * kStripTiles;
constexpr int kMostStages = 16;
constexpr int kMostSplit = 8;
constexpr int kParcelBytes = 32 * sizeof(float4);
constexpr int kBand = 16;  // row tiles that run together, so that their part of x stays in L2

template <int kRowCount, int kStripsEach, int kValueBytes = 2>
struct Tile {
    static constexpr int kRows = kRowCount, kWarpgroups = 2, kOwnStrips = kStripsEach;
    static constexpr int kStrips = kWarpgroups * kOwnStrips;
    static constexpr int kConsumers = 128 * kWarpgroups;
    static constexpr int kSums = kRows / 2;
    static constexpr bool kTakesRegisters = kOwnStrips * kSums > 64;  // from a whole producing warpgroup
    static constexpr int kThreads = kConsumers + (kTakesRegisters ? 128 : 32);
    static constexpr int kResident = kRows <= 64 ? 2 : 1;
    static constexpr int kParcels = kSums / 4 * kConsumers / 32;
    static constexpr int kInputBytes = kRows * kChunk * kValueBytes;
    static constexpr int kBoxes = kValueBytes;  // in a chunk of x, since a box's rows have 128 bytes
};

struct Work {
    int row_tiles, output_tiles, split, stages;

    __device__ __forceinline__ int tiles() const { return row_tiles * output_tiles; }
    __device__ __forceinline__ int2 place(int tile) const {
        const int first = tile / (kBand * output_tiles) * kBand, height = min(kBand, row_tiles - first);
        const int within = tile - first * output_tiles;
        return {first + within % height, within / height};
    }
};

struct Ring {
    uint32_t inputs, items, barriers;
    int stage = 0, phase = 0;

    __device__ __forceinline__ uint32_t full(int number) const { return barriers + 16 * number; }
    __device__ __forceinline__ uint32_t empty(int number) const { return barriers + 16 * number + 8; }
    __device__ __forceinline__ void advance(int stages) {
        if (++stage == stages) stage = 0, phase ^= 1;
    }
};

template <typename Shape>
__device__ __forceinline__ void produce(const Product& p, const CUtensorMap& x, const Work& work, Ring ring,
                                        int2 depth) {
    const Matrix& w = p.w;
    const int strip_bytes = kStripTiles * w.item_bytes, strips = strip_count(w);
    int expert = 0;
    const auto copy_items = [&](int stage, int2 place, int chunk) {
        barrier_expect(ring.full(stage), Shape::kInputBytes + Shape::kStrips * strip_bytes);
#pragma unroll
        for (int i = 0; i < Shape::kStrips; ++i) {
            const int64_t number =
                int64_t{expert * strips + min(place.y * Shape::kStrips + i, strips - 1)} * w.chunks + chunk;
            copy_bulk(ring.items + (stage * Shape::kStrips + i) * strip_bytes, w.items + number * strip_bytes,
                      strip_bytes, ring.full(stage));
        }
    };
    int tile = blockIdx.x / work.split, ahead = p.choices ? 0 : min(work.stages, depth.y - depth.x);
    int2 place = work.place(tile);
    prefetch_map(x);
#pragma unroll 1
    for (int i = 0; i < ahead; ++i) copy_items(i, place, depth.x + i);
    await_previous_kernel();
    while (true) {
        if (p.choices) expert = expert_of(p, place.x * Shape::kRows / p.rows);
#pragma unroll 1
        for (int chunk = depth.x; chunk < depth.y && expert >= 0; ++chunk, ring.advance(work.stages)) {
            if (ahead > 0) {
                --ahead;
            } else {
                barrier_await(ring.empty(ring.stage), ring.phase ^ 1);
                copy_items(ring.stage, place, chunk);
            }
#pragma unroll
            for (int side = 0; side < Shape::kBoxes; ++side)
                copy_box(ring.inputs + ring.stage * Shape::kInputBytes + side * Shape::kRows * 128, x,
                         chunk * kChunk + side * 64, place.x * Shape::kRows, ring.full(ring.stage));
        }
        if ((tile += gridDim.x / work.split) >= work.tiles()) return;
        place = work.place(tile);
    }
}

// Empty if these tiles cannot do what the tiling asks.
template <typename Tiles>
std::optional<Work> work_of(const Product& p, const Tiling& t) {
    if (t.rows != Tiles::kRows || t.outputs != Tiles::kStrips * kStrip) return {};
    const Work work{(p.groups * p.rows + t.rows - 1) / t.rows, (p.w.outputs + t.outputs - 1) / t.outputs, t.split,
                    t.stages};
    if (p.choices && (p.rows % t.rows || t.split > 1)) return {};
    const int tiles = work.row_tiles * work.output_tiles;
    const bool covers = t.split > 1 ? !Tiles::kTakesRegisters && t.blocks == tiles * t.split : t.blocks <= tiles;
    if (!covers || t.split < 1 || t.split > std::min(kMostSplit, p.w.chunks) || t.stages < 2 || t.stages > kMostStages)
        return {};
    return work;
}

}  // namespace machete
