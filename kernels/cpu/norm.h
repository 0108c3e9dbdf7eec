#pragma once

#include <cstdint>

#include "pool.h"

namespace headway {

// out = weight * x / sqrt(mean(x^2) + epsilon), for each row of [rows, width].
void rms_norm(Pool& pool, const float* x, const float* weight, float epsilon, int64_t rows,
              int64_t width, float* out);

// The same in place, on the query and the key columns that start each row of [rows, width]. Each
// run of `group` columns is normed on its own; if that is 0, the queries are one run and the keys
// another. `weight` has one value for each of those columns.
void norm_qk(Pool& pool, float* qkv, const float* weight, float epsilon, int64_t rows,
             int64_t width, int64_t query_width, int64_t key_width, int64_t group);

}  // namespace headway
