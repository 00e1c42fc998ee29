// What the streaming kernels share.
#pragma once

#include "expand.cuh"

namespace machete {

// Walks a warp's items in the order in which they are used, and copies each into the ring.
template <typename V, typename S>
struct Fetcher {
    int first, end, tile, chunk;

    __device__ __forceinline__ void fetch(const Matrix& w, uint32_t slot, int warp, int lane) {
        if (first < end) {
            const uint32_t own = tile,
                           number = (own / kStripTiles * w.chunks + chunk) * kStripTiles + own % kStripTiles;
            const char* from =
                w.items + static_cast<uint64_t>(number) * static_cast<uint32_t>(w.item_bytes) + 16 * lane;
#pragma unroll
            for (int done = 0; done < V::kCodeBytes; done += 512) copy_async(slot + 16 * lane + done, from + done);
            if (V::kCodeBytes + 16 * lane < w.item_bytes)
                copy_async(slot + 16 * lane + V::kCodeBytes, from + V::kCodeBytes);
            if (++tile == min(first + S::kPassTiles, end)) {
                if ((chunk += S::kWarps) >= w.chunks) chunk = warp, first += S::kPassTiles;
                tile = first;
            }
        }
        commit_copies();
    }
};

}  // namespace machete
