// Partial sums on their way from one thread block to another, without fences, atomics or cleared memory.
//
// A letter is one 16-byte store: 8 bytes of sums, and a random stamp that only this launch knows. The receiver
// reads until it sees the stamp, as in NCCL's low-latency protocol, and then erases it for a graph's next replay.
// Letters go only to blocks with higher numbers, which start later, so a receiver never holds up its senders.
#pragma once

#include <random>

#include "warp.cuh"

namespace exl3::cuda {

struct alignas(16) Letter {
    uint64_t sums, stamp;
};

inline uint64_t new_stamp() {
    thread_local std::mt19937_64 generator(std::random_device{}());
    return generator() | 1;
}

__device__ __forceinline__ void post(Letter* to, uint2 sums, uint64_t stamp) {
    asm volatile(
        "{ .reg .b64 sums; .reg .b128 all; mov.b64 sums, {%1, %2}; mov.b128 all, {sums, %3};"
        "st.relaxed.gpu.global.b128 [%0], all; }" ::"l"(to),
        "r"(sums.x), "r"(sums.y), "l"(stamp));
}

// Waits for the first `count` letters at `place(i)`, and gives each to `use(i, sums)` in order.
template <int kMost, typename PlaceOf, typename Use>
__device__ __forceinline__ void collect(int count, uint64_t stamp, PlaceOf place, Use use) {
    Letter letters[kMost];
    for (bool complete = false; !complete;) {
#pragma unroll
        for (int i = 0; i < kMost; ++i) {
            letters[i] = {0, stamp};
            if (i < count)
                asm volatile("{ .reg .b128 all; ld.relaxed.gpu.global.b128 all, [%2]; mov.b128 {%0, %1}, all; }"
                             : "=l"(letters[i].sums), "=l"(letters[i].stamp)
                             : "l"(place(i)));
        }
        complete = true;
#pragma unroll
        for (const Letter& letter : letters) complete &= letter.stamp == stamp;
    }
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
        if (i < count) post(place(i), {}, 0);
        use(i, uint2{static_cast<uint32_t>(letters[i].sums), static_cast<uint32_t>(letters[i].sums >> 32)});
    }
}

}  // namespace exl3::cuda
