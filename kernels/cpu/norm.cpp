#include "norm.h"

#include <cmath>

#include "vec.h"

namespace headway {
namespace {

// `out` may be `in`.
void norm_run(const float* in, const float* weight, float epsilon, int64_t width, float* out) {
  const float scale = 1.0f / std::sqrt(sum_of_squares(in, width) / width + epsilon);
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t left = width - i;
    store(out + i, load(in + i, left) * scale * load(weight + i, left), left);
  }
}

}  // namespace

void rms_norm(Pool& pool, const float* x, const float* weight, float epsilon, int64_t rows,
              int64_t width, float* out) {
  pool.for_each(rows, rows * width * 2, [&](int64_t row) {
    norm_run(x + row * width, weight, epsilon, width, out + row * width);
  });
}

void norm_qk(Pool& pool, float* qkv, const float* weight, float epsilon, int64_t rows,
             int64_t width, int64_t query_width, int64_t key_width, int64_t group) {
  pool.for_each(rows, rows * (query_width + key_width) * 2, [&](int64_t row) {
    float* own = qkv + row * width;
    for (int64_t at = 0, run; at < query_width + key_width; at += run) {
      run = group ? group : at == 0 ? query_width : key_width;
      norm_run(own + at, weight + at, epsilon, run, own + at);
    }
  });
}

}  // namespace headway
