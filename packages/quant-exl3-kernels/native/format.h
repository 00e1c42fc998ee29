// The EXL3 format as both the CPU and the CUDA code see it.
//
// A tile is 16 x 16 weights stored as a ring of bits. Each of its 256 positions appends K bits,
// and the 16 bits that end there are the position's state. A codebook hashes a state to a value.
#pragma once

#include <cstddef>
#include <cstdint>

// Internal linkage: files built with different instruction-set flags must not share one copy.
#ifdef __CUDACC__
#define EXL3_HELPER static constexpr __host__ __device__
#else
#define EXL3_HELPER static constexpr
#endif

namespace exl3 {

constexpr int kTile = 16;
constexpr int kTileWeights = 256;
constexpr int kBlock = 128;  // side of one Hadamard transform
constexpr int kBlockTiles = kBlock / kTile;
constexpr int kStates = 1 << 16;
constexpr float kHadamardNorm = 0.08838834764831845f;  // 1 / sqrt(128)

enum class Codebook : int { k3inst = 0, kMcg = 1, kMul1 = 2 };
enum class Dtype : int { kHalf = 0, kBfloat = 1, kFloat = 2 };

// Rates travel as `half_bits` = 2K, which keeps 1.5, 2.5 and 3.5 whole.
EXL3_HELPER int end_bit(int half_bits, int position) { return (position + 1) * half_bits / 2; }
EXL3_HELPER int new_bits(int half_bits, int position) { return (half_bits + (position & 1)) / 2; }
EXL3_HELPER int tile_words(int half_bits) { return 4 * half_bits; }
EXL3_HELPER int tile_row(int i) { return (i & 1) + (i >> 3 & 3) * 2 + (i >> 1 & 1) * 8; }
EXL3_HELPER int tile_column(int i) { return (i >> 5) + (i >> 2 & 1) * 8; }

EXL3_HELPER uint32_t hash_multiplier(Codebook codebook) {
    return codebook == Codebook::kMul1 ? 0x83DCD12Du : codebook == Codebook::kMcg ? 0xCBAC1FEDu : 89226354u;
}
EXL3_HELPER uint32_t hash_increment(Codebook codebook) { return codebook == Codebook::k3inst ? 64248484u : 0u; }

// 3inst and mcg: the hash, masked and flipped, is two float16 numbers whose sum is the value.
constexpr uint32_t kPairMask = 0x8FFF8FFFu;
constexpr uint32_t kPairFlip = 0x3B603B60u;
// mul1: the value is affine in 1024 + the sum of the hash's four bytes.
constexpr float kMul1Slope = 887.0f / 131072.0f;
constexpr float kMul1Offset = -1329.0f / 128.0f;

// The search. A ring must end in the node that it starts from. One Viterbi pass, warmed up on the
// tile's last positions, picks that node: the one where the best path starts. The best path into
// the node at the end nearly always starts there too, and is then the best ring through it. Only
// otherwise is a second pass run, with the start forced. Low rates take longer to warm up.
EXL3_HELPER int search_warmup(int half_bits) { return half_bits <= 3 ? 96 : half_bits <= 5 ? 64 : half_bits <= 7 ? 40 : 32; }
constexpr float kTargetLimit = 3.999f;  // no codebook reaches further; targets are clamped to it

// One matrix of a matmul. Its scales and bias are float16, and `bias` may be null.
struct Segment {
    const uint32_t* trellis;
    const uint16_t* suh;
    const uint16_t* svh;
    const uint16_t* bias;
    void* y;  // [rows, out_features]
    int n;    // padded width
    int out_features;
    int half_bits;
    Codebook codebook;
};

// The input that the segments of a matmul share.
struct Input {
    const void* x;  // [rows, in_features]; on a GPU, each row is aligned to four values
    int rows;
    int k;  // padded depth
    int in_features;
    Dtype dtype;
};

}  // namespace exl3
