#include <immintrin.h>

#include "kernels.h"

#define EXL3_MM(name) _mm512_##name
#define EXL3_SI(name) _mm512_##name##_si512

namespace exl3::cpu {
namespace {

struct Width {
    using Int = __m512i;
    using Float = __m512;
    static constexpr int kLanes = 16;

    static Int all128(__m128i a) { return _mm512_broadcast_i32x4(a); }
    static Int all256(const void* from) { return _mm512_broadcast_i64x4(_mm256_load_si256(static_cast<const __m256i*>(from))); }
    static Int permute32(Int a, Int lanes) { return _mm512_permutexvar_epi32(lanes, a); }
    static Int low_and_high16(Int low, Int high) { return _mm512_mask_blend_epi16(0xAAAAAAAAu, low, high); }
    static void split(Int a, __m128i* parts) {
        parts[0] = _mm512_castsi512_si128(a);
        parts[1] = _mm512_extracti32x4_epi32(a, 1);
        parts[2] = _mm512_extracti32x4_epi32(a, 2);
        parts[3] = _mm512_extracti32x4_epi32(a, 3);
    }
};

}  // namespace
}  // namespace exl3::cpu

#include "simd.h"
#include "simd_matmul.h"
#include "simd_search.h"

const exl3::cpu::Kernels exl3::cpu::kAvx512 = {"avx512", Simd::kLanes, true, pick_int_step, shortlist_step,
                                              pick_float_step, multiply};
