// Takes addresses and sizes. The Python layer has checked the tensors that they come from.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include "api.h"

namespace {

using Address = uintptr_t;
using Form = std::array<int, 6>;          // inputs, outputs, bits, groups in a chunk, zero, bfloat16 scales
using Grouping = std::array<int64_t, 4>;  // the address of the choices, groups, experts, x's stride

template <typename T = void>
T* at(Address address) {
    return reinterpret_cast<T*>(address);
}

[[maybe_unused]] machete::Matrix matrix(Address items, Address bias, const Form& form) {
    const auto [inputs, outputs, bits, groups, zero, bfloat] = form;
    const int item_bytes = machete::kTile * (machete::kChunk * bits / 8 + groups * (zero < 0 ? 4 : 2));
    const int chunks = (inputs + machete::kChunk - 1) / machete::kChunk;
    return {at<char>(items), at<float>(bias), inputs, outputs, bits, groups, zero, bfloat != 0, chunks, item_bytes};
}

}  // namespace

NB_MODULE(_native, m) {
#ifndef MACHETE_ARCHITECTURES
    m.attr("architectures") = "";
#else
    m.attr("architectures") = MACHETE_ARCHITECTURES;
    m.def("unavailable_reason", &machete::unavailable_reason);
    m.def("gather", [](Address from, int64_t row_stride, int64_t step, Address order, int inputs, Address to, int rows,
                       int width, const std::array<int, 2>& how, Address stream) {
        machete::gather(at(from), row_stride, step, at<int>(order), inputs, at(to), rows, width, {how[0], how[1]},
                        at(stream));
    });
    m.def("dequantize", [](Address items, const Form& form, Address to, int type, Address stream) {
        machete::dequantize(matrix(items, 0, form), at(to), type, at(stream));
    });
    // A plan without outputs is one for the streaming kernel.
    m.def("product", [](Address items, Address bias, const Form& form, Address x, int64_t x_stride, Address order,
                        int rows, int width, bool bfloat, Address y, const std::array<int, 5>& plan, Address stream,
                        const std::array<int, machete::kMostCuts>& cuts, const Grouping& grouping) {
        const auto [choices, groups, experts, group_stride] = grouping;
        const machete::Product product{matrix(items, bias, form),
                                       at(x),
                                       x_stride,
                                       at<int>(order),
                                       rows,
                                       width,
                                       bfloat,
                                       at(y),
                                       {cuts[0], cuts[1], cuts[2]},
                                       at<int64_t>(choices),
                                       static_cast<int>(groups),
                                       static_cast<int>(experts),
                                       group_stride};
        const machete::Tiling tiling{plan[0], plan[1], plan[2], plan[3], plan[4]};
        if (!tiling.outputs) return machete::stream_product(product, tiling.rows, tiling.blocks, at(stream));
#ifdef MACHETE_HOPPER
        machete::tiled_product(product, tiling, at(stream));
#else
        throw nanobind::value_error("this build has no code for Hopper");
#endif
    });
#ifdef MACHETE_HOPPER
    m.def("resident_clusters", &machete::resident_clusters);
#endif
#endif
}
