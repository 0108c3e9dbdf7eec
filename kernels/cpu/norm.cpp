#include "norm.h"

#include <cmath>

#include "vec.h"

namespace headway {

void rms_norm(Pool& pool, const float* x, const float* weight, float epsilon, int64_t rows,
              int64_t width, float* out) {
  pool.for_each(rows, rows * width * 2, [&](int64_t row) {
    const float* in = x + row * width;
    const float squares = sum_in_order(width, [&](int64_t i) {
      const Vec v = load(in + i, width - i);
      return v * v;
    });
    const float scale = 1.0f / std::sqrt(squares / width + epsilon);
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      store(out + row * width + i, load(in + i, left) * scale * load(weight + i, left), left);
    }
  });
}

}  // namespace headway
