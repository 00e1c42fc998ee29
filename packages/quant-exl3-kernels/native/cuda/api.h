// The CUDA operations. They run on the current device and the given stream, allocate nothing and
// never synchronise. A failed launch throws.
#pragma once

#include <string>
#include <vector>

#include "../format.h"

namespace exl3::cuda {

constexpr int kMaxSegments = 8;

// Why the kernels cannot run on the current device, or "".
std::string unavailable_reason();

// `history` holds search_history_bytes(half_bits) for each of `blocks` tiles in flight, and `counter` a 64-bit zero.
size_t search_history_bytes(int half_bits);
void search(const float* targets, float* values, uint16_t* states, int64_t tiles, int half_bits, Codebook codebook,
            void* history, void* counter, int blocks, void* stream);

// trellis -> q [k, n] as float16.
void reconstruct(const uint32_t* trellis, void* q, int k, int n, int half_bits, Codebook codebook, void* stream);

// The segment's whole weight [k, n], with both transforms and scales applied, written to its `y`.
void dequantize(const Segment& segment, int k, Dtype dtype, void* stream);

// y = ((x * pre) H) * scale * post over blocks of 128 columns. `pre` and `post` may be null.
void hadamard(const void* x, void* y, const float* pre, const float* post, float scale, int64_t rows, int columns,
              Dtype dtype, void* stream);

// Rows come in groups of `Input::rows`. With `choices`, each segment is a stack of `experts` matrices, of which
// a group takes the one that it chooses. A group that chooses none of them gives zeros.
struct Groups {
    const int64_t* choices;
    int count, experts;
    int64_t stride;  // of x, from one group to the next
};

// y = ((x * suh) H) Q H * svh + bias for each segment.
struct Product {
    Input input;
    Groups groups;
    Segment segments[kMaxSegments];
    int end_block[kMaxSegments];  // running total of 128-column blocks
    int count, blocks;
};

// Each kernel takes a workspace that need not be cleared. Given none, it only returns the size in bytes.
// In the first two, `splits` thread blocks share the depth of each 128 output columns.

// For few rows.
size_t stream_product(const Product& p, int splits, int warps, void* workspace, void* stream);

// For more rows without Hopper's instructions, and without groups.
size_t chain_product(const Product& p, int splits, void* workspace, void* stream);

// For more rows on Hopper. Tiles have `rows` rows and 128 columns. The thread blocks take turns at the first
// `whole` tiles, and `sharers` of them divide the others' depth evenly.
struct Tiling {
    int rows, blocks, whole, sharers;
};
size_t tiled_product(const Product& p, const Tiling& tiling, void* workspace, void* stream);

}  // namespace exl3::cuda
