// Addresses, sizes and a stream in; nothing out. The Python layer checks and allocates tensors.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "cpu/api.h"
#ifdef EXL3_CUDA_ARCHITECTURES
#include "cuda/api.h"
#endif

namespace nb = nanobind;
using namespace exl3;

namespace {

// Converts to whichever pointer the callee takes.
struct At {
    uintptr_t address;
    template <class T>
    operator T*() const {
        return reinterpret_cast<T*>(address);
    }
};

using Address = uintptr_t;
// trellis, suh, svh, bias, y, n, out_features, half_bits, codebook
using SegmentFields = std::tuple<Address, Address, Address, Address, Address, int, int, int, int>;

Segment to_segment(const SegmentFields& fields) {
    const auto [trellis, suh, svh, bias, y, n, out_features, half_bits, codebook] = fields;
    return {At{trellis}, At{suh}, At{svh}, At{bias}, At{y}, n, out_features, half_bits, Codebook(codebook)};
}

std::vector<Segment> to_segments(const std::vector<SegmentFields>& all) {
    std::vector<Segment> segments;
    segments.reserve(all.size());
    for (const auto& fields : all) segments.push_back(to_segment(fields));
    return segments;
}

void bind_cpu(nb::module_& m) {
    const auto without_gil = nb::call_guard<nb::gil_scoped_release>();
    m.def("cpu_instruction_sets", cpu::instruction_sets);
    m.def(
        "cpu_search",
        [](Address targets, Address values, Address states, int64_t tiles, int half_bits, int codebook, const std::string& isa,
           int threads) { cpu::search(At{targets}, At{values}, At{states}, tiles, half_bits, Codebook(codebook), isa, threads); },
        without_gil);
    m.def(
        "cpu_search_pruned",
        [](Address targets, Address values, Address states, int64_t tiles, int half_bits, int codebook, int width, int threads) {
            cpu::search_pruned(At{targets}, At{values}, At{states}, tiles, half_bits, Codebook(codebook), width, threads);
        },
        without_gil);
    m.def(
        "cpu_reconstruct",
        [](Address trellis, Address q, int k, int n, int half_bits, int codebook, int threads) {
            cpu::reconstruct(At{trellis}, At{q}, k, n, half_bits, Codebook(codebook), threads);
        },
        without_gil);
    m.def(
        "cpu_matmul",
        [](Address x, int rows, int k, int in_features, const std::vector<SegmentFields>& segments, const std::string& isa,
           int threads) { cpu::matmul({At{x}, rows, k, in_features, Dtype::kFloat}, to_segments(segments), isa, threads); },
        without_gil);
}

#ifdef EXL3_CUDA_ARCHITECTURES
// x, rows, k, in_features, dtype; then the groups' choices, count, experts and stride
using SourceFields = std::tuple<Address, int, int, int, int, Address, int, int, int64_t>;

// The plan's first number says which kernel the others are for.
size_t matmul(const SourceFields& source, const std::vector<SegmentFields>& segments, const std::array<int, 5>& plan,
              Address workspace, Address stream) {
    const auto [x, rows, k, in_features, dtype, choices, groups, experts, stride] = source;
    if (segments.size() > cuda::kMaxSegments) throw nb::value_error("too many matrices for one launch");
    cuda::Product p{{At{x}, rows, k, in_features, Dtype(dtype)}, {At{choices}, groups, experts, stride}};
    for (const auto& fields : segments) {
        p.segments[p.count] = to_segment(fields);
        p.end_block[p.count] = p.blocks += p.segments[p.count].n / kBlock;
        ++p.count;
    }
    if (plan[0] == 0) return cuda::stream_product(p, plan[1], plan[2], At{workspace}, At{stream});
    if (plan[0] == 1) return cuda::chain_product(p, plan[1], At{workspace}, At{stream});
#ifdef EXL3_HOPPER
    return cuda::tiled_product(p, {plan[1], plan[2], plan[3], plan[4]}, At{workspace}, At{stream});
#else
    throw nb::value_error("this build has no code for Hopper");
#endif
}

void bind_cuda(nb::module_& m) {
    m.attr("cuda_architectures") = EXL3_CUDA_ARCHITECTURES;
    m.attr("cuda_max_segments") = cuda::kMaxSegments;
    m.def("cuda_unavailable_reason", cuda::unavailable_reason);
    m.def("cuda_search_history_bytes", cuda::search_history_bytes);
    m.def("cuda_search", [](Address targets, Address values, Address states, int64_t tiles, int half_bits, int codebook,
                            Address history, Address counter, int blocks, Address stream) {
        cuda::search(At{targets}, At{values}, At{states}, tiles, half_bits, Codebook(codebook), At{history}, At{counter}, blocks, At{stream});
    });
    m.def("cuda_reconstruct", [](Address trellis, Address q, int k, int n, int half_bits, int codebook, Address stream) {
        cuda::reconstruct(At{trellis}, At{q}, k, n, half_bits, Codebook(codebook), At{stream});
    });
    m.def("cuda_dequantize", [](const SegmentFields& segment, int k, int dtype, Address stream) {
        cuda::dequantize(to_segment(segment), k, Dtype(dtype), At{stream});
    });
    m.def("cuda_hadamard",
          [](Address x, Address y, Address pre, Address post, float scale, int64_t rows, int columns, int dtype, Address stream) {
              cuda::hadamard(At{x}, At{y}, At{pre}, At{post}, scale, rows, columns, Dtype(dtype), At{stream});
          });
    m.def("cuda_matmul", matmul);
}
#else
void bind_cuda(nb::module_& m) { m.attr("cuda_architectures") = ""; }
#endif

}  // namespace

NB_MODULE(_native, m) {
    bind_cpu(m);
    bind_cuda(m);
}
