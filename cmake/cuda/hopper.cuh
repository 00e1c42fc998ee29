// Hopper's instructions: transaction barriers, bulk copies, clusters and warpgroup products.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "device.cuh"

namespace quant {

// Describes a matrix, and the boxes that are copied from it, to the copy engine.
inline CUtensorMap map_of(const void* start, CUtensorMapDataType type, cuuint64_t columns, cuuint64_t rows,
                          cuuint64_t row_bytes, cuuint32_t box_columns, cuuint32_t box_rows,
                          CUtensorMapSwizzle swizzle) {
    static const auto encode = [] {
        void* function = nullptr;
        check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
              "finding the driver");
        if (!function) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled");
        return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
    }();
    const cuuint64_t sizes[] = {columns, rows};
    const cuuint32_t box[] = {box_columns, box_rows}, steps[] = {1, 1};
    CUtensorMap map;
    const auto attempt = [&] {
        return encode(&map, type, 2, const_cast<void*>(start), sizes, &row_bytes, box, steps,
                      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    };
    CUresult status = attempt();
    if (status == CUDA_ERROR_INVALID_CONTEXT) {  // a new thread has none until it makes a runtime call
        int device = 0;
        check(cudaGetDevice(&device), "finding the device");
        check(cudaSetDevice(device), "entering the device");
        status = attempt();
    }
    if (status != CUDA_SUCCESS)
        throw std::runtime_error("the driver refuses a matrix's layout, with error " + std::to_string(status));
    return map;
}

__device__ __forceinline__ void barrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
__device__ __forceinline__ void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
__device__ __forceinline__ void barrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
__device__ __forceinline__ void barrier_expect(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
__device__ __forceinline__ void barrier_await(uint32_t barrier, int phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            barrier),
        "r"(phase)
        : "memory");
}

// True in one lane of the warp. The compiler then knows that a copy is issued once, and does not loop over lanes.
__device__ __forceinline__ bool is_elected() {
    uint32_t answer;
    asm volatile("{ .reg .pred own; elect.sync _|own, 0xFFFFFFFF; selp.u32 %0, 1, 0, own; }" : "=r"(answer));
    return answer;
}

__device__ __forceinline__ void copy_bulk(uint32_t to, const void* from, int bytes, uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier)
                 : "memory");
}
// What lies outside the tensor arrives as zeros.
__device__ __forceinline__ void copy_box(uint32_t to, const CUtensorMap& map, int column, int row, uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            to),
        "l"(&map), "r"(column), "r"(row), "r"(barrier)
        : "memory");
}
__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, int column, int row) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column), "r"(row)
                 : "memory");
}
__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// What lies outside the tensor is left out. The writers of `from` must have called publish_to_copies.
__device__ __forceinline__ void store_box(const CUtensorMap& map, int column, int row, uint32_t from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(column),
                 "r"(row), "r"(from)
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
__device__ __forceinline__ void publish_to_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Until this thread's stores have read their shared memory.
__device__ __forceinline__ void await_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// These order nothing but the barriers' setup. A releasing one would wait for all of the GPU's memory.
__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ __forceinline__ void cluster_await() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Four floats to a place in another block's shared memory, counted at that block's barrier.
__device__ __forceinline__ void send_to_block(int rank, uint32_t place, uint32_t barrier, const float* four) {
    asm volatile(
        "{ .reg .u32 place, barrier; mapa.shared::cluster.u32 place, %1, %0; mapa.shared::cluster.u32 barrier, %2, %0;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [place], {%3,%4,%5,%6}, [barrier]; }" ::"r"(
            rank),
        "r"(place), "r"(barrier), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
        : "memory");
}

template <int kCount>
__device__ __forceinline__ void give_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ __forceinline__ void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
__device__ __forceinline__ void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a register's other uses in among the asynchronous products.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ __forceinline__ void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
template <typename Item, int kCount>
__device__ __forceinline__ void pin(Item (&items)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) pin(items[i]);
}

// Rows of 128 bytes in the 128-byte swizzle, with 1024 bytes from each eight to the next.
// The descriptor's low word counts in 16 bytes. The shuffle tells the compiler that all lanes agree on it.
__device__ __forceinline__ uint32_t describe_rows(uint32_t address) {
    return __shfl_sync(~0u, 0x10000 | (address & 0x3FFFF) >> 4, 0);
}

#define SUMS_8(i)                                                                                               \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
        "+f"(d[i + 7])
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)
#define NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_64                                                       \
    NAMES_32                                                           \
    ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
    ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_128                                                                      \
    NAMES_64                                                                           \
        ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"             \
        ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"             \
        ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
        ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA_OF(type, rows, count, operands, rows_name)                                               \
    asm volatile("{ .reg .b64 b; mov.b64 b, {" rows_name                                               \
                 ", 0x40000040};"                                                                      \
                 "wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." type "." type " {" NAMES_##count \
                 "}, " operands ", b, 1, 1, 1, 0; }"                                                   \
                 : SUMS_##count(0)                                                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b))
#define WGMMA(rows, count, operands, rows_name)                                              \
    template <typename T>                                                                    \
    __device__ __forceinline__ void wgmma(float (&d)[count], const Operand& a, uint32_t b) { \
        if constexpr (kIsHalf<T>) WGMMA_OF("f16", rows, count, operands, rows_name);         \
        else WGMMA_OF("bf16", rows, count, operands, rows_name);                             \
    }

// d [64 outputs, rows] += a [64 outputs, 16] b [16, rows]
WGMMA(16, 8, "{%8,%9,%10,%11}", "%12")
WGMMA(32, 16, "{%16,%17,%18,%19}", "%20")
WGMMA(64, 32, "{%32,%33,%34,%35}", "%36")
WGMMA(128, 64, "{%64,%65,%66,%67}", "%68")
WGMMA(256, 128, "{%128,%129,%130,%131}", "%132")

#undef SUMS_8
#define SUMS_8(i)                                                                                               \
    "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), \
        "+r"(d[i + 7])
#define WGMMA_INT8(rows, count, operands, rows_name)                                                          \
    __device__ __forceinline__ void wgmma(int (&d)[count], const Operand& a, uint32_t b) {                    \
        asm volatile("{ .reg .b64 b; mov.b64 b, {" rows_name                                                  \
                     ", 0x40000040};"                                                                         \
                     "wgmma.mma_async.sync.aligned.m64n" #rows "k32.s32.s8.s8 {" NAMES_##count "}, " operands \
                     ", b, 1; }"                                                                              \
                     : SUMS_##count(0)                                                                        \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b));                                   \
    }

// The same for int8, with a depth of 32.
WGMMA_INT8(32, 16, "{%16,%17,%18,%19}", "%20")
WGMMA_INT8(64, 32, "{%32,%33,%34,%35}", "%36")
WGMMA_INT8(128, 64, "{%64,%65,%66,%67}", "%68")
WGMMA_INT8(256, 128, "{%128,%129,%130,%131}", "%132")

}  // namespace quant
