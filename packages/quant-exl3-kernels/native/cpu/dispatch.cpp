// Chooses among the instruction sets at run time.
#include "dispatch.h"

#include <stdexcept>

#include "api.h"

#if defined(EXL3_X86) && defined(_MSC_VER)
#include <immintrin.h>
#include <intrin.h>
#endif

namespace exl3::cpu {
namespace {

std::vector<const Kernels*> detect() {
    std::vector<const Kernels*> found;
#ifdef EXL3_X86
#ifdef _MSC_VER
    int basic[4], extended[4];
    __cpuid(basic, 1);
    __cpuidex(extended, 7, 0);
    const auto saved = basic[2] >> 27 & 1 ? _xgetbv(0) : 0;  // the registers that the OS preserves
    const bool avx2 = (saved & 0x06) == 0x06 && (basic[2] >> 12 & 1) && (extended[1] >> 5 & 1);
    const bool avx512 = (saved & 0xE6) == 0xE6 && (extended[1] >> 16 & 1) && (extended[1] >> 30 & 1);
#else
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
#endif
    if (avx2 && avx512) found.push_back(&kAvx512);
    if (avx2) found.push_back(&kAvx2);
#endif
    found.push_back(&kPortable);
    return found;
}

const std::vector<const Kernels*>& usable() {
    static const auto found = detect();
    return found;
}

}  // namespace

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable()) names.emplace_back(kernels->name);
    return names;
}

const Kernels& kernels_for(const std::string& isa) {
    for (const Kernels* kernels : usable())
        if (isa == kernels->name) return *kernels;
    throw std::invalid_argument("this processor cannot run the instruction set '" + isa + "'");
}

}  // namespace exl3::cpu
