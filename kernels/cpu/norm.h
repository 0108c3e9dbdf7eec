#pragma once

#include <cstdint>

#include "pool.h"

namespace headway {

// out = weight * x / sqrt(mean(x^2) + epsilon), for each row of [rows, width].
void rms_norm(Pool& pool, const float* x, const float* weight, float epsilon, int64_t rows,
              int64_t width, float* out);

}  // namespace headway
