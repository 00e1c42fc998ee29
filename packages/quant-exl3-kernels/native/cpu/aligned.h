#pragma once

#include <cstddef>
#include <memory>

namespace exl3::cpu {

// Uninitialised storage that starts on a cache line.
template <class T>
class Aligned {
public:
    explicit Aligned(size_t count) : lines_(new Line[(count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line)]) {}
    T* data() const { return reinterpret_cast<T*>(lines_.get()); }

private:
    struct alignas(64) Line {
        unsigned char bytes[64];
    };
    std::unique_ptr<Line[]> lines_;
};

}  // namespace exl3::cpu
