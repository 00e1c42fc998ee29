// Tail-biting Viterbi search (see format.h). Steps store costs, not predecessors: the trace back
// repeats the comparisons along the winning path alone, which keeps them out of the inner loop.
#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <mutex>
#include <tuple>

#include "aligned.h"
#include "api.h"
#include "codebook.h"
#include "dispatch.h"
#include "threads.h"

namespace exl3::cpu {
namespace {

struct IntCosts {
    using Cost = uint16_t;
    using Value = int16_t;
    using Step = IntStep;
    static constexpr float kCostScale = kIntCostScale;
    static constexpr Cost kUnreachable = 0xFFFF;

    static Step step(const Kernels& kernels, int a, int b) { return kernels.int_step(a, b); }
    static Value value(float x) { return static_cast<Value>(std::lrint(x * kIntValueScale)); }
    static int slot(int state, int a, int b, int lanes) {
        const int h = state >> (16 - b), mid = state >> a & ((1 << (16 - a - b)) - 1), lo = state & ((1 << a) - 1);
        const int group = std::min(1 << a, kIntGroup), shorts = 2 * lanes;
        const int chunk = mid / shorts * ((1 << a) / group) + lo / group;
        return (((chunk << b) + h) * group + lo % group) * shorts + mid % shorts;
    }
};

struct FloatCosts {
    using Cost = float;
    using Value = float;
    using Step = FloatStep;
    static constexpr float kCostScale = 1.0f;
    static constexpr Cost kUnreachable = std::numeric_limits<float>::infinity();

    static Step step(const Kernels& kernels, int a, int b) { return kernels.float_step(a, b); }
    static Value value(float x) { return x; }
    static int slot(int state, int, int b, int) {
        const int h = state >> (16 - b), node = state & ((1 << (16 - b)) - 1);
        return (((node / kFloatGroup) << b) + h) * kFloatGroup + node % kFloatGroup;
    }
};

// The trace back reads all states that enter one node.
struct TraceOrder {
    using Value = float;

    static Value value(float x) { return x; }
    static int slot(int state, int, int b, int) { return (state << b & 0xFFFF) | state >> (16 - b); }
};

// The codebook in the order that a step, or the trace back, reads it.
template <class Order>
const typename Order::Value* ordered_table(Codebook codebook, int a, int b, int lanes) {
    static std::mutex mutex;
    static std::map<std::tuple<Codebook, int, int, int>, Aligned<typename Order::Value>> tables;
    const std::lock_guard<std::mutex> lock(mutex);
    const auto [entry, is_new] = tables.try_emplace({codebook, a, b, lanes}, kStates);
    auto* table = entry->second.data();
    const float* values = codebook_values(codebook);
    if (is_new)
        for (int state = 0; state < kStates; ++state) table[Order::slot(state, a, b, lanes)] = Order::value(values[state]);
    return table;
}

template <class Costs>
class Viterbi {
    using Cost = typename Costs::Cost;

public:
    Viterbi(const Kernels& kernels, int half_bits, Codebook codebook)
        : half_bits_(half_bits),
          nodes_(kStates >> half_bits / 2),
          values_(codebook_values(codebook)),
          history_(size_t{kTileWeights + 2} * nodes_) {
        for (int parity = 0; parity < 2; ++parity) {
            const int a = new_bits(half_bits, parity), b = new_bits(half_bits, parity + 1);
            steps_[parity] = Costs::step(kernels, a, b);
            tables_[parity] = ordered_table<Costs>(codebook, a, b, kernels.lanes);
            entering_[parity] = ordered_table<TraceOrder>(codebook, a, b, 0);
        }
    }

    void solve(const float* targets, float* values, uint16_t* states) {
        for (int i = 0; i < kTileWeights; ++i) targets_[i] = std::fmin(std::fmax(targets[i], -kTargetLimit), kTargetLimit);
        warm_up();
        advance();
        const int seam = trace(cheapest_end(), states, false);
        if (trace(seam, states, true) != seam) {
            std::fill_n(costs(0), nodes_, Costs::kUnreachable);
            costs(0)[seam] = 0;
            advance();
            trace(seam, states, false);
        }
        // States are derived from their new bits, so they form a ring even if costs saturated.
        unsigned state = states[kTileWeights - 1];
        for (int i = 0; i < kTileWeights; ++i) {
            const int bits = new_bits(half_bits_, i);
            state = (state << bits | (states[i] & ((1u << bits) - 1))) & 0xFFFF;
            states[i] = static_cast<uint16_t>(state);
            values[i] = values_[state];
        }
    }

private:
    // The cost of each node just before a position.
    Cost* costs(int position) const { return history_.data() + size_t(position) * nodes_; }

    Cost step(int position, const Cost* from, Cost* to, Cost floor) const {
        const int parity = position & 1;
        return static_cast<Cost>(steps_[parity](from, to, to + nodes_, tables_[parity], Costs::value(targets_[position]), floor));
    }

    void warm_up() {  // an even number of steps, so that it ends in costs(0)
        std::fill_n(costs(0), nodes_, Cost{0});
        Cost floor = 0;
        for (int i = kTileWeights - search_warmup(half_bits_); i < kTileWeights; ++i)
            floor = step(i, costs(i & 1), costs(~i & 1), floor);
    }

    void advance() {
        Cost floor = 0;
        for (int i = 0; i < kTileWeights; ++i) floor = step(i, costs(i), costs(i + 1), floor);
        least_at_end_ = floor;
    }

    int cheapest_end() const {
        const Cost* last = costs(kTileWeights);
        return static_cast<int>(std::find(last, last + nodes_, least_at_end_) - last);
    }

    // Follows the best path into `node` at the end, and returns its first node. If `states` holds
    // another path of the same pass, the two are equal from where they first meet.
    int trace(int node, uint16_t* states, bool may_merge) const {
        for (int i = kTileWeights - 1; i >= 0; --i) {
            const int a = new_bits(half_bits_, i), b = new_bits(half_bits_, i + 1);
            const Cost* before = costs(i) + (node >> a);
            const float* values = entering_[i & 1] + (node << b);
            float least = std::numeric_limits<float>::infinity();
            int best = 0;
            for (int h = 0; h < 1 << b; ++h) {
                const float miss = values[h] - targets_[i];
                const float cost = before[h << (16 - a - b)] + Costs::kCostScale * miss * miss;
                best = cost < least ? h : best;
                least = std::min(cost, least);
            }
            const int state = best << (16 - b) | node;
            if (may_merge && states[i] == state) break;
            states[i] = static_cast<uint16_t>(state);
            node = state >> a;
        }
        return states[0] >> new_bits(half_bits_, 0);
    }

    int half_bits_;
    int nodes_;
    const float* values_;
    Aligned<Cost> history_;
    typename Costs::Step steps_[2];
    const typename Costs::Value* tables_[2];
    const float* entering_[2];
    Cost least_at_end_{};
    float targets_[kTileWeights];
};

template <class Costs>
void search_with(const Kernels& kernels, const float* targets, float* values, uint16_t* states, int64_t tiles,
                 int half_bits, Codebook codebook, int threads) {
    std::vector<Viterbi<Costs>> workers;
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
    const bool integer = kernels.int_step(new_bits(half_bits, 0), new_bits(half_bits, 1)) != nullptr;
    (integer ? search_with<IntCosts> : search_with<FloatCosts>)(kernels, targets, values, states, tiles, half_bits,
                                                                codebook, threads);
}

}  // namespace exl3::cpu
