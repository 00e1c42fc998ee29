// Borrows the OpenMP workers that torch has already started. They spin for a while after each of
// its operators, so a pool of our own would compete with them for the same cores.
#include "threads.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#ifndef _WIN32
#include <dlfcn.h>
#endif

namespace exl3::cpu {
namespace {

// GNU's entry point, which LLVM's and Intel's runtimes export as well.
using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

OpenMpParallel find_openmp() {
#ifdef _WIN32
    return nullptr;
#else
    return reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
#endif
}

struct Job {
    const std::function<void(int64_t, int)>& task;
    int64_t count;
    std::atomic<int64_t> next{0};
    std::atomic<int> workers{0};
};

void work(void* data) {
    Job& job = *static_cast<Job*>(data);
    const int worker = job.workers++;
    for (int64_t index = job.next++; index < job.count; index = job.next++) job.task(index, worker);
}

}  // namespace

void parallel_for(int64_t count, int threads, const std::function<void(int64_t, int)>& task) {
    static const OpenMpParallel openmp = find_openmp();
    Job job{task, count};
    if (threads <= 1 || count <= 1) return work(&job);
    // Always the whole team: a change of size makes the runtime stop and restart threads.
    if (openmp) return openmp(work, &job, threads, 0);
    std::vector<std::thread> helpers;
    for (int64_t i = 1; i < std::min<int64_t>(threads, count); ++i) helpers.emplace_back(work, &job);
    work(&job);
    for (auto& helper : helpers) helper.join();
}

}  // namespace exl3::cpu
