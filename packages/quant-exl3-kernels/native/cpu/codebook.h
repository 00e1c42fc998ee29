// Scalar decoding: bits to states, and states to values. Not for files with instruction-set flags.
#pragma once

#include "../format.h"

namespace exl3::cpu {

float half_to_float(uint16_t bits);

// The 65536 values of a codebook, rounded to float16 as the format defines them.
const float* codebook_values(Codebook codebook);

// The same as the integers that the matmul multiplies (see kernels.h).
const int16_t* codebook_integers(Codebook codebook);

void unpack_tile(const uint32_t* words, int half_bits, uint16_t* states);

}  // namespace exl3::cpu
