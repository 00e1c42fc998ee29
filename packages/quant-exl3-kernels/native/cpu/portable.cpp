// The inner loops in plain C++, shaped so that a compiler can vectorise them for any processor.
#include <algorithm>

#include "codebook.h"
#include "kernels.h"

namespace exl3::cpu {
namespace {

template <int A, int B>
float float_step(const float* from, float* to, const float* table, float target, float floor) {
    float least[kFloatGroup];
    std::fill_n(least, kFloatGroup, 1e30f);
    for (int node = 0; node < kStates >> B; node += kFloatGroup) {
        float best[kFloatGroup];
        std::fill_n(best, kFloatGroup, 1e30f);
        for (int h = 0; h < 1 << B; ++h, table += kFloatGroup) {
            const float* sources = from + (h << (16 - A - B)) + (node >> A);
            constexpr int kShared = std::min(1 << A, kFloatGroup);  // nodes with the same predecessors
            for (int group = 0; group < kFloatGroup / kShared; ++group) {
                const float before = sources[group];
                for (int i = group * kShared; i < (group + 1) * kShared; ++i) {
                    const float miss = table[i] - target, cost = before + miss * miss;
                    best[i] = best[i] < cost ? best[i] : cost;
                }
            }
        }
        for (int i = 0; i < kFloatGroup; ++i) {
            const float cost = to[node + i] = best[i] - floor;
            least[i] = least[i] < cost ? least[i] : cost;
        }
    }
    return *std::min_element(least, least + kFloatGroup);
}

FloatStep pick_float_step(int a, int b) {
    static constexpr FloatStep whole[] = {float_step<1, 1>, float_step<2, 2>, float_step<3, 3>, float_step<4, 4>,
                                          float_step<5, 5>, float_step<6, 6>, float_step<7, 7>, float_step<8, 8>};
    static constexpr FloatStep rising[] = {float_step<1, 2>, float_step<2, 3>, float_step<3, 4>};
    static constexpr FloatStep falling[] = {float_step<2, 1>, float_step<3, 2>, float_step<4, 3>};
    return a == b ? whole[a - 1] : a < b ? rising[a - 1] : falling[b - 1];
}

void multiply(const Panel& panel) {
    const int16_t* integers = codebook_integers(panel.codebook);
    for (int tile = 0; tile < panel.tiles; ++tile) {
        int16_t weights[kBlockTiles][2][2 * kQuads];
        for (int band = 0; band < kBlockTiles; ++band) {
            uint16_t states[kTileWeights];
            unpack_tile(panel.words + band * panel.band_words + tile * tile_words(panel.half_bits), panel.half_bits, states);
            for (int quad = 0; quad < kQuads; ++quad)
                for (int odd = 0; odd < 2; ++odd) {
                    weights[band][odd][2 * quad] = integers[states[4 * quad + 2 + odd]];
                    weights[band][odd][2 * quad + 1] = integers[states[4 * quad + odd]];
                }
        }
        for (int row = 0; row < panel.rows; ++row) {
            const Activations& x = panel.x[row];
            float* sums = panel.sums + (tile * panel.rows + row) * kQuads;
            for (int first = 0; first < kQuads; first += 8) {
                int32_t products[16] = {};
                for (int band = 0; band < kBlockTiles; ++band)
                    for (int odd = 0; odd < 2; ++odd)
                        for (int i = 0; i < 16; ++i) products[i] += weights[band][odd][2 * first + i] * x.pairs[band][odd][i];
                for (int i = 0; i < 8; ++i) sums[first + i] += x.scale * (products[2 * i] + products[2 * i + 1]);
            }
        }
    }
}

}  // namespace

const Kernels kPortable = {"portable", 8, false, nullptr, nullptr, pick_float_step, multiply};

}  // namespace exl3::cpu
