// Rounds activations for the tensor cores.
#pragma once

#include "device.h"
#include "weights.h"

namespace headway {

// A block turns one row of x [any, depth] into one row of the `x` of a product.
__device__ inline void narrow_row(const float* x, int64_t row, int depth, Bf16* out) {
  const int padded = round_up(depth, kStep);
  const float* from = x + row * depth;
  auto* to = reinterpret_cast<uint32_t*>(out + row * padded);
  for (int k = 2 * threadIdx.x; k < padded; k += 2 * blockDim.x) {
    to[k / 2] = narrow_pair(k < depth ? from[k] : 0.0f, k + 1 < depth ? from[k + 1] : 0.0f);
  }
}

}  // namespace headway
