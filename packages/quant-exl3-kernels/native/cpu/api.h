// The CPU operations. Callers check shapes and own all inputs and outputs.
#pragma once

#include <string>
#include <vector>

#include "../format.h"

namespace exl3::cpu {

// The instruction sets that this build and this processor share, fastest first.
std::vector<std::string> instruction_sets();

// targets [tiles, 256] in ring order -> their states and the states' values.
void search(const float* targets, float* values, uint16_t* states, int64_t tiles, int half_bits, Codebook codebook,
            const std::string& isa, int threads);

// The same, with only the `width` cheapest paths kept at each position.
void search_pruned(const float* targets, float* values, uint16_t* states, int64_t tiles, int half_bits,
                   Codebook codebook, int width, int threads);

// trellis -> q [k, n].
void reconstruct(const uint32_t* trellis, float* q, int k, int n, int half_bits, Codebook codebook, int threads);

// Activations and outputs are float32.
void matmul(const Input& input, const std::vector<Segment>& segments, const std::string& isa, int threads);

}  // namespace exl3::cpu
