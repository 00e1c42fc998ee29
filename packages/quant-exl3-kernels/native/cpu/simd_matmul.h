// The matmul's inner loop for one vector width. Included after the definition of `Simd`.
//
// Weights are decoded in 16-bit lanes, twice as many per instruction as the 32-bit hash suggests,
// and go straight into integer multiply-adds with the activations.
#pragma once

#include "kernels.h"

namespace exl3::cpu {
namespace {

using Int = Simd::Int;
constexpr int kVectors = kQuads / Simd::kLanes;
constexpr int kPrefetchTiles = 4;

// Eight tiles copied out of the matrix, whose rows would all compete for one cache set. The word
// before each tile repeats its last, which closes the ring.
struct alignas(64) Strip {
    static constexpr int kLead = 16;
    uint32_t words[kBlockTiles][kLead + 64 + 16];

    EXL3_INLINE void fill(const uint32_t* tile, const uint32_t* upcoming, size_t band_words, int count) {
        for (int band = 0; band < kBlockTiles; ++band, tile += band_words, upcoming += band_words) {
            for (int i = 0; i < count; i += 16) _mm_prefetch(reinterpret_cast<const char*>(upcoming + i), _MM_HINT_T1);
            uint32_t* copy = words[band] + kLead;
            copy[-1] = tile[count - 1];
            int i = 0;
            for (; i + Simd::kLanes <= count; i += Simd::kLanes) Simd::store(copy + i, Simd::load(tile + i));
            for (; i < count; i += 4)
                _mm_store_si128(reinterpret_cast<__m128i*>(copy + i),
                                _mm_loadu_si128(reinterpret_cast<const __m128i*>(tile + i)));
        }
    }
};

// At 4 bits a word is the window of an odd quad, and states two apart are a byte apart.
struct FourBitStates {
    const Int pair_bytes = Simd::all128(_mm_setr_epi8(0, 1, 1, 2, 4, 5, 5, 6, 8, 9, 9, 10, 12, 13, 13, 14));

    explicit FourBitStates(const Panel&) {}
    static int words(const Panel&) { return 32; }

    EXL3_INLINE void operator()(const uint32_t* tile, int vector, Int& even, Int& odd) const {
        const uint32_t* words = tile + vector / 2 * Simd::kLanes;
        Int window = Simd::load(words);
        if (vector % 2 == 0) window = Simd::bit_or(Simd::right32<16>(window), Simd::left32<16>(Simd::load(words - 1)));
        even = Simd::shuffle8(Simd::right32<4>(window), pair_bytes);
        odd = Simd::shuffle8(window, pair_bytes);
    }
};

// Any rate. A quad fits one 32-bit window up to 5 bits; wider rates take two.
template <bool kWide>
struct AnyStates {
    const Windows& windows;
    const Int last_bits, gap;

    explicit AnyStates(const Panel& panel)
        : windows(*panel.windows),
          last_bits(Simd::all32(new_bits(panel.half_bits, 3))),
          gap(Simd::all32(16 - panel.half_bits)) {}
    static int words(const Panel& panel) { return tile_words(panel.half_bits); }

    EXL3_INLINE Int window(const uint32_t* tile, int vector, int which) const {
        const uint32_t* words = tile + windows.first_word[which][vector];
        const Int word = Simd::load(windows.word[which] + vector * Simd::kLanes);
        const Int shift = Simd::load(windows.shift[which] + vector * Simd::kLanes);
        return Simd::bit_or(Simd::right32(Simd::permute32(Simd::load(words), word), shift),
                            Simd::left32(Simd::permute32(Simd::load(words - 1), word), Simd::sub32(Simd::all32(32), shift)));
    }

    EXL3_INLINE Int pair(Int window) const { return Simd::low_and_high16(window, Simd::left32(window, gap)); }

    EXL3_INLINE void operator()(const uint32_t* tile, int vector, Int& even, Int& odd) const {
        const Int last = window(tile, vector, 0);
        even = pair(kWide ? window(tile, vector, 1) : Simd::right32(last, last_bits));
        odd = pair(last);
    }
};

// The two halves of state * multiplier.
struct Product {
    const Int low_factor, high_factor;

    explicit Product(Codebook codebook)
        : low_factor(Simd::all16(hash_multiplier(codebook) & 0xFFFF)), high_factor(Simd::all16(hash_multiplier(codebook) >> 16)) {}

    EXL3_INLINE Int low(Int states) const { return Simd::mul_low16(states, low_factor); }
    EXL3_INLINE Int high(Int states) const {
        return Simd::add16(Simd::mul_high_u16(states, low_factor), Simd::mul_low16(states, high_factor));
    }
};

struct ByteSumWeights {
    const Product product;

    explicit ByteSumWeights(Codebook codebook) : product(codebook) {}

    EXL3_INLINE Int operator()(Int states) const {
        return Simd::add16(Simd::add_bytes(product.low(states)), Simd::add_bytes(product.high(states)));
    }
};

// The format's mask leaves each float16 four possible exponents, so both fit one int16 scale.
struct HalfPairWeights {
    const Product product;
    const Int low_increment, high_increment;
    const Int powers = Simd::all128(_mm_setr_epi8(4, 8, 1, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0));

    explicit HalfPairWeights(Codebook codebook)
        : product(codebook),
          low_increment(Simd::all16(hash_increment(codebook) & 0xFFFF)),
          high_increment(Simd::all16(hash_increment(codebook) >> 16)) {}

    EXL3_INLINE Int fixed_point(Int hash) const {  // in units of 2^-13
        const Int mantissa = Simd::bit_xor(Simd::bit_and(hash, Simd::all16(0x03FF)), Simd::all16(0x0760));
        const Int exponent = Simd::bit_or(Simd::bit_and(Simd::right32<10>(hash), Simd::all16(3)), Simd::all16(0x8000));
        const Int negative = Simd::sign_mask16(hash);
        const Int magnitude = Simd::mul_low16(mantissa, Simd::shuffle8(powers, exponent));
        return Simd::sub16(Simd::bit_xor(magnitude, negative), negative);
    }

    EXL3_INLINE Int operator()(Int states) const {
        const Int low = Simd::add16(product.low(states), low_increment);
        const Int carry = Simd::min_u16(Simd::sub_saturated_u16(low_increment, low), Simd::all16(1));
        const Int high = Simd::add16(Simd::add16(product.high(states), high_increment), carry);
        return Simd::mul_rounded16(Simd::add16(fixed_point(low), fixed_point(high)), Simd::all16(8192));
    }
};

EXL3_INLINE Int add_products(Int sum, const Int (&weights)[2], const Activations& x, int band) {
    const Int even = Simd::dot16(weights[0], Simd::all256(x.pairs[band][0]));
    return Simd::add32(sum, Simd::add32(even, Simd::dot16(weights[1], Simd::all256(x.pairs[band][1]))));
}

EXL3_INLINE void add_scaled(float* sums, Int sum, float scale) {
    Simd::store_floats(sums, Simd::fma(Simd::to_float(sum), Simd::all(scale), Simd::load_floats(sums)));
}

template <class States, class Weights, bool kManyRows>
void multiply_with(const Panel& panel) {
    const States states(panel);
    const Weights decode(panel.codebook);
    const int words = States::words(panel), rows = panel.rows;
    const Activations* x = panel.x;
    Strip strip;
    for (int tile = 0; tile < panel.tiles; ++tile) {
        const int ahead = tile + kPrefetchTiles;
        strip.fill(panel.words + tile * words,
                   ahead < panel.tiles ? panel.words + ahead * words : panel.next_words + (ahead - panel.tiles) * words,
                   panel.band_words, words);
        for (int vector = 0; vector < kVectors; ++vector) {
            float* sums = panel.sums + tile * rows * kQuads + vector * Simd::kLanes;
            Int kept[kBlockTiles][2];
            Int sum = Simd::all32(0);
            EXL3_UNROLL
            for (int band = 0; band < kBlockTiles; ++band) {
                Int even, odd;
                states(strip.words[band] + Strip::kLead, vector, even, odd);
                const Int weights[2] = {decode(even), decode(odd)};
                sum = add_products(sum, weights, x[0], band);
                EXL3_SETTLE(sum);
                if (kManyRows) kept[band][0] = weights[0], kept[band][1] = weights[1];
            }
            add_scaled(sums, sum, x[0].scale);
            for (int row = 1; kManyRows && row < rows; ++row) {
                sum = Simd::all32(0);
                EXL3_UNROLL
                for (int band = 0; band < kBlockTiles; ++band) sum = add_products(sum, kept[band], x[row], band);
                add_scaled(sums + row * kQuads, sum, x[row].scale);
            }
        }
    }
}

template <class States>
void multiply_states(const Panel& panel) {
    if (panel.codebook != Codebook::kMul1) return multiply_with<States, HalfPairWeights, true>(panel);
    if (panel.rows > 1) return multiply_with<States, ByteSumWeights, true>(panel);
    multiply_with<States, ByteSumWeights, false>(panel);
}

void multiply(const Panel& panel) {
    if (panel.half_bits == 8) return multiply_states<FourBitStates>(panel);
    if (panel.half_bits <= 10) return multiply_states<AnyStates<false>>(panel);
    multiply_states<AnyStates<true>>(panel);
}

}  // namespace
}  // namespace exl3::cpu
