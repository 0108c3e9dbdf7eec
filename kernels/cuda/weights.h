// How weights lie in memory: in the order that the matrix instruction wants them.
#pragma once

#include "common.h"

namespace headway {

constexpr int kStep = 64;        // The depth that a product takes at a time.
constexpr int kStripRows = 16;   // The height of the matrix instruction's first operand.
constexpr int kPanelStrips = 8;  // The strips of the widest tile.
constexpr int kStripStep = kStripRows * kStep, kPanelStep = kPanelStrips * kStripStep;

// A stack of [columns, depth] matrices, padded with zeros: [count, panels, steps, kPanelStep].
// A strip serves 16 output columns; if gated 8, with their gate rows above their up rows.
struct Weights {
  Bf16* data;
  int columns, depth;
  bool gated;

  __host__ __device__ int strip_columns() const { return gated ? kStripRows / 2 : kStripRows; }
  __host__ __device__ int panels() const {
    return ceil_div(columns, kPanelStrips * strip_columns());
  }
  __host__ __device__ int steps() const { return ceil_div(depth, kStep); }
  // A strip's first step. Each next one lies kPanelStep further.
  __host__ __device__ Bf16* strip(int matrix, int index) const {
    const int64_t panel = int64_t(matrix) * panels() + index / kPanelStrips;
    return data + panel * steps() * kPanelStep + index % kPanelStrips * kStripStep;
  }
};

// `rows` is [count, columns, depth]; if gated, [count, 2 * columns, depth] with gate rows first.
void pack(cudaStream_t stream, const Bf16* rows, int count, Weights weights);

// out[row] = scale * table[ids[row]]
void embed(cudaStream_t stream, Weights table, const int32_t* ids, int rows, float scale,
           float* out);

}  // namespace headway
