#include <immintrin.h>

#include "kernels.h"

#define EXL3_MM(name) _mm256_##name
#define EXL3_SI(name) _mm256_##name##_si256

namespace exl3::cpu {
namespace {

struct Width {
    using Int = __m256i;
    using Float = __m256;
    static constexpr int kLanes = 8;

    static Int all128(__m128i a) { return _mm256_broadcastsi128_si256(a); }
    static Int all256(const void* from) { return _mm256_load_si256(static_cast<const __m256i*>(from)); }
    static Int permute32(Int a, Int lanes) { return _mm256_permutevar8x32_epi32(a, lanes); }
    static Int low_and_high16(Int low, Int high) { return _mm256_blend_epi16(low, high, 0xAA); }
    static void split(Int a, __m128i* parts) {
        parts[0] = _mm256_castsi256_si128(a);
        parts[1] = _mm256_extracti128_si256(a, 1);
    }
};

}  // namespace
}  // namespace exl3::cpu

#include "simd.h"
#include "simd_matmul.h"
#include "simd_search.h"

const exl3::cpu::Kernels exl3::cpu::kAvx2 = {"avx2", Simd::kLanes, true, pick_int_step, shortlist_step,
                                            pick_float_step, multiply};
