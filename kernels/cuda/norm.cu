#include "norm.h"

#include <algorithm>

#include "device.h"

namespace headway {
namespace {

// A block for each run.
__global__ void norm_kernel(const Norm n) {
  if (int(blockIdx.x) >= n.rows) return;
  const int first = blockIdx.y * n.width;
  const int64_t start = int64_t(blockIdx.x) * n.stride + first;
  const float* x = n.x + start;
  float squares = 0;
  for (int i = threadIdx.x; i < n.width; i += blockDim.x) squares = fmaf(x[i], x[i], squares);
  const float scale = 1.0f / sqrtf(reduce_block(squares, Sum{}) / n.width + n.epsilon);
  for (int i = threadIdx.x; i < n.width; i += blockDim.x) {
    n.out[start + i] = x[i] * scale * n.weight[first + i];
  }
}

}  // namespace

void rms_norm(cudaStream_t stream, const Norm& norm) {
  // The thread count fixes the order of the sum, so only the width may decide it.
  const int threads = std::min(round_up(ceil_div(norm.width, 4), kWarp), 512);
  const dim3 grid(bucket(norm.rows), norm.runs);
  Launch{"norm", stream, grid, threads, kReduceBytes}(norm_kernel, norm);
}

}  // namespace headway
