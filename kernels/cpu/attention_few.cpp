// Attention for decoding, where memory is the limit: one tile of queries reads the cache in place.
#include "attention_queries.h"

namespace headway {
namespace {

// The processor follows a block that is longer than this by itself.
constexpr int64_t kAheadPositions = 32;

// sums[r] += the sum over i < count, in order, of a[i][r] * b[i], where b[i] is one span.
template <int Rows, class T>
inline void accumulate_spans(Vec (&sums)[Rows][kSpanVecs], const float* a, int64_t a_row_stride,
                             int64_t a_step, const T* b, int64_t b_step, int64_t count) {
  for (int64_t i = 0; i < count; ++i, a += a_step, b += b_step) {
    Vec span[kSpanVecs];
  UNROLL for (int v = 0; v < kSpanVecs; ++v) span[v] = load(b + v * kLanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec value = splat(a[r * a_row_stride]);
      UNROLL for (int v = 0; v < kSpanVecs; ++v) sums[r][v] = fma(value, span[v], sums[r][v]);
    }
  }
}

template <int Rows, class T>
void attend_tile(const Queries<T>& queries) {
  const int64_t size = queries.head_size(), block_size = queries.block_size();
  const int64_t first = queries.first(0), length = queries.length(), blocks = queries.blocks();
  // An odd number of spans spreads the rows over the cache's sets. Vector stores may run two spans
  // past the length.
  const int64_t stride = ((ceil_div(length, kSpan) + 2) | 1) * kSpan, width = round_up(size, kSpan);
  float* scores = attention_scratch().floats(Rows * (stride + 2 * width));  // [Rows, stride]
  float* gathered = scores + Rows * stride;  // [size, Rows]
  float* outputs = gathered + Rows * width;  // [width / kSpan, Rows, kSpan]
  for (int r = 0; r < Rows; ++r) {
    const float* query = queries.query(r);
    for (int64_t d = 0; d < size; ++d) gathered[d * Rows + r] = query[d];
  }

  const int64_t ahead = ceil_div(kAheadPositions, block_size);
  const int64_t fetched = std::min(block_size, kAheadPositions);

  // Lanes past the end of a block hold rubbish, which the next block's scores or the mask replace.
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t start = queries.start(block), next = block + ahead;
    // After the last keys come the first values.
    prefetch_run(next < blocks ? queries.keys(next) : queries.values(next % blocks), size * fetched);
    const T* keys = queries.keys(block);
    for (int64_t key = 0; key < std::min(block_size, length - start); key += kSpan) {
      Vec sums[Rows][kSpanVecs] = {};
      accumulate_spans(sums, gathered, 1, Rows, keys + key, block_size, size);
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int v = 0; v < kSpanVecs; ++v) {
          store(scores + r * stride + start + key + v * kLanes, sums[r][v]);
        }
      }
    }
  }

  float totals[Rows];
  for (int r = 0; r < Rows; ++r) {
    float* own = scores + r * stride;
    Softmax softmax = queries.softmax(r);
    softmax.observe(own, 0, round_up(length, kSpan));
    softmax.settle();
    softmax.exponentiate(own, round_up(length, kSpan), own);
    totals[r] = softmax.denominator();
  }

  // One pass over the values, with the sums kept in memory between blocks.
  std::fill_n(outputs, Rows * width, 0.0f);
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t start = queries.start(block);
    const int64_t from = std::max(start, first), count = std::min(start + block_size, length) - from;
    const T* values = queries.values(block) + (from - start) * size;
    const T* next = queries.values(std::min(block + ahead, blocks - 1));
    for (int64_t d = 0; d < size; d += kSpan) {
      prefetch_run(next + d * fetched, std::min<int64_t>(kSpan, size - d) * fetched);
      Vec sums[Rows][kSpanVecs];
      float* kept = outputs + d * Rows;
      UNROLL for (int i = 0; i < Rows * kSpanVecs; ++i) sums[i / kSpanVecs][i % kSpanVecs] = load(kept + i * kLanes);
      accumulate_spans(sums, scores + from, stride, 1, values + d, size, count);
      UNROLL for (int i = 0; i < Rows * kSpanVecs; ++i) store(kept + i * kLanes, sums[i / kSpanVecs][i % kSpanVecs]);
    }
  }
  for (int r = 0; r < Rows; ++r) {
    float* own = queries.output(r);
    for (int64_t d = 0; d < size; d += kLanes) {
      store(own + d, load(outputs + d / kSpan * kSpan * Rows + r * kSpan + d % kSpan) / totals[r], size - d);
    }
  }
}

}  // namespace

template <class T>
void attend_few(const Queries<T>& queries) {
  with_constant<kFewQueries>(queries.count(), [&](auto rows) { attend_tile<rows.value>(queries); });
}

template void attend_few(const Queries<float>&);
template void attend_few(const Queries<Bf16>&);
template void attend_few(const Queries<F16>&);

}  // namespace headway
