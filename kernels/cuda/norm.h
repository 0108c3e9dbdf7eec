// RMS norm, of whole rows or of runs of columns within them.
#pragma once

#include "common.h"

namespace headway {

// Norms `runs` runs of `width` columns from the start of each row. `out` may be `x`.
struct Norm {
  const float *x, *weight;  // [rows, stride] and [runs * width]
  float* out;
  int rows, stride, runs, width;
  float epsilon;
};

void rms_norm(cudaStream_t stream, const Norm& norm);

}  // namespace headway
