#include "attention.h"
#include "device.h"

namespace headway {
namespace {

constexpr int kThreads = 256;

// A block for each row; a thread takes elements i and half + i of a head.
__global__ void rotary_kernel(const Attention a, const float* rotation) {
  const int64_t row = blockIdx.x;
  if (row >= a.batch.rows) return;
  const KvCache& cache = a.cache;
  const int half = cache.head_size / 2, all_heads = a.heads + 2 * cache.kv_heads;
  const Place place = a.batch.places[row];
  const float* angles = rotation + int64_t(place.position) * cache.head_size;

  for (int pair = threadIdx.x; pair < all_heads * half; pair += kThreads) {
    const int head = pair / half, i = pair % half;
    float* own = a.qkv + (row * all_heads + head) * cache.head_size + i;
    float first = own[0], second = own[half];
    if (head < a.heads + cache.kv_heads) {
      const float cosine = angles[i], sine = angles[half + i];
      const float turned = first * cosine - second * sine;
      second = second * cosine + first * sine;
      first = turned;
    }
    if (head < a.heads) {
      own[0] = first;
      own[half] = second;
    } else {  // Values follow keys in a block, as they do in qkv.
      Bf16* to = cache.key(place.block, head - a.heads, place.position) + i;
      to[0] = narrow(first);
      to[half] = narrow(second);
    }
  }
}

}  // namespace

void rotate_and_cache(cudaStream_t stream, const Attention& attention, const float* rotation) {
  const dim3 grid(bucket(attention.batch.rows));
  Launch{"rotary", stream, grid, kThreads}(rotary_kernel, attention, rotation);
}

}  // namespace headway
