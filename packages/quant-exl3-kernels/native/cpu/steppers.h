// The three ways to take a Viterbi step, each with its own cost type and its own order of the
// codebook. A stepper also knows where a node's cost lies in a row of costs.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "aligned.h"
#include "codebook.h"
#include "kernels.h"

namespace exl3::cpu {

using TableKey = std::tuple<Codebook, int, int, int>;

// A table that is filled on first use and kept. Each call site has its own set.
template <class T, class Fill>
const T* kept_table(const TableKey& key, size_t count, const Fill& fill) {
    static std::mutex mutex;
    static std::map<TableKey, Aligned<T>> tables;
    const std::lock_guard<std::mutex> lock(mutex);
    auto entry = tables.find(key);
    if (entry == tables.end()) {
        Aligned<T> table(count);
        fill(table.data(), codebook_values(std::get<Codebook>(key)));
        entry = tables.emplace(key, std::move(table)).first;
    }
    return entry->second.data();
}

template <class T>
struct NodeOrder {
    using Cost = T;
    static Cost get(const Cost* row, int node) { return row[node]; }
    static void set(Cost* row, int node, Cost cost) { row[node] = cost; }
};

struct IntScale {
    static constexpr float kCostScale = kIntCostScale;
    static constexpr uint16_t kUnreachable = kIntCostLimit;
    static int16_t fixed(float value) { return static_cast<int16_t>(std::lrint(value * kIntValueScale)); }
};

class FloatStepper : public NodeOrder<float> {
public:
    static constexpr float kCostScale = 1.0f;
    static constexpr float kUnreachable = std::numeric_limits<float>::infinity();

    FloatStepper(const Kernels& kernels, Codebook codebook, int a, int b) : step_(kernels.float_step(a, b)) {
        table_ = kept_table<float>({codebook, 0, b, 0}, kStates, [b](float* table, const float* values) {
            for (int state = 0; state < kStates; ++state) {
                const int h = state >> (16 - b), node = state & ((1 << (16 - b)) - 1);
                table[(((node / kFloatGroup) << b) + h) * kFloatGroup + node % kFloatGroup] = values[state];
            }
        });
    }

    Cost operator()(const Cost* from, Cost* to, float target, Cost floor) const { return step_(from, to, table_, target, floor); }

private:
    FloatStep step_;
    const float* table_;
};

class IntStepper : public NodeOrder<uint16_t>, public IntScale {
public:
    IntStepper(const Kernels& kernels, Codebook codebook, int a, int b) : step_(kernels.int_step(a, b)) {
        const int group = std::min(1 << a, kIntGroup), shorts = 2 * kernels.lanes;
        table_ = kept_table<int16_t>({codebook, a, b, shorts}, kStates, [=](int16_t* table, const float* values) {
            for (int state = 0; state < kStates; ++state) {
                const int h = state >> (16 - b), mid = state >> a & ((1 << (16 - a - b)) - 1), lo = state & ((1 << a) - 1);
                const int chunk = mid / shorts * ((1 << a) / group) + lo / group;
                table[(((chunk << b) + h) * group + lo % group) * shorts + mid % shorts] = fixed(values[state]);
            }
        });
    }

    Cost operator()(const Cost* from, Cost* to, float target, Cost floor) const {
        return static_cast<Cost>(step_(from, to, table_, fixed(target), floor));
    }

private:
    IntStep step_;
    const int16_t* table_;
};

class ShortlistStepper : public IntScale {
public:
    using Cost = uint16_t;

    static Cost get(const Cost* row, int node) {
        const uint8_t* low = reinterpret_cast<const uint8_t*>(row) + slot(node);
        return static_cast<Cost>(low[0] | low[kShortlistNodes] << 8);
    }
    static void set(Cost* row, int node, Cost cost) {
        uint8_t* low = reinterpret_cast<uint8_t*>(row) + slot(node);
        low[0] = cost & 255, low[kShortlistNodes] = cost >> 8;
    }

    ShortlistStepper(const Kernels& kernels, Codebook codebook, int, int) : step_(kernels.shortlist_step) {
        // Every bucket holds an equal share of the codebook's values.
        edges_ = kept_table<float>({codebook, 0, 0, 0}, kBuckets + 1, [](float* edges, const float* values) {
            std::vector<float> sorted(values, values + kStates);
            std::sort(sorted.begin(), sorted.end());
            for (int bucket = 1; bucket < kBuckets; ++bucket) edges[bucket] = sorted[bucket * kStates / kBuckets];
            edges[0] = -100, edges[kBuckets] = 100;
        });
        const int parts = kernels.lanes / 4;
        table_ = kept_table<uint8_t>({codebook, 0, 0, parts}, kBuckets * kShortlistBytes, [&](uint8_t* table, const float* values) {
            for (int bucket = 0; bucket < kBuckets; ++bucket)
                for (int node = 0; node < kShortlistNodes; ++node)
                    list_nearest(values, node, edges_[bucket], edges_[bucket + 1], parts, table + bucket * kShortlistBytes);
        });
    }

    Cost operator()(const Cost* from, Cost* to, float target, Cost floor) const {
        const auto bucket = std::upper_bound(edges_, edges_ + kBuckets, target) - edges_ - 1;
        return static_cast<Cost>(step_(reinterpret_cast<const uint8_t*>(from), reinterpret_cast<uint8_t*>(to),
                                       table_ + bucket * kShortlistBytes, fixed(target), floor));
    }

private:
    static int slot(int node) { return node % 256 * 16 + node / 256; }

    static void list_nearest(const float* values, int node, float low, float high, int parts, uint8_t* table) {
        std::pair<float, int> by_distance[16];
        for (int h = 0; h < 16; ++h) by_distance[h] = {std::max(low - values[h << 12 | node], values[h << 12 | node] - high), h};
        std::sort(by_distance, by_distance + 16);
        const int mid = node / 16, lo = node % 16, bytes = 16 * parts;
        uint8_t* entry = table + (mid % 16 / parts * 16 + mid / 16) * kShortlist * 3 * bytes + mid % parts * 16;
        for (int rank = 0; rank < kShortlist; ++rank, entry += 3 * bytes) {
            const int h = by_distance[rank].second;
            const int16_t value = fixed(values[h << 12 | node]);
            entry[lo] = static_cast<uint8_t>(h);
            std::memcpy(entry + (1 + lo / 8) * bytes + lo % 8 * sizeof value, &value, sizeof value);
        }
    }

    ShortlistStep step_;
    const float* edges_;
    const uint8_t* table_;
};

}  // namespace exl3::cpu
