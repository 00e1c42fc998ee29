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

// `history` holds search_history_bytes(half_bits) for each of `blocks` tiles in flight.
size_t search_history_bytes(int half_bits);
void search(const float* targets, float* values, uint16_t* states, int64_t tiles, int half_bits, Codebook codebook,
            void* history, int blocks, void* stream);

// trellis -> q [k, n] as float16.
void reconstruct(const uint32_t* trellis, void* q, int k, int n, int half_bits, Codebook codebook, void* stream);

// The segment's whole weight [k, n], with both transforms and scales applied, written to its `y`.
void dequantize(const Segment& segment, int k, Dtype dtype, void* stream);

// y = ((x * pre) H) * scale * post over blocks of 128 columns. `pre` and `post` may be null.
void hadamard(const void* x, void* y, const float* pre, const float* post, float scale, int64_t rows, int columns,
              Dtype dtype, void* stream);

// `splits` thread blocks share the depth of each 128 output columns; `n` is the sum of the widths.
size_t matmul_workspace_bytes(int rows, int k, int n, int segments, int splits);
void matmul(const Input& input, const std::vector<Segment>& segments, int splits, void* workspace, void* stream);

}  // namespace exl3::cuda
