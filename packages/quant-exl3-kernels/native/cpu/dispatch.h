#pragma once

#include <string>

#include "kernels.h"

namespace exl3::cpu {

// Throws if this processor cannot run the named instruction set.
const Kernels& kernels_for(const std::string& isa);

}  // namespace exl3::cpu
