// The Viterbi steps for one vector width. Included after the definition of `Simd`.
#pragma once

#include "kernels.h"

namespace exl3::cpu {
namespace {

template <int kBytes>
EXL3_INLINE void prefetch(const void* at) {
    EXL3_UNROLL
    for (int byte = 0; byte < kBytes; byte += 64) _mm_prefetch(static_cast<const char*>(at) + byte, _MM_HINT_T1);
}

// Writes `kGroup` vectors, one per `lo` with lanes over `mid`, in node order. Shuffles stay inside
// 128-bit parts, and the parts are stored one by one.
template <int A, int kGroup>
EXL3_INLINE void store_nodes(Simd::Int (&costs)[kGroup], uint16_t* to) {
    EXL3_UNROLL
    for (int round = 1; round < kGroup; round *= 2) {
        Simd::Int zipped[kGroup];
        EXL3_UNROLL
        for (int i = 0; i < kGroup / 2; ++i) {
            zipped[2 * i] = Simd::zip_low16(costs[i], costs[i + kGroup / 2]);
            zipped[2 * i + 1] = Simd::zip_high16(costs[i], costs[i + kGroup / 2]);
        }
        EXL3_UNROLL
        for (int i = 0; i < kGroup; ++i) costs[i] = zipped[i];
    }
    EXL3_UNROLL
    for (int i = 0; i < kGroup; ++i) Simd::store_parts(to + (i * 8 / kGroup << A), 8 << A, costs[i]);
}

// Four instructions per vector of candidates: subtract, square, add, min.
template <int A, int B, bool kSaturate>
int int_step_with(const uint16_t* from, uint16_t* to, const uint16_t* next_row, const int16_t* table, int target, int floor) {
    constexpr int kShorts = 2 * Simd::kLanes, kMids = 1 << (16 - A - B);
    constexpr int kGroup = (1 << A) < kIntGroup ? 1 << A : kIntGroup;
    const Simd::Int wanted = Simd::all16(target), drop = Simd::all16(floor);
    Simd::Int least = Simd::all16(-1);
    for (int mid = 0; mid < kMids; mid += kShorts) {
        for (int lo = 0; lo < 1 << A; lo += kGroup) {
            prefetch<kGroup * kShorts * 2>(next_row + (mid << A) + lo * kShorts);
            Simd::Int best[kGroup];
            EXL3_UNROLL
            for (int h = 0; h < 1 << B; ++h, table += kGroup * kShorts) {
                const Simd::Int before = Simd::load(from + h * kMids + mid);
                EXL3_UNROLL
                for (int g = 0; g < kGroup; ++g) {
                    const Simd::Int value = Simd::load(table + g * kShorts);
                    const Simd::Int miss = kSaturate ? Simd::sub_saturated16(wanted, value) : Simd::sub16(wanted, value);
                    const Simd::Int cost = Simd::add_saturated_u16(before, Simd::mul_rounded16(miss, miss));
                    best[g] = h ? Simd::min_u16(best[g], cost) : cost;
                    EXL3_SETTLE(best[g]);
                }
            }
            EXL3_UNROLL
            for (int g = 0; g < kGroup; ++g) {
                best[g] = Simd::sub_saturated_u16(best[g], drop);
                least = Simd::min_u16(least, best[g]);
            }
            store_nodes<A>(best, to + (mid << A) + lo);
        }
    }
    return Simd::least_u16(least);
}

// The plain subtraction runs on more ports. It wraps at a distance of 4, but for a target within
// +-2 a wrapped miss still exceeds 2, which is too costly to be chosen.
template <int A, int B>
int int_step(const uint16_t* from, uint16_t* to, const uint16_t* next_row, const int16_t* table, int target, int floor) {
    const bool large = target > 2 * kIntValueScale || target < -2 * kIntValueScale;
    return (large ? int_step_with<A, B, true> : int_step_with<A, B, false>)(from, to, next_row, table, target, floor);
}

// For 5 bits and more, where 32 consecutive nodes share their predecessors.
template <int K>
float float_step(const float* from, float* to, const float* next_row, const float* table, float target, float floor) {
    constexpr int kVectors = kFloatGroup / Simd::kLanes;
    const Simd::Float wanted = Simd::all(target), drop = Simd::all(floor), huge = Simd::all(1e30f);
    Simd::Float least = huge;
    for (int node = 0; node < kStates >> K; node += kFloatGroup) {
        prefetch<kFloatGroup * 4>(next_row + node);
        Simd::Float best[kVectors];
        EXL3_UNROLL
        for (int v = 0; v < kVectors; ++v) best[v] = huge;
        for (int h = 0; h < 1 << K; ++h, table += kFloatGroup) {
            const Simd::Float before = Simd::all(from[(h << (16 - 2 * K)) + (node >> K)]);
            EXL3_UNROLL
            for (int v = 0; v < kVectors; ++v) {
                const Simd::Float miss = Simd::sub(wanted, Simd::load_floats(table + v * Simd::kLanes));
                best[v] = Simd::min(best[v], Simd::fma(miss, miss, before));
            }
        }
        EXL3_UNROLL
        for (int v = 0; v < kVectors; ++v) {
            best[v] = Simd::sub(best[v], drop);
            least = Simd::min(least, best[v]);
            Simd::store_floats(to + node + v * Simd::kLanes, best[v]);
        }
    }
    float lanes[Simd::kLanes], result = 1e30f;
    Simd::store_floats(lanes, least);
    for (const float lane : lanes) result = lane < result ? lane : result;
    return result;
}

// Above 4 bits a typical squared error is about one unit of the int16 costs.
IntStep pick_int_step(int a, int b) {
    static constexpr IntStep steps[4][4] = {{int_step<1, 1>, int_step<1, 2>, nullptr, nullptr},
                                            {int_step<2, 1>, int_step<2, 2>, int_step<2, 3>, nullptr},
                                            {nullptr, int_step<3, 2>, int_step<3, 3>, int_step<3, 4>},
                                            {nullptr, nullptr, int_step<4, 3>, int_step<4, 4>}};
    return a <= 4 ? steps[a - 1][b - 1] : nullptr;
}

FloatStep pick_float_step(int a, int) {
    static constexpr FloatStep steps[] = {float_step<5>, float_step<6>, float_step<7>, float_step<8>};
    return steps[a - 5];
}

}  // namespace
}  // namespace exl3::cpu
