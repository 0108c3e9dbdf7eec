// Products of float32 rows with bfloat16 weights.
//
// Vector lanes are output columns, and each output is one chain of multiply-adds along the depth,
// so its bits depend on neither the other rows, the tile shape nor the thread.
#pragma once

#include <vector>

#include "pool.h"
#include "vec.h"

namespace headway {

// Weights lie in panels, [panels, depth, kPanel]. At each depth a panel has kLanes 32-bit words,
// and a word holds two weights that widen with one shift and one mask. In a plain panel they are
// columns j and j + kLanes; in a gated panel, the gate and the up weight of column j.
constexpr int kPanel = 2 * kLanes;

struct Weights {
  const Bf16* data;
  int64_t columns, depth;  // Output and input features.
  bool gated;

  int panel_columns() const { return gated ? kLanes : kPanel; }
  int64_t panels() const { return ceil_div(columns, panel_columns()); }
  int64_t size() const { return panels() * depth * kPanel; }
  // The matrix at `index` in a stack of matrices of this shape.
  Weights at(int64_t index) const { return {data + index * size(), columns, depth, gated}; }
};

// Fills a stack of `count` matrices from row-major [count, columns, depth]; if gated, from
// [count, 2 * columns, depth], gate rows first.
void pack(Pool& pool, const Bf16* stack, int64_t count, Weights packed);

// out[i] = scale * column ids[i] of plain weights. A tied embedding needs no second copy.
void embed(Pool& pool, Weights table, const int32_t* ids, int64_t count, float scale, float* out);

struct Product {
  Weights weights;
  const float* in;  // [?, depth]
  float* out;       // [?, columns]; gated weights give silu(gate) * up.
  int64_t rows;
  const int32_t* in_rows = nullptr;  // Which rows to read and write; null means 0, 1, 2, ...
  const int32_t* out_rows = nullptr;
  float scale = 1;
  bool accumulate = false;  // out += scale * product, in place of out = scale * product.
};

// Computes products whose weights have one shape, as one parallel loop.
void multiply(Pool& pool, const std::vector<Product>& products);

}  // namespace headway
