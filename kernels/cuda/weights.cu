#include "weights.h"

#include "device.h"

namespace headway {
namespace {

constexpr int kThreads = 128;

// Where a strip keeps element [row][k]. 16 bytes are one lane's operand of one instruction. Of
// each 32 in depth, a lane takes 8 adjacent ones over two instructions, so that its share of the
// activations is 16 plain bytes too.
__device__ int place_in_strip(int row, int k) {
  const int instruction = k % kStep / 32 * 2 + k % 8 / 4, lane = row % 8 * 4 + k % 32 / 8;
  const int word = k % 4 / 2 * 2 + row / 8;
  return k / kStep * kPanelStep + ((instruction * kWarp + lane) * 4 + word) * 2 + k % 2;
}

__global__ void pack_kernel(const Bf16* rows, Weights weights) {
  const int column = blockIdx.x % weights.columns, up = blockIdx.x / weights.columns;
  const Bf16* from = rows + (int64_t(blockIdx.y) * gridDim.x + blockIdx.x) * weights.depth;
  Bf16* strip = weights.strip(blockIdx.y, column / weights.strip_columns());
  const int row = column % weights.strip_columns() + up * 8;
  for (int k = threadIdx.x; k < weights.depth; k += kThreads) {
    strip[place_in_strip(row, k)] = from[k];
  }
}

__global__ void embed_kernel(Weights table, const int32_t* ids, int rows, float scale, float* out) {
  const int row = blockIdx.x;
  if (row >= rows) return;
  const Bf16* strip = table.strip(0, ids[row] / kStripRows);
  for (int k = threadIdx.x; k < table.depth; k += kThreads) {
    out[int64_t(row) * table.depth + k] =
        widen(strip[place_in_strip(ids[row] % kStripRows, k)]) * scale;
  }
}

}  // namespace

void pack(cudaStream_t stream, const Bf16* rows, int count, Weights weights) {
  const size_t bytes = (weights.strip(count, 0) - weights.data) * sizeof(Bf16);
  check(cudaMemsetAsync(weights.data, 0, bytes, stream), "pack");
  const dim3 grid(weights.columns * (weights.gated ? 2 : 1), count);
  Launch{"pack", stream, grid, kThreads}(pack_kernel, rows, weights);
}

void embed(cudaStream_t stream, Weights table, const int32_t* ids, int rows, float scale,
           float* out) {
  Launch{"embed", stream, dim3(bucket(rows)), kThreads}(embed_kernel, table, ids, rows, scale, out);
}

}  // namespace headway
