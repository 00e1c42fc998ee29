// The few functions of NVIDIA's driver that launching needs. They are looked up at run time, so that this module
// builds without the CUDA toolkit and imports without a GPU.
#pragma once

#include <string>

namespace bridge {

using Handle = void*;  // a context, a module, a function or a stream

struct Driver {
    int (*init)(unsigned flags);
    int (*version)(int* version);
    int (*error_text)(int error, const char** text);
    int (*device)(int* device, int index);
    int (*retain_context)(Handle* context, int device);
    int (*current_context)(Handle* context);
    int (*push_context)(Handle context);
    int (*pop_context)(Handle* context);
    int (*load_module)(Handle* module, const void* image);
    int (*unload_module)(Handle module);
    int (*function)(Handle* function, Handle module, const char* name);
    int (*set_attribute)(Handle function, int attribute, int value);
    int (*launch)(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                  unsigned block_y, unsigned block_z, unsigned shared_bytes, Handle stream, void** arguments,
                  void** extra);
};

constexpr int kMostDynamicSharedBytes = 8;  // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

// Throws if there is no driver.
const Driver& driver();

// Throws unless the driver's result is success.
void check(int result, const char* doing);

// Makes a context current while it lives. A new thread has none, and another may belong to another GPU.
class Inside {
public:
    explicit Inside(Handle context);
    ~Inside();
    Inside(const Inside&) = delete;
    Inside& operator=(const Inside&) = delete;

private:
    bool pushed_ = false;
};

}  // namespace bridge
