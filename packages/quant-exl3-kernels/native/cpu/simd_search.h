// The Viterbi steps for one vector width. Included after the definition of `Simd`.
#pragma once

#include "kernels.h"

namespace exl3::cpu {
namespace {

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
int int_step_with(const uint16_t* from, uint16_t* to, const int16_t* table, int target, int floor) {
    constexpr int kShorts = 2 * Simd::kLanes, kMids = 1 << (16 - A - B);
    constexpr int kGroup = (1 << A) < kIntGroup ? 1 << A : kIntGroup;
    const Simd::Int wanted = Simd::all16(target), drop = Simd::all16(floor), limit = Simd::all16(kIntCostLimit);
    Simd::Int least = Simd::all16(-1);
    for (int mid = 0; mid < kMids; mid += kShorts) {
        for (int lo = 0; lo < 1 << A; lo += kGroup) {
            Simd::Int best[kGroup];
            EXL3_UNROLL
            for (int h = 0; h < 1 << B; ++h, table += kGroup * kShorts) {
                const Simd::Int before = Simd::load(from + h * kMids + mid);
                EXL3_UNROLL
                for (int g = 0; g < kGroup; ++g) {
                    const Simd::Int value = Simd::load(table + g * kShorts);
                    const Simd::Int miss = kSaturate ? Simd::sub_saturated16(wanted, value) : Simd::sub16(wanted, value);
                    const Simd::Int cost = Simd::add16(before, Simd::mul_rounded16(miss, miss));
                    best[g] = h ? Simd::min_u16(best[g], cost) : cost;
                    EXL3_SETTLE(best[g]);
                }
            }
            EXL3_UNROLL
            for (int g = 0; g < kGroup; ++g) {
                best[g] = Simd::min_u16(Simd::sub16(best[g], drop), limit);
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
int int_step(const uint16_t* from, uint16_t* to, const int16_t* table, int target, int floor) {
    const bool large = target > 2 * kIntValueScale || target < -2 * kIntValueScale;
    return (large ? int_step_with<A, B, true> : int_step_with<A, B, false>)(from, to, table, target, floor);
}

// Interleaves every fourth row of a byte matrix. Twice over, that transposes 16 x 16.
EXL3_INLINE void zip_four(const Simd::Int* rows, Simd::Int* out) {
    const Simd::Int even[2] = {Simd::zip_low8(rows[0], rows[8]), Simd::zip_high8(rows[0], rows[8])};
    const Simd::Int odd[2] = {Simd::zip_low8(rows[4], rows[12]), Simd::zip_high8(rows[4], rows[12])};
    EXL3_UNROLL
    for (int i = 0; i < 2; ++i) out[2 * i] = Simd::zip_low8(even[i], odd[i]), out[2 * i + 1] = Simd::zip_high8(even[i], odd[i]);
}

// Node (mid, lo) is the next step's (h = mid / 16, mid = mid % 16 * 16 + lo): a transposition.
int shortlist_step(const uint8_t* from, uint8_t* to, const uint8_t* table, int target, int floor) {
    constexpr int kParts = Simd::kLanes / 4, kBytes = 16 * kParts;
    const Simd::Int wanted = Simd::all16(target), drop = Simd::all16(floor), limit = Simd::all16(kIntCostLimit);
    Simd::Int least = limit;
    for (int first = 0; first < 16; first += kParts) {
        Simd::Int costs[2][16];
        for (int next_h = 0; next_h < 16; ++next_h) {
            const uint8_t* sources = from + (16 * next_h + first) * 16;
            const Simd::Int low_bytes = Simd::load(sources), high_bytes = Simd::load(sources + kShortlistNodes);
            Simd::Int best[2];
            EXL3_UNROLL
            for (int rank = 0; rank < kShortlist; ++rank, table += 3 * kBytes) {
                const Simd::Int h = Simd::load(table), low = Simd::shuffle8(low_bytes, h), high = Simd::shuffle8(high_bytes, h);
                const Simd::Int before[2] = {Simd::zip_low8(low, high), Simd::zip_high8(low, high)};
                EXL3_UNROLL
                for (int half = 0; half < 2; ++half) {
                    const Simd::Int miss = Simd::sub16(wanted, Simd::load(table + (1 + half) * kBytes));
                    const Simd::Int cost = Simd::add16(before[half], Simd::mul_rounded16(miss, miss));
                    best[half] = rank ? Simd::min_u16(best[half], cost) : cost;
                    EXL3_SETTLE(best[half]);
                }
            }
            EXL3_UNROLL
            for (int half = 0; half < 2; ++half) {
                costs[half][next_h] = Simd::min_u16(Simd::sub16(best[half], drop), limit);
                least = Simd::min_u16(least, costs[half][next_h]);
            }
        }
        for (int half = 0; half < 2; ++half) {
            Simd::Int halfway[16], rows[4];
            EXL3_UNROLL
            for (int i = 0; i < 4; ++i) zip_four(costs[half] + i, halfway + 4 * i);
            EXL3_UNROLL
            for (int i = 0; i < 4; ++i) {
                zip_four(halfway + i, rows);
                EXL3_UNROLL
                for (int j = 0; j < 4; ++j)
                    Simd::store_parts(to + j % 2 * kShortlistNodes + (16 * first + 8 * half + 2 * i + j / 2) * 16, 256, rows[j]);
            }
        }
    }
    return Simd::least_u16(least);
}

// For 5 bits and more, where 32 consecutive nodes share their predecessors.
template <int K>
float float_step(const float* from, float* to, const float* table, float target, float floor) {
    constexpr int kVectors = kFloatGroup / Simd::kLanes;
    const Simd::Float wanted = Simd::all(target), drop = Simd::all(floor), huge = Simd::all(1e30f);
    Simd::Float least = huge;
    for (int node = 0; node < kStates >> K; node += kFloatGroup) {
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

IntStep pick_int_step(int a, int b) {
    static constexpr IntStep steps[4][4] = {{int_step<1, 1>, int_step<1, 2>, nullptr, nullptr},
                                            {int_step<2, 1>, int_step<2, 2>, int_step<2, 3>, nullptr},
                                            {nullptr, int_step<3, 2>, int_step<3, 3>, int_step<3, 4>},
                                            {nullptr, nullptr, int_step<4, 3>, nullptr}};
    return steps[a - 1][b - 1];
}

FloatStep pick_float_step(int a, int) {
    static constexpr FloatStep steps[] = {float_step<5>, float_step<6>, float_step<7>, float_step<8>};
    return steps[a - 5];
}

}  // namespace
}  // namespace exl3::cpu
