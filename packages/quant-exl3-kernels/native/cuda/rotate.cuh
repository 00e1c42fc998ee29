// The rotated rows that the tiled product reads.
#pragma once

#include "product.cuh"

namespace exl3::cuda {

// Rows are cut into tiles of `height`, within each group.
struct Rotated {
    char* values;   // float16 [segment][tile][k / 64][row][64], in the order of runs and in wgmma's 128-byte swizzle
    float* scales;  // [segment][tile][row]: the power of two that a row's outputs lack
    int height, tiles_in_group, tiles;
};

void rotate_rows(const Product& p, const Rotated& rotated, void* stream);

}  // namespace exl3::cuda
