// Choosing a kernel's variant.
#pragma once

#include <device.cuh>

#include "api.h"

namespace machete {

using namespace quant;

// `kFine` is for groups smaller than a chunk.
template <typename Value, int kWidth, bool kIsFine>
struct Variant {
    using T = Value;
    static constexpr int kBits = kWidth;
    static constexpr bool kFine = kIsFine;
    static constexpr int kCodeBytes = kTile * kChunk * kBits / 8;
    static constexpr int kMostItemBytes = kCodeBytes + (kFine ? 256 : 64);
};

template <typename T, typename Use>
void with_variant_of(const Matrix& w, Use use) {
    if (w.bits == 4) w.groups > 1 ? use(Variant<T, 4, true>{}) : use(Variant<T, 4, false>{});
    else w.groups > 1 ? use(Variant<T, 8, true>{}) : use(Variant<T, 8, false>{});
}

template <typename Use>
void with_variant(const Product& p, Use use) {
    p.bfloat ? with_variant_of<nv_bfloat16>(p.w, use) : with_variant_of<half>(p.w, use);
}

}  // namespace machete
