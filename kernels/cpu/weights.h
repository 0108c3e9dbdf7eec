// How weight matrices lie in memory, in each format.
#pragma once

#include <cfloat>

#include "../common/formats.h"
#include "int4.h"
#include "pool.h"
#include "vec.h"

namespace headway {

// A matrix is a row of panels, and a panel has two halves of kLanes slots, each as deep as the
// matrix. In a plain panel the slots are consecutive columns; in a gated one, the halves are the
// gate and the up weights of the same columns.
constexpr int kPanel = 2 * kLanes;

// A bfloat16 panel is [depth / 2, half, kLanes, 2], padded with zeros. A 32-bit word has two
// depths of one slot, which widen with one shift and one mask, or go into one dot product.
//
// An int8 panel is [depth / kGroup] of these, padded with zeros. A word is a *quad*: depths j,
// j + kQuads, j + 2 * kQuads and j + 3 * kQuads of one slot.
constexpr int kGroup = 64, kPairs = kGroup / 2, kQuads = kGroup / 4;
struct Int8Group {
  float scales[2][kLanes];
  uint32_t quads[kQuads][2][kLanes];

  // Quad first + j of each lane, where `first` is even. `offset`, 0 or 128, is added to each byte.
  Bits quad(int first, int j, int half, uint32_t offset) const {
    return read_as<Bits>((quads + first)[j][half]) ^ offset * 0x01010101u;
  }
};

// The same in four bits. A byte has the codes of an even quad, in its low half, and of the next.
struct Int4Group {
  float scales[2][kLanes];
  uint32_t codes[kQuads / 2][2][kLanes];

  Bits quad(int first, int j, int half, uint32_t offset) const {
    const Bits both = read_as<Bits>(codes[first / 2 + j / 2][half]);
    return look_up(byte_table(kInt4Levels) ^ offset * 0x01010101u, both >> j % 2 * 4 & 0x0f0f0f0fu);
  }
};

// An MXFP4 panel is [depth / kGroup] of these, padded with zeros. A word of codes holds kWordCodes
// consecutive depths of one slot, in the checkpoint's order.
constexpr int kWordCodes = 8, kGroupBlocks = kGroup / kMxfp4Block;
constexpr int kBlockWords = kMxfp4Block / kWordCodes;
struct Mxfp4Group {
  uint8_t scales[kLanes][kGroupBlocks][2];
  uint32_t codes[kGroupBlocks][kBlockWords][2][kLanes];

  Vec scale(int block, int half) const {
    return Vec((read_as<Bits>(scales) >> 8 * (2 * block + half) & 0xffu) << 23);
  }
};

// And an FP8 panel, of these. Their scales make up for kFp8Gain.
struct Fp8Group {
  float scales[2][kLanes];
  uint8_t codes[kGroup][kLanes][2];
};
static_assert(kFp8Block % kGroup == 0);

struct Weights {
  const char* data;
  int64_t columns, depth;  // Output and input features.
  bool gated;
  Format format;
  const float* bias = nullptr;  // [rows()], or null.
  // To bfloat16 for such weights, and to int8 for int8 and int4 ones. `pack` must know it too.
  bool rounds_inputs = false;

  int64_t rows() const { return gated ? 2 * columns : columns; }  // Gate rows come first.
  int panel_columns() const { return gated ? kLanes : kPanel; }
  int64_t panels() const { return ceil_div(columns, panel_columns()); }
  int64_t group_bytes() const {
    if (format == Format::kFp8) return sizeof(Fp8Group);
    if (format == Format::kInt4) return sizeof(Int4Group);
    return format == Format::kInt8 ? sizeof(Int8Group) : sizeof(Mxfp4Group);
  }
  int64_t panel_bytes() const {
    if (format == Format::kBfloat16) return round_up(depth, 2) * kPanel * sizeof(Bf16);
    return ceil_div(depth, kGroup) * group_bytes();
  }
  const char* panel(int64_t index) const { return data + index * panel_bytes(); }
  // The matrix at `index` in a stack of matrices of this shape.
  Weights at(int64_t index) const {
    Weights matrix = *this;
    matrix.data = panel(index * panels());
    if (bias) matrix.bias += index * rows();
    return matrix;
  }
};

// Where inputs are rounded to bfloat16, inputs and weights of less than this size count as 0. Every
// product and sum is then a multiple of 2^-126, and none is subnormal. So the instruction, which
// flushes subnormal numbers, gives the bits of plain multiply-adds, which do not.
constexpr float kLeastOperand = 0x1p-56f;

inline Vec bfloat16_operand(Vec x) {
  return Vec(Bits(x) & 0x7fffffffu) < kLeastOperand ? Vec{} : round_to_bfloat16(x);
}

// Of kGroup values. If one is not finite, nor is this.
inline float largest_size(const float* values) {
  const auto larger = [](Wholes a, Wholes b) { return a > b ? a : b; };
  Wholes largest{};  // As integers, the bits of sizes keep their order, and NaN comes last.
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    largest = larger(largest, Wholes(load(values + i)) & INT32_MAX);
  }
  const int32_t bits = fold(largest, larger);
  return read_as<float>(&bits);
}

// Otherwise a group whose largest size is `top` rounds to zeros.
inline bool has_levels(float top) { return top > 1e-30f && top <= FLT_MAX; }

// Rounds kGroup values to whole multiples of one scale, the largest to +-`most`, and returns the
// scale. If a value is not finite, that is NaN and the multiples are 0.
inline float quantise(const float* values, float most, Wholes* rounded) {
  const float top = largest_size(values);
  const bool counts = has_levels(top);
  const float inverse = counts ? most / top : 0;
  UNROLL for (int i = 0; i < kGroup / kLanes; ++i) {
    const Bits shifted = Bits(load(values + i * kLanes) * inverse + kRounder);
    rounded[i] = counts ? Wholes(shifted - Bits(splat(kRounder))) : Wholes{};
  }
  return top / most + top * 0.0f;
}

// Quads i * kLanes onwards, from the low bytes of a group's integers.
inline Bits quads_of(const Wholes* group, int i) {
  Bits quads{};
  UNROLL for (int byte = 0; byte < 4; ++byte) {
    quads |= (Bits(group[byte * kQuads / kLanes + i]) & 0xffu) << 8 * byte;
  }
  return quads;
}

// Fills a stack of `count` matrices from row-major [count, columns, depth]; if gated, from
// [count, 2 * columns, depth], gate rows first.
void pack(Pool& pool, const Bf16* stack, int64_t count, Weights packed);
void pack(Pool& pool, Mxfp4Rows stack, int64_t count, Weights packed);
void pack(Pool& pool, Fp8Rows stack, int64_t count, Weights packed);

// out[i] = scale * column ids[i] of plain bfloat16 or int8 weights. A tied embedding needs no second copy.
void embed(Pool& pool, Weights table, const int32_t* ids, int64_t count, float scale, float* out);

}  // namespace headway
