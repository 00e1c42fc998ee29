// What the bindings ask of the kernels. Nothing here allocates or synchronises.
#pragma once

#include <cstdint>
#include <string>

namespace machete {

// A packed weight is an array [strips][chunks][4] of items. An item covers a tile of 16 outputs and
// a chunk of 128 inputs: its codes in tensor-core order, then 16 scales for each of its groups, then
// as many 16-bit zero points if the weight has any. Four tiles make a strip of 64 outputs.
constexpr int kTile = 16;
constexpr int kStripTiles = 4;
constexpr int kChunk = 128;
constexpr int kMostCuts = 3;

struct Matrix {
    const char* items;
    const float* bias;  // or null
    int inputs, outputs;
    int bits;    // 4 or 8
    int groups;  // in a chunk: 1, 2 or 4
    int zero;    // of every group, or -1 if the items hold them
    bool bfloat_scales;
    int chunks, item_bytes;
};

struct Product {
    Matrix w;
    const void* x;  // rows of `width` values, a multiple of 8, each aligned to 16 bytes
    int64_t x_stride;
    const int* order;  // or null. The streaming kernel can gather up to 32 KB of x itself, for up to two rows
    int rows, width;
    bool bfloat;
    void* y;              // contiguous, one part after another
    int cuts[kMostCuts];  // the outputs at which a new part starts, and then `w.outputs`
    // With `choices`, x is `groups` of `rows`, and the weight a stack of `experts`. A group takes the one that it
    // chooses, and gives zeros if there is no such.
    const int64_t* choices;
    int groups, experts;
    int64_t group_stride;
};

// For few rows, on any GPU. On Hopper, `is_alone` keeps a second block off each multiprocessor.
void stream_product(const Product& p, int rows_at_once, int blocks, bool is_alone, void* stream);

// For many rows, on Hopper. A cluster of `split` blocks shares each tile's depth.
struct Tiling {
    int rows, outputs;
    int split, blocks, stages;
};
void tiled_product(const Product& p, const Tiling& tiling, void* stream);
int resident_clusters(int size);

// `threads` is 0 to read each value from memory. Otherwise a block of so many takes each row through
// shared memory, which needs an order and aligned rows. `down` blocks share the rows.
struct Gathering {
    int threads, down;
};
// to[row][i] = from[row][order ? order[i] : i], and zeros from `inputs` up to `width`.
void gather(const void* from, int64_t row_stride, int64_t step, const int* order, int inputs, void* to, int rows,
            int width, const Gathering& how, void* stream);

// The weight as [outputs, chunks * 128]. `type` is 0, 1 or 2 for float16, bfloat16 or float32.
void dequantize(const Matrix& w, void* to, int type, void* stream);

// QQQ. Its items hold the codes in the order of an 8-bit operand, and then 16 float16 scales if there are groups.
// Types are numbered as for `dequantize`.
struct Qqq {
    const float* channel_scales;
    const float* row_scales;  // or null if x is still in 16 bits, which only the streaming kernel can round itself
    int type;                 // of y
    bool clamps;              // whether any code times its group's scale leaves int8
};

// Rows of x to int8 rows of whole chunks, and a scale for each. A block of `threads` rounds `held` (1 or 4) times
// eight values a thread. The streaming kernel wants each chunk in the order of its lanes.
struct Rounding {
    int threads, held;
    bool for_streaming;
};
void round_rows(const void* x, int64_t stride, int type, int rows, int inputs, void* to, float* scales,
                const Rounding& how, void* stream);
void qqq_stream_product(const Product& p, const Qqq& q, int rows_at_once, int blocks, void* stream);
void qqq_tiled_product(const Product& p, const Qqq& q, const Tiling& tiling, void* stream);

// Around another library's product: the weight as int8 [outputs, chunks * 128], and y from the int32 sums in `p.x`.
void qqq_widen(const Matrix& w, void* to, void* stream);
void qqq_finish(const Product& p, const Qqq& q, void* stream);

// ParoQuant. The tables are [experts][parts][chunks][1 + rounds] of the records that rotate.cu describes.
struct Rotating {
    const char* tables;
    const void* x;
    int64_t x_stride, group_stride;
    void* y;                 // [parts][groups][rows][outputs]
    const int64_t* choices;  // or null. A group that chooses no expert is left unwritten
    int inputs, outputs;     // they differ by the padding of the last group
    int rounds, experts, parts, groups, rows;
};
// A warp takes `rows_at_once` rows: 1, 4 or 8, or 0 for the transposed map. `down` blocks share a chunk's rows.
void rotate(const Rotating& r, int type, int rows_at_once, int warps, int down, void* stream);

// Rows of 16-bit values in two dimensions. Each is aligned to 16 bytes, and has a multiple of 8 values.
struct Rows {
    const uint16_t* start;
    int64_t outer_stride, stride;
};
// A LoRA's update of up to four parts. x is [groups][rows], A is [experts][ranks], and each B is [experts][outputs].
struct LowRank {
    struct Part {
        Rows b;
        void* y;                     // contiguous
        int outputs, rank, skipped;  // the earlier parts have `skipped` rows of A
    };
    Rows x, a;
    float* inner;            // scratch, [groups][rows][ranks]
    const int64_t* choices;  // or null. A group that chooses no expert is left as it is
    int groups, rows, inputs, experts, ranks, part_count;
    Part parts[kMostCuts + 1];
};
void add_low_rank(const LowRank& u, bool bfloat, void* stream);

std::string unavailable_reason();

}  // namespace machete
