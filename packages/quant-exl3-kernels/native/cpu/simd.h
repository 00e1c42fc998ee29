// The vector operations whose intrinsics differ between AVX2 and AVX-512 only by name. The
// including file defines EXL3_MM(name), EXL3_SI(name) and the struct `Width` with the rest.
#pragma once

#ifdef _MSC_VER
#define EXL3_INLINE __forceinline
#define EXL3_UNROLL
#define EXL3_SETTLE(vector)
#else
#define EXL3_INLINE inline __attribute__((always_inline))
#define EXL3_UNROLL _Pragma("GCC unroll 16")
// Has the value computed here. GCC otherwise reorders long unrolled loops until registers run out.
#define EXL3_SETTLE(vector) asm volatile("" : "+v"(vector))
#endif

namespace exl3::cpu {
namespace {

struct Simd : Width {
    static Int load(const void* from) { return EXL3_SI(loadu)(static_cast<const Int*>(from)); }
    static void store(void* to, Int a) { EXL3_SI(storeu)(static_cast<Int*>(to), a); }
    static Int all16(int a) { return EXL3_MM(set1_epi16)(static_cast<short>(a)); }
    static Int all32(int a) { return EXL3_MM(set1_epi32)(a); }

    static Int bit_and(Int a, Int b) { return EXL3_SI(and)(a, b); }
    static Int bit_or(Int a, Int b) { return EXL3_SI(or)(a, b); }
    static Int bit_xor(Int a, Int b) { return EXL3_SI(xor)(a, b); }
    static Int shuffle8(Int a, Int bytes) { return EXL3_MM(shuffle_epi8)(a, bytes); }
    static Int zip_low8(Int a, Int b) { return EXL3_MM(unpacklo_epi8)(a, b); }
    static Int zip_high8(Int a, Int b) { return EXL3_MM(unpackhi_epi8)(a, b); }
    static Int add_bytes(Int a) { return EXL3_MM(maddubs_epi16)(a, all16(0x0101)); }

    static Int add16(Int a, Int b) { return EXL3_MM(add_epi16)(a, b); }
    static Int sub16(Int a, Int b) { return EXL3_MM(sub_epi16)(a, b); }
    static Int sub_saturated16(Int a, Int b) { return EXL3_MM(subs_epi16)(a, b); }
    static Int sub_saturated_u16(Int a, Int b) { return EXL3_MM(subs_epu16)(a, b); }
    static Int min_u16(Int a, Int b) { return EXL3_MM(min_epu16)(a, b); }
    static Int mul_low16(Int a, Int b) { return EXL3_MM(mullo_epi16)(a, b); }
    static Int mul_high_u16(Int a, Int b) { return EXL3_MM(mulhi_epu16)(a, b); }
    static Int mul_rounded16(Int a, Int b) { return EXL3_MM(mulhrs_epi16)(a, b); }
    static Int dot16(Int a, Int b) { return EXL3_MM(madd_epi16)(a, b); }
    static Int sign_mask16(Int a) { return EXL3_MM(srai_epi16)(a, 15); }
    static Int zip_low16(Int a, Int b) { return EXL3_MM(unpacklo_epi16)(a, b); }
    static Int zip_high16(Int a, Int b) { return EXL3_MM(unpackhi_epi16)(a, b); }

    static Int add32(Int a, Int b) { return EXL3_MM(add_epi32)(a, b); }
    static Int sub32(Int a, Int b) { return EXL3_MM(sub_epi32)(a, b); }
    static Int left32(Int a, Int bits) { return EXL3_MM(sllv_epi32)(a, bits); }
    static Int right32(Int a, Int bits) { return EXL3_MM(srlv_epi32)(a, bits); }
    template <int kBits>
    static Int left32(Int a) { return EXL3_MM(slli_epi32)(a, kBits); }
    template <int kBits>
    static Int right32(Int a) { return EXL3_MM(srli_epi32)(a, kBits); }

    static Float load_floats(const float* from) { return EXL3_MM(loadu_ps)(from); }
    static void store_floats(float* to, Float a) { EXL3_MM(storeu_ps)(to, a); }
    static Float all(float a) { return EXL3_MM(set1_ps)(a); }
    static Float to_float(Int a) { return EXL3_MM(cvtepi32_ps)(a); }
    static Float sub(Float a, Float b) { return EXL3_MM(sub_ps)(a, b); }
    static Float min(Float a, Float b) { return EXL3_MM(min_ps)(a, b); }
    static Float fma(Float a, Float b, Float c) { return EXL3_MM(fmadd_ps)(a, b, c); }

    // Stores each 128-bit part, `stride` elements apart.
    template <class T>
    static void store_parts(T* to, int stride, Int a) {
        __m128i parts[kLanes / 4];
        split(a, parts);
        EXL3_UNROLL
        for (int i = 0; i < kLanes / 4; ++i) _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i * stride), parts[i]);
    }

    static int least_u16(Int a) {
        __m128i parts[kLanes / 4];
        split(a, parts);
        for (int i = 1; i < kLanes / 4; ++i) parts[0] = _mm_min_epu16(parts[0], parts[i]);
        return _mm_extract_epi16(_mm_minpos_epu16(parts[0]), 0);
    }
};

}  // namespace
}  // namespace exl3::cpu
