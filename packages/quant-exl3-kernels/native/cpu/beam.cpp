// A pruned search: only the cheapest few paths go on at each position.
//
// A path must close into a ring (see format.h). So the search goes on past the tile's end, over its first positions
// again, and there tries to splice each path into the one that it took the first time.
#include <algorithm>
#include <cmath>
#include <limits>

#if defined(EXL3_X86)
#include <immintrin.h>
#endif
#if defined(_MSC_VER)
#include <intrin.h>
#endif

#include "api.h"
#include "codebook.h"
#include "threads.h"

namespace exl3::cpu {
namespace {

constexpr int kOverlap = 40;  // positions that are searched twice
constexpr int kSteps = kTileWeights + kOverlap;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A bit for each of 64 costs.
uint64_t under(const float* costs, float bound) {
    uint64_t bits = 0;
#if defined(EXL3_X86)
    for (int i = 0; i < 64; i += 4) bits |= uint64_t(_mm_movemask_ps(_mm_cmplt_ps(_mm_loadu_ps(costs + i), _mm_set1_ps(bound)))) << i;
#else
    for (int i = 0; i < 64; ++i) bits |= uint64_t{costs[i] < bound} << i;
#endif
    return bits;
}

int lowest_bit(uint64_t bits) {
#if defined(_MSC_VER)
    unsigned long bit;
    _BitScanForward64(&bit, bits);
    return static_cast<int>(bit);
#else
    return __builtin_ctzll(bits);
#endif
}

class Beam {
public:
    Beam(int half_bits, Codebook codebook, int width)
        : half_bits_(half_bits),
          width_(width),
          values_(codebook_values(codebook)),
          links_(size_t{kSteps} * width),
          costs_(size_t{kSteps} * width),
          candidates_((size_t(width) << bits(1)) + 64) {}

    void solve(const float* targets, float* values, uint16_t* states) {
        for (int i = 0; i < kTileWeights; ++i) targets_[i] = std::fmin(std::fmax(targets[i], -kTargetLimit), kTargetLimit);
        for (int path = 0; path < width_; ++path) links_[path] = {static_cast<uint16_t>(path * 40503u), 0}, costs_[path] = 0;
        counts_[0] = width_, floors_[0] = 0, reach_ = 0.1f;
        for (int i = 1; i < kTileWeights; ++i) step(i);

        // Far back, the paths have merged. The rest is held to the cheapest one's start.
        int path = static_cast<int>(std::min_element(costs(kLast), costs(kLast) + counts_[kLast]) - costs(kLast));
        for (int i = kLast; i >= 0; path = links(i--)[path].parent)
            states[i] = links(i)[path].state, first_costs_[i] = floors_[i] + costs(i)[path];
        for (int i = kTileWeights; i < kSteps; ++i) step(i);
        splice(states);
        unsigned state = states[kLast];
        for (int i = 0; i < kTileWeights; ++i) {
            states[i] = static_cast<uint16_t>(state = follow(state, states[i], i));
            values[i] = values_[state];
        }
    }

private:
    struct Link {
        uint16_t state, parent;
    };
    static constexpr int kLast = kTileWeights - 1;

    int bits(int position) const { return new_bits(half_bits_, position); }
    Link* links(int i) { return links_.data() + size_t(i) * width_; }
    float* costs(int i) { return costs_.data() + size_t(i) * width_; }  // above floors_[i]

    // The state after `before`, with the new bits of `own`.
    unsigned follow(unsigned before, unsigned own, int i) const {
        return (before << bits(i) | (own & ((1u << bits(i)) - 1))) & 0xFFFF;
    }

    template <int kChildren>
    void expand(int i) {
        const float target = targets_[i % kTileWeights];
        for (int path = 0; path < counts_[i - 1]; ++path) {
            const float* values = values_ + (links(i - 1)[path].state * kChildren & 0xFFFF);
            const float before = costs(i - 1)[path];
            float own[kChildren];
            for (int child = 0; child < kChildren; ++child) own[child] = before + (values[child] - target) * (values[child] - target);
            std::copy_n(own, kChildren, candidates_.data() + path * kChildren);
        }
    }

    void step(int i) {
        static constexpr void (Beam::*kExpand[])(int) = {&Beam::expand<2>,  &Beam::expand<4>,  &Beam::expand<8>,   &Beam::expand<16>,
                                                         &Beam::expand<32>, &Beam::expand<64>, &Beam::expand<128>, &Beam::expand<256>};
        const int b = bits(i), total = counts_[i - 1] << b;
        (this->*kExpand[b - 1])(i);
        const int padded = (total + 63) / 64 * 64;
        std::fill(candidates_.begin() + total, candidates_.begin() + padded, kInfinity);
        const float* const candidates = candidates_.data();
        const float bound = total <= width_ ? kInfinity : bound_for(candidates, padded);

        const Link* const before = links(i - 1);
        Link* const after = links(i);
        float* const own = costs(i);
        float least = kInfinity;
        int count = 0;
        for (int first = 0; first < padded; first += 64)
            for (uint64_t left = under(candidates + first, bound); left && count < width_; left &= left - 1) {
                const int c = first + lowest_bit(left), parent = c >> b;
                after[count] = {static_cast<uint16_t>(before[parent].state << b | (c & ((1 << b) - 1))), static_cast<uint16_t>(parent)};
                least = std::min(least, own[count++] = candidates[c]);
            }
        for (int path = 0; path < count; ++path) own[path] -= least;
        counts_[i] = count, floors_[i] = floors_[i - 1] + least;
        if (bound < kInfinity) reach_ = 0.5f * (reach_ + bound);
    }

    // A cost under which nearly a full beam lies. Their number grows about as its square.
    float bound_for(const float* candidates, int total) const {
        float low = 0, high = kInfinity, bound = reach_;
        for (int attempt = 0; attempt < 40; ++attempt) {
            int count = 0;
            for (int c = 0; c < total; ++c) count += candidates[c] < bound;
            if (count <= width_ && 4 * count >= 3 * width_) return bound;
            (count > width_ ? high : low) = bound;
            bound *= std::sqrt(0.88f * width_ / (count + 0.25f));
            if (!(low < bound && bound < high)) bound = 0.5f * (low + high);
        }
        return high;  // they tie
    }

    // `states` is the first round's path. The second round replaces it up to where they are best joined.
    void splice(uint16_t* states) {
        float least = kInfinity;
        int best_step = kLast, best_path = 0;
        for (int i = kLast; i < kSteps; ++i) {
            const int next = i + 1 - kTileWeights;
            int joined = next;  // the first state that holds none of the second round's bits
            for (int filled = bits(next); filled < 16; filled += bits(joined)) ++joined;
            for (int path = 0; path < counts_[i]; ++path) {
                float cost = floors_[i] + costs(i)[path] - first_costs_[joined - 1];
                unsigned state = links(i)[path].state;
                for (int j = next; j < joined && cost < least; ++j) {
                    const float miss = values_[state = follow(state, states[j], j)] - targets_[j];
                    cost += miss * miss;
                }
                if (cost < least) least = cost, best_step = i, best_path = path;
            }
        }
        for (int i = best_step; i >= 2 * kOverlap; best_path = links(i--)[best_path].parent)
            states[i % kTileWeights] = links(i)[best_path].state;
    }

    int half_bits_, width_;
    const float* values_;
    std::vector<Link> links_;
    std::vector<float> costs_, candidates_;
    int counts_[kSteps];
    float floors_[kSteps], first_costs_[kTileWeights], targets_[kTileWeights], reach_;
};

}  // namespace

void search_pruned(const float* targets, float* values, uint16_t* states, int64_t tiles, int half_bits,
                   Codebook codebook, int width, int threads) {
    std::vector<Beam> workers(threads, Beam(half_bits, codebook, width));
    parallel_for(tiles, threads, [&](int64_t tile, int worker) {
        const int64_t offset = tile * kTileWeights;
        workers[worker].solve(targets + offset, values + offset, states + offset);
    });
}

}  // namespace exl3::cpu
