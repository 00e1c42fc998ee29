// The inner loops that each instruction set provides. Plain data only: the files that implement
// them are compiled with their own flags and must not instantiate shared inline code.
#pragma once

#include "../format.h"

namespace exl3::cpu {

// One Viterbi step over all 65536 states. With A bits added at this position and B at the next, a
// state is (h: B bits, mid, lo: A bits); it leaves node (h, mid) and enters node (mid, lo).
// `floor` is subtracted from every new cost, and the least new cost is returned.
using IntStep = int (*)(const uint16_t* from, uint16_t* to, const int16_t* table, int target, int floor);
using FloatStep = float (*)(const float* from, float* to, const float* table, float target, float floor);

constexpr float kIntValueScale = 8192.0f;  // codebook values and targets as int16
constexpr float kIntCostScale = 2048.0f;   // their squared difference after a rounding high multiply
constexpr int kIntCostLimit = 0x7FFF;      // costs stop here, so that adding a squared difference cannot wrap
constexpr int kIntGroup = 8;               // int table:   [mid / lanes][lo / 8][h][lo % 8][mid % lanes]
constexpr int kFloatGroup = 32;            // float table: [node / 32][h][node % 32]

// The same step at 4 bits, over a shortlist. Of the 16 states that enter a node, only those whose
// values lie near the target can win. So the range of targets is cut into buckets, and each bucket
// lists the few nearest states of every node. Costs are stored as [byte][mid][h], which lets one
// byte shuffle look up the predecessors of 16 nodes.
constexpr int kBuckets = 20;
constexpr int kShortlist = 4;
constexpr int kShortlistNodes = 4096;
// Per bucket: [mid % 16 / parts][mid / 16][rank] of three vectors, each 128-bit part for one mid:
// the 16 nodes' h as bytes, then the values for the first eight nodes, and for the last eight.
constexpr int kShortlistBytes = kShortlistNodes * kShortlist * 3;
using ShortlistStep = int (*)(const uint8_t* from, uint8_t* to, const uint8_t* table, int target, int floor);

// The matmul works on quads: positions 4q .. 4q+3, which are four rows of one tile column. A quad
// takes one 32-bit lane in each of two vectors, as the state pairs (0, 2) and (1, 3).
constexpr int kQuads = 64;
constexpr int kActivationLimit = 8191;  // 32 products with weights this large still fit int32
constexpr float kPairUnit = 1.0f / 2048.0f;  // of 3inst and mcg weights; mul1 weights are byte sums

// 128 rotated inputs of one row as int16, paired like the states of eight consecutive lanes.
struct alignas(32) Activations {
    int16_t pairs[kBlockTiles][2][16];
    float scale;
};

// Where the 32 bits that end at position 3 (or 2) of each quad lie, for one rate and vector width.
struct Windows {
    int32_t first_word[2][kQuads];  // per vector
    int32_t word[2][kQuads];        // per quad, counted from its vector's first word
    int32_t shift[2][kQuads];
};

// 128 rows of a few tile columns.
struct Panel {
    const uint32_t* words;
    const uint32_t* next_words;  // the panel that follows, to prefetch
    size_t band_words;           // from a tile to the one below it
    int tiles;
    int half_bits;
    Codebook codebook;
    const Windows* windows;
    const Activations* x;  // [rows]
    int rows;
    float* sums;  // [tiles][rows][64], added to
};

struct Kernels {
    const char* name;
    int lanes;  // of 32 bits
    // At 4 bits, whether the lanes of a vector hold every other quad instead of consecutive ones.
    bool interleaves_quads;
    IntStep (*int_step)(int a, int b);  // below 4 bits; may be null
    ShortlistStep shortlist_step;       // at 4 bits; may be null
    FloatStep (*float_step)(int a, int b);  // for the rest: above 4 bits, int16 costs are too coarse
    void (*multiply)(const Panel&);
};

extern const Kernels kPortable, kAvx2, kAvx512;

}  // namespace exl3::cpu
