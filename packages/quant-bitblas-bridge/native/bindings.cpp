// Loads one compiled kernel and launches it. It takes addresses and sizes; the Python layer checks the tensors.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <vector>

#include "driver.h"

namespace bridge {
namespace {

enum Slot { kInput, kWeight, kScales, kZeros, kBias, kOutput, kRows };
using Addresses = std::array<uint64_t, kRows>;

Slot slot_of(const std::string& argument) {
    static const std::pair<const char*, Slot> kNames[] = {{"A", kInput},     {"B", kWeight},     {"Scale", kScales},
                                                          {"Zeros", kZeros}, {"Qzeros", kZeros}, {"Bias", kBias},
                                                          {"C", kOutput},    {"m", kRows}};
    for (const auto& [name, slot] : kNames)
        if (argument == name) return slot;
    throw std::invalid_argument("the kernel has an unknown argument, " + argument);
}

class Kernel {
public:
    Kernel(int index, const std::string& image, const std::string& name, const std::vector<std::string>& arguments,
           std::array<unsigned, 3> threads, unsigned blocks, unsigned block_rows, int shared_bytes,
           std::array<unsigned, 2> row_bytes)
        : threads_(threads), blocks_(blocks), block_rows_(block_rows), shared_(shared_bytes), row_bytes_(row_bytes) {
        if (arguments.size() > kRows + 1) throw std::invalid_argument("the kernel has too many arguments");
        for (const auto& argument : arguments) slots_.push_back(slot_of(argument));
        const int64_t widest = std::max(row_bytes[0], row_bytes[1]);
        if (!block_rows || !widest || widest * block_rows > INT32_MAX || shared_bytes < 0)
            throw std::invalid_argument("the kernel's sizes are out of range");
        // A grid has at most 65,535 blocks of rows, and the kernels index with 32 bits.
        most_rows_ = std::min<int64_t>(65535, INT32_MAX / (widest * block_rows)) * block_rows;

        int device = 0;
        check(driver().init(0), "starting NVIDIA's driver");
        check(driver().device(&device, index), "finding the GPU");
        check(driver().retain_context(&context_, device), "opening the GPU");  // torch's, which is never closed
        const Inside inside(context_);
        Handle module = nullptr;
        check(driver().load_module(&module, image.c_str()), "loading the operator");
        module_.reset(module);
        check(driver().function(&function_, module, name.c_str()), "finding the operator's kernel");
        check(driver().set_attribute(function_, kMostDynamicSharedBytes, shared_bytes), "reserving shared memory");
    }

    void launch(Addresses addresses, int64_t rows, uintptr_t stream) const {
        if (rows < 0) throw std::invalid_argument("the number of rows is negative");
        if (rows == 0) return;
        int count = 0;
        std::array<void*, kRows + 1> arguments{};
        for (size_t i = 0; i < slots_.size(); ++i) {
            const Slot slot = slots_[i];
            if (slot != kRows && (addresses[slot] == 0 || addresses[slot] % 16))
                throw std::invalid_argument("a tensor is missing, or is not aligned to 16 bytes");
            arguments[i] = slot == kRows ? static_cast<void*>(&count) : &addresses[slot];
        }
        const Inside inside(context_);
        for (; rows > 0; rows -= count) {
            count = static_cast<int>(std::min(rows, most_rows_));
            check(driver().launch(function_, blocks_, (count + block_rows_ - 1) / block_rows_, 1, threads_[0],
                                  threads_[1], threads_[2], shared_, reinterpret_cast<Handle>(stream), arguments.data(),
                                  nullptr),
                  "launching the operator");
            addresses[kInput] += static_cast<uint64_t>(count) * row_bytes_[0];
            addresses[kOutput] += static_cast<uint64_t>(count) * row_bytes_[1];
        }
    }

private:
    struct Unload {
        void operator()(Handle module) const { driver().unload_module(module); }
    };

    std::array<unsigned, 3> threads_;
    unsigned blocks_, block_rows_, shared_;
    std::array<unsigned, 2> row_bytes_;  // of the input and the output
    int64_t most_rows_ = 0;
    std::vector<Slot> slots_;
    Handle context_ = nullptr, function_ = nullptr;
    std::unique_ptr<void, Unload> module_;
};

int driver_version() {
    int version = 0;
    check(driver().version(&version), "asking the driver's version");
    return version;
}

}  // namespace
}  // namespace bridge

PYBIND11_MODULE(_native, m) {
    using bridge::Kernel;
    using std::array, std::string, std::vector;
    m.def("driver_version", &bridge::driver_version);
    pybind11::class_<Kernel>(m, "Kernel", pybind11::module_local())
        .def(pybind11::init<int, const string&, const string&, const vector<string>&, array<unsigned, 3>, unsigned,
                            unsigned, int, array<unsigned, 2>>())
        .def("launch", &Kernel::launch);
}
