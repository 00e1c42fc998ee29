// Takes addresses and sizes. The Python layer has checked the tensors that they come from.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "api.h"

namespace {

using Address = uintptr_t;
using Form = std::array<int, 6>;          // inputs, outputs, bits, groups in a chunk, zero, bfloat16 scales
using Grouping = std::array<int64_t, 4>;  // the address of the choices, groups, experts, x's stride
using Cuts = std::array<int, machete::kMostCuts>;
using Plan = std::array<int, 5>;
using QqqForm = std::array<int, 4>;  // inputs, outputs, whether it has groups, whether it clamps
using Rows = std::array<int64_t, 3>;  // an address and two strides
using Part = std::tuple<Rows, Address, int, int>;  // B, y, outputs, rank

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

[[maybe_unused]] machete::Matrix qqq_matrix(Address items, Address bias, const QqqForm& form) {
    return matrix(items, bias, {form[0], form[1], 4, form[2], 8, 0});
}

[[maybe_unused]] machete::Product product_of(const machete::Matrix& w, Address x, int64_t x_stride, Address order,
                                             int rows, int width, bool bfloat, Address y, const Cuts& cuts,
                                             const Grouping& grouping) {
    const auto [choices, groups, experts, group_stride] = grouping;
    return {w,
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
}

[[maybe_unused]] machete::Rows rows_of(const Rows& rows) { return {at<uint16_t>(rows[0]), rows[1], rows[2]}; }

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
                        int rows, int width, bool bfloat, Address y, const Plan& plan, Address stream, const Cuts& cuts,
                        const Grouping& grouping) {
        const auto product =
            product_of(matrix(items, bias, form), x, x_stride, order, rows, width, bfloat, y, cuts, grouping);
        const machete::Tiling tiling{plan[0], plan[1], plan[2], plan[3], plan[4]};
        if (!tiling.outputs)
            return machete::stream_product(product, tiling.rows, tiling.blocks, tiling.stages != 0, at(stream));
#ifdef MACHETE_HOPPER
        machete::tiled_product(product, tiling, at(stream));
#else
        throw nanobind::value_error("this build has no code for Hopper");
#endif
    });
    m.def("round_rows", [](Address x, int64_t stride, int type, int rows, int inputs, Address to, Address scales,
                           const std::array<int, 3>& how, Address stream) {
        machete::round_rows(at(x), stride, type, rows, inputs, at(to), at<float>(scales), {how[0], how[1], how[2] != 0},
                            at(stream));
    });
    m.def("qqq_widen", [](Address items, const QqqForm& form, Address to, Address stream) {
        machete::qqq_widen(qqq_matrix(items, 0, form), at(to), at(stream));
    });
    // A plan without rows only finishes: x holds the sums.
    m.def("qqq_product", [](Address items, Address channel_scales, Address bias, const QqqForm& form, Address x,
                            int64_t x_stride, Address row_scales, int rows, int type, Address y, const Plan& plan,
                            Address stream, const Cuts& cuts, const Grouping& grouping) {
        const auto product =
            product_of(qqq_matrix(items, bias, form), x, x_stride, 0, rows, form[0], type == 1, y, cuts, grouping);
        const machete::Qqq qqq{at<float>(channel_scales), at<float>(row_scales), type, form[3] != 0};
        const machete::Tiling tiling{plan[0], plan[1], plan[2], plan[3], plan[4]};
        if (!tiling.rows) return machete::qqq_finish(product, qqq, at(stream));
        if (!tiling.outputs) return machete::qqq_stream_product(product, qqq, tiling.rows, tiling.blocks, at(stream));
#ifdef MACHETE_HOPPER
        machete::qqq_tiled_product(product, qqq, tiling, at(stream));
#else
        throw nanobind::value_error("this build has no code for Hopper");
#endif
    });
    m.def("rotate", [](Address tables, Address x, int64_t x_stride, int64_t group_stride, Address y, Address choices,
                       const std::array<int, 7>& sizes, int type, const std::array<int, 3>& how, Address stream) {
        const auto [inputs, outputs, rounds, experts, parts, groups, rows] = sizes;
        machete::rotate({at<char>(tables), at(x), x_stride, group_stride, at(y), at<int64_t>(choices), inputs, outputs, rounds,
                         experts, parts, groups, rows},
                        type, how[0], how[1], how[2], at(stream));
    });
    m.def("add_low_rank", [](const Rows& x, const std::array<int, 3>& shape, const Rows& a,
                             const std::vector<Part>& parts, Address inner, Address choices, int experts, bool bfloat,
                             Address stream) {
        const auto [groups, rows, inputs] = shape;
        machete::LowRank u{rows_of(x), rows_of(a), at<float>(inner), at<int64_t>(choices),
                           groups,     rows,       inputs,           experts};
        for (const auto& [b, y, outputs, rank] : parts) {
            u.parts[u.part_count++] = {rows_of(b), at(y), outputs, rank, u.ranks};
            u.ranks += rank;
        }
        machete::add_low_rank(u, bfloat, at(stream));
    });
#ifdef MACHETE_HOPPER
    m.def("resident_clusters", &machete::resident_clusters);
#endif
#endif
}
