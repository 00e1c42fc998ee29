#pragma once

#include <cstdint>
#include <functional>

namespace exl3::cpu {

// Calls task(index, worker) for every index below `count`, with worker < `threads`.
// Tasks must not throw.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t, int)>& task);

}  // namespace exl3::cpu
