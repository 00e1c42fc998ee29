#include "driver.h"

#include <stdexcept>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace bridge {
namespace {

Driver open_driver() {
#ifdef _WIN32
    const auto library = LoadLibraryA("nvcuda.dll");
    const auto symbol = GetProcAddress;
#else
    const auto library = dlopen("libcuda.so.1", RTLD_NOW);
    const auto symbol = dlsym;
#endif
    if (!library) throw std::runtime_error("NVIDIA's driver is not installed");
    const auto find = [&](auto& function, const char* name) {
        function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(symbol(library, name));
        if (!function) throw std::runtime_error(std::string("NVIDIA's driver lacks ") + name + "; upgrade it");
    };
    Driver found{};
    find(found.init, "cuInit");
    find(found.version, "cuDriverGetVersion");
    find(found.error_text, "cuGetErrorString");
    find(found.device, "cuDeviceGet");
    find(found.retain_context, "cuDevicePrimaryCtxRetain");
    find(found.current_context, "cuCtxGetCurrent");
    find(found.push_context, "cuCtxPushCurrent_v2");
    find(found.pop_context, "cuCtxPopCurrent_v2");
    find(found.load_module, "cuModuleLoadData");
    find(found.unload_module, "cuModuleUnload");
    find(found.function, "cuModuleGetFunction");
    find(found.set_attribute, "cuFuncSetAttribute");
    find(found.launch, "cuLaunchKernel");
    return found;
}

}  // namespace

const Driver& driver() {
    static const Driver opened = open_driver();
    return opened;
}

void check(int result, const char* doing) {
    if (result == 0) return;
    const char* text = nullptr;
    driver().error_text(result, &text);
    throw std::runtime_error(std::string(doing) + " failed with CUDA error " + std::to_string(result) + ": " +
                             (text ? text : "unknown"));
}

Inside::Inside(Handle context) {
    Handle current = nullptr;
    check(driver().current_context(&current), "finding the current GPU");
    if (current == context) return;
    check(driver().push_context(context), "selecting the GPU");
    pushed_ = true;
}

Inside::~Inside() {
    Handle ours = nullptr;
    if (pushed_) driver().pop_context(&ours);
}

}  // namespace bridge
