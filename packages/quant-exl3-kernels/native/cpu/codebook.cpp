#include "codebook.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "api.h"
#include "kernels.h"
#include "threads.h"

namespace exl3::cpu {
namespace {

float round_to_half(float value) {
    int exponent;
    std::frexp(value, &exponent);
    const float spacing = std::ldexp(1.0f, std::max(exponent - 11, -24));
    return std::nearbyint(value / spacing) * spacing;
}

struct Table {
    std::vector<float> values;
    std::vector<int16_t> integers;

    explicit Table(Codebook codebook) : values(kStates), integers(kStates) {
        for (uint32_t state = 0; state < kStates; ++state) {
            const uint32_t hash = state * hash_multiplier(codebook) + hash_increment(codebook);
            if (codebook == Codebook::kMul1) {
                const int sum = (hash & 255) + (hash >> 8 & 255) + (hash >> 16 & 255) + (hash >> 24);
                values[state] = round_to_half((1024 + sum) * kMul1Slope + kMul1Offset);
                integers[state] = static_cast<int16_t>(sum);
            } else {
                const uint32_t pair = (hash & kPairMask) ^ kPairFlip;
                const float sum = half_to_float(pair & 0xFFFF) + half_to_float(pair >> 16);
                values[state] = round_to_half(sum);
                integers[state] = static_cast<int16_t>(std::floor(sum / kPairUnit + 0.5f));
            }
        }
    }
};

const Table& table(Codebook codebook) {
    static const Table tables[] = {Table(Codebook::k3inst), Table(Codebook::kMcg), Table(Codebook::kMul1)};
    return tables[static_cast<int>(codebook)];
}

}  // namespace

float half_to_float(uint16_t bits) {
    const uint32_t magnitude = bits & 0x7FFFu;
    const uint32_t rebiased = (magnitude << 13) + (magnitude >= 0x7C00u ? 224u << 23 : 112u << 23);
    float value;
    std::memcpy(&value, &rebiased, sizeof value);
    if (magnitude < 0x0400u) value = magnitude * 0x1p-24f;
    return std::copysign(value, static_cast<float>(static_cast<int16_t>(bits)));
}

const float* codebook_values(Codebook codebook) { return table(codebook).values.data(); }

const int16_t* codebook_integers(Codebook codebook) { return table(codebook).integers.data(); }

void unpack_tile(const uint32_t* words, int half_bits, uint16_t* states) {
    uint64_t window = words[tile_words(half_bits) - 1];
    int loaded = 0;
    for (int i = 0; i < kTileWeights; ++i) {
        const int end = end_bit(half_bits, i);
        if (end > loaded) {
            window = window << 32 | words[loaded / 32];
            loaded += 32;
        }
        states[i] = static_cast<uint16_t>(window >> (loaded - end));
    }
}

void reconstruct(const uint32_t* trellis, float* q, int k, int n, int half_bits, Codebook codebook, int threads) {
    const float* values = codebook_values(codebook);
    const size_t width = n;
    parallel_for(k / kTile, threads, [&](int64_t band, int) {
        for (size_t tile = 0; tile < width / kTile; ++tile) {
            uint16_t states[kTileWeights];
            unpack_tile(trellis + (band * (width / kTile) + tile) * tile_words(half_bits), half_bits, states);
            float* corner = q + (band * width + tile) * kTile;
            for (int i = 0; i < kTileWeights; ++i) corner[tile_row(i) * width + tile_column(i)] = values[states[i]];
        }
    });
}

}  // namespace exl3::cpu
