// y = ((x * suh) H) Q H * svh + bias. Rotated inputs become 14-bit integers with one scale per 128.
// Each output is summed by one task in a fixed order, so results do not depend on the threads.
#include <algorithm>
#include <array>
#include <cmath>

#include "aligned.h"
#include "api.h"
#include "codebook.h"
#include "dispatch.h"
#include "threads.h"

namespace exl3::cpu {
namespace {

constexpr int kTaskRows = 32;   // rows that share one decoding of the weights
constexpr int kTaskBlocks = 8;  // widest task, in blocks of 128 columns; wider ones read longer runs

void hadamard(float* values) {  // without the normalisation
    float other[kBlock];
    const auto stage = [](const float* from, float* to) {
        for (int i = 0; i < kBlock / 2; ++i) {
            to[i] = from[2 * i] + from[2 * i + 1];
            to[i + kBlock / 2] = from[2 * i] - from[2 * i + 1];
        }
    };
    for (int pair = 0; pair < 3; ++pair) stage(values, other), stage(other, values);
    stage(values, other);
    std::copy_n(other, kBlock, values);
}

Windows make_windows(int half_bits, int lanes) {
    Windows windows{};
    for (int which = 0; which < 2; ++which)
        for (int quad = 0; quad < kQuads; ++quad) {
            const int end = end_bit(half_bits, 4 * quad + 3 - which), word = (end - 1) / 32;
            if (quad % lanes == 0) windows.first_word[which][quad / lanes] = word;
            windows.word[which][quad] = word - windows.first_word[which][quad / lanes];
            windows.shift[which][quad] = 32 * (word + 1) - end;
        }
    return windows;
}

// One segment's share of a call.
class Product {
public:
    Product(const Input& input, const Segment& segment, const Kernels& kernels)
        : input_(input),
          segment_(segment),
          kernels_(kernels),
          blocks_(input.k / kBlock),
          windows_(make_windows(segment.half_bits, kernels.lanes)),
          x_(size_t(blocks_) * input.rows),
          totals_(input.rows) {
        const int lanes = kernels.lanes;
        const bool interleaved = kernels.interleaves_quads && segment.half_bits == 8;
        for (int slot = 0; slot < kQuads; ++slot)
            quads_[slot] = interleaved ? slot / (2 * lanes) * 2 * lanes + 2 * (slot % lanes) + slot / lanes % 2 : slot;
    }

    void rotate_row(int row) {
        const float* x = static_cast<const float*>(input_.x) + size_t(row) * input_.in_features;
        double total = 0;
        for (int block = 0; block < blocks_; ++block) {
            float values[kBlock] = {};
            const int first = block * kBlock, count = std::min(kBlock, input_.in_features - first);
            for (int i = 0; i < count; ++i) values[i] = x[first + i] * half_to_float(segment_.suh[first + i]);
            hadamard(values);
            total += to_integers(values, x_.data()[size_t(block) * input_.rows + row]);
        }
        totals_[row] = static_cast<float>(total);
    }

    void multiply(int first_row, int rows, int first_block, int blocks, float* sums) const {
        const size_t words = tile_words(segment_.half_bits), band_words = words * (segment_.n / kTile);
        Panel panel{nullptr,   segment_.trellis + first_block * kBlockTiles * words,
                    band_words, blocks * kBlockTiles,
                    segment_.half_bits, segment_.codebook,
                    &windows_, nullptr,
                    rows,      sums};
        std::fill_n(sums, panel.tiles * rows * kQuads, 0.0f);
        for (int block = 0; block < blocks_; ++block) {
            panel.words = panel.next_words;
            if (block + 1 < blocks_) panel.next_words += kBlockTiles * band_words;
            panel.x = x_.data() + size_t(block) * input_.rows + first_row;
            kernels_.multiply(panel);
        }
        for (int block = 0; block < blocks; ++block)
            for (int row = 0; row < rows; ++row)
                finish(sums + (block * kBlockTiles * rows + row) * kQuads, rows * kQuads, first_row + row, first_block + block);
    }

private:
    // Returns the sum of the values as rounded.
    float to_integers(const float* values, Activations& out) const {
        float largest = 1e-30f;
        for (int i = 0; i < kBlock; ++i) largest = std::max(largest, std::fabs(values[i]));
        // Every output of the transform depends on every input, so one tells whether any was NaN.
        const bool finite = std::isfinite(largest) && std::isfinite(values[0]);
        out.scale = finite ? largest / kActivationLimit : std::nanf("");
        int16_t rounded[kBlock] = {};
        const float inverse = kActivationLimit / largest;
        int sum = 0;
        for (int i = 0; finite && i < kBlock; ++i)
            sum += rounded[i] = static_cast<int16_t>(static_cast<int>(values[i] * inverse + 16384.5f) - 16384);
        for (int lane = 0; lane < 8; ++lane)
            for (int band = 0; band < kBlockTiles; ++band) {
                const int16_t* top = rounded + band * kTile + tile_row(4 * quads_[lane]);
                for (int odd = 0; odd < 2; ++odd) {
                    out.pairs[band][odd][2 * lane] = top[tile_row(2 + odd)];
                    out.pairs[band][odd][2 * lane + 1] = top[tile_row(odd)];
                }
            }
        return sum * out.scale;
    }

    void finish(const float* sums, int tile_stride, int row, int block) const {
        float values[kBlock] = {};
        for (int slot = 0; slot < kQuads; ++slot) {
            const int column = tile_column(4 * quads_[slot]);
            for (int tile = 0; tile < kBlockTiles; ++tile) values[tile * kTile + column] += sums[tile * tile_stride + slot];
        }
        const bool mul1 = segment_.codebook == Codebook::kMul1;
        const float slope = mul1 ? kMul1Slope : kPairUnit;
        const float offset = mul1 ? (1024 * kMul1Slope + kMul1Offset) * totals_[row] : 0.0f;
        for (float& value : values) value = (value * slope + offset) / kBlock;
        hadamard(values);
        float* y = static_cast<float*>(segment_.y) + size_t(row) * segment_.out_features;
        for (int column = block * kBlock; column < std::min((block + 1) * kBlock, segment_.out_features); ++column)
            y[column] = values[column % kBlock] * half_to_float(segment_.svh[column]) +
                        (segment_.bias ? half_to_float(segment_.bias[column]) : 0.0f);
    }

    const Input& input_;
    const Segment& segment_;
    const Kernels& kernels_;
    int blocks_;
    Windows windows_;
    std::array<int, kQuads> quads_;  // the quad behind each of a tile's sums
    Aligned<Activations> x_;         // [k / 128][rows]
    std::vector<float> totals_;      // per row
};

struct Task {
    const Product* product;
    int first_row, rows, first_block, blocks;
};

}  // namespace

void matmul(const Input& input, const std::vector<Segment>& segments, const std::string& isa, int threads) {
    const Kernels& kernels = kernels_for(isa);
    std::vector<Product> products;
    products.reserve(segments.size());
    int all_blocks = 0;
    for (const Segment& segment : segments) {
        products.emplace_back(input, segment, kernels);
        all_blocks += segment.n / kBlock;
    }
    parallel_for(int64_t(input.rows) * products.size(), input.rows > 1 ? threads : 1,
                 [&](int64_t index, int) { products[index / input.rows].rotate_row(index % input.rows); });

    const int task_rows = std::min(input.rows, kTaskRows);
    const int width = std::clamp(std::min(all_blocks / (4 * threads), kTaskBlocks / task_rows), 1, kTaskBlocks);
    std::vector<Task> tasks;
    for (size_t s = 0; s < segments.size(); ++s)
        for (int block = 0, end = segments[s].n / kBlock; block < end; block += width)
            for (int row = 0; row < input.rows; row += task_rows)
                tasks.push_back({&products[s], row, std::min(task_rows, input.rows - row), block, std::min(width, end - block)});

    const size_t scratch = size_t(width) * kBlockTiles * task_rows * kQuads;
    const Aligned<float> sums(scratch * threads);
    parallel_for(tasks.size(), threads, [&](int64_t index, int worker) {
        const Task& task = tasks[index];
        task.product->multiply(task.first_row, task.rows, task.first_block, task.blocks, sums.data() + worker * scratch);
    });
}

}  // namespace exl3::cpu
