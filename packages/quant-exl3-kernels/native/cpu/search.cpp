// Tail-biting Viterbi search (see format.h). Steps store costs, not predecessors: the trace back
// repeats the comparisons along the winning path alone, which keeps them out of the inner loop.
#include "api.h"
#include "dispatch.h"
#include "steppers.h"
#include "threads.h"

namespace exl3::cpu {
namespace {

// The values of the states that enter each node, side by side.
const float* entering_values(Codebook codebook, int b) {
    return kept_table<float>({codebook, 0, b, 0}, kStates, [b](float* table, const float* values) {
        for (int state = 0; state < kStates; ++state) table[(state << b & 0xFFFF) | state >> (16 - b)] = values[state];
    });
}

template <class Stepper>
class Viterbi {
    using Cost = typename Stepper::Cost;

public:
    Viterbi(const Kernels& kernels, int half_bits, Codebook codebook)
        : half_bits_(half_bits),
          nodes_(kStates >> bits(0)),
          values_(codebook_values(codebook)),
          entering_{entering_values(codebook, bits(1)), entering_values(codebook, bits(0))},
          steps_{{kernels, codebook, bits(0), bits(1)}, {kernels, codebook, bits(1), bits(0)}},
          history_(size_t{kTileWeights + 1} * nodes_) {}

    void solve(const float* targets, float* values, uint16_t* states) {
        for (int i = 0; i < kTileWeights; ++i) targets_[i] = std::fmin(std::fmax(targets[i], -kTargetLimit), kTargetLimit);
        warm_up();
        const Cost least = advance();
        int cheapest = 0;
        while (cheapest < nodes_ - 1 && Stepper::get(costs(kTileWeights), cheapest) != least) ++cheapest;
        const int seam = trace(cheapest, states, false);
        if (trace(seam, states, true) != seam) {
            for (int node = 0; node < nodes_; ++node) Stepper::set(costs(0), node, node == seam ? 0 : Stepper::kUnreachable);
            advance();
            trace(seam, states, false);
        }
        // States are derived from their new bits, so they form a ring even if costs hit their limit.
        unsigned state = states[kTileWeights - 1];
        for (int i = 0; i < kTileWeights; ++i) {
            state = (state << bits(i) | (states[i] & ((1u << bits(i)) - 1))) & 0xFFFF;
            states[i] = static_cast<uint16_t>(state);
            values[i] = values_[state];
        }
    }

private:
    int bits(int position) const { return new_bits(half_bits_, position); }

    // The cost of each node just before a position.
    Cost* costs(int position) const { return history_.data() + size_t(position) * nodes_; }

    void warm_up() {  // an even number of steps, so that it ends in costs(0)
        std::fill_n(costs(0), nodes_, Cost{0});
        Cost floor = 0;
        for (int i = kTileWeights - search_warmup(half_bits_); i < kTileWeights; ++i)
            floor = steps_[i & 1](costs(i & 1), costs(~i & 1), targets_[i], floor);
    }

    // Returns the least cost at the end.
    Cost advance() {
        Cost floor = 0;
        for (int i = 0; i < kTileWeights; ++i) floor = steps_[i & 1](costs(i), costs(i + 1), targets_[i], floor);
        return floor;
    }

    // Follows the best path into `node` at the end, and returns its first node. If `states` holds
    // another path of the same pass, the two are equal from where they first meet.
    int trace(int node, uint16_t* states, bool may_merge) const {
        for (int i = kTileWeights - 1; i >= 0; --i) {
            const int a = bits(i), b = bits(i + 1);
            const float* values = entering_[i & 1] + (node << b);
            float least = std::numeric_limits<float>::infinity();
            int best = node;
            for (int h = 0; h < 1 << b; ++h) {
                const int state = h << (16 - b) | node;
                const float miss = values[h] - targets_[i];
                const float cost = Stepper::get(costs(i), state >> a) + Stepper::kCostScale * miss * miss;
                best = cost < least ? state : best;
                least = std::min(cost, least);
            }
            if (may_merge && states[i] == best) break;
            states[i] = static_cast<uint16_t>(best);
            node = best >> a;
        }
        return states[0] >> bits(0);
    }

    int half_bits_;
    int nodes_;
    const float* values_;
    const float* entering_[2];  // for even and odd positions
    Stepper steps_[2];
    Aligned<Cost> history_;
    float targets_[kTileWeights];
};

template <class Stepper>
void search_with(const Kernels& kernels, const float* targets, float* values, uint16_t* states, int64_t tiles,
                 int half_bits, Codebook codebook, int threads) {
    std::vector<Viterbi<Stepper>> workers;
    for (int i = 0; i < threads; ++i) workers.emplace_back(kernels, half_bits, codebook);
    parallel_for(tiles, threads, [&](int64_t tile, int worker) {
        const int64_t offset = tile * kTileWeights;
        workers[worker].solve(targets + offset, values + offset, states + offset);
    });
}

}  // namespace

void search(const float* targets, float* values, uint16_t* states, int64_t tiles, int half_bits, Codebook codebook,
            const std::string& isa, int threads) {
    const Kernels& kernels = kernels_for(isa);
    auto* run = search_with<FloatStepper>;
    if (half_bits < 8 && kernels.int_step) run = search_with<IntStepper>;
    if (half_bits == 8 && kernels.shortlist_step) run = search_with<ShortlistStepper>;
    run(kernels, targets, values, states, tiles, half_bits, codebook, threads);
}

}  // namespace exl3::cpu
