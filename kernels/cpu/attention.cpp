#include "attention.h"

#include <limits>
#include <vector>

#include "attention_queries.h"
#include "rotary.h"

namespace headway {
namespace {

constexpr int64_t kMostScores =
    1 << 20;  // Of a run, unless it is one tile. Each thread keeps them.
constexpr int kLeastThreadRuns = 4;

// The queries in a run, for a sequence that has `queries` to each KV head and sees `seen`
// positions.
int64_t run_size(int64_t queries, int64_t seen, int64_t thread_queries) {
  if (queries <= 2 * kTileRows) return kFewQueries;
  const int64_t most =
      std::min({int64_t{kManyQueries}, kMostScores / seen, thread_queries / kLeastThreadRuns});
  return std::max<int64_t>(most / kTileRows, 1) * kTileRows;
}

}  // namespace

template <class T>
void rotate_and_cache(Pool& pool, float* qkv, int64_t heads, const float* rotation,
                      int64_t rotary_size, const Sequences& sequences, KvCache<T> cache) {
  const int64_t size = cache.head_size, width = (heads + 2 * cache.kv_heads) * size;
  const int64_t rows = sequences.row_starts[sequences.count];
  pool.for_each(rows, rows * width * 8, [&](int64_t row) {
    const int64_t position = sequences.positions[row], offset = position % cache.block_size;
    const int64_t block = sequences.blocks_of(row)[position / cache.block_size];
    float* own = qkv + row * width;
    for (int64_t head = 0; head < heads + cache.kv_heads; ++head) {
      rotate(own + head * size, rotation + position * rotary_size, rotary_size / 2);
    }
    for (int64_t head = 0; head < cache.kv_heads; ++head) {
      const float *key = own + (heads + head) * size, *value = key + cache.kv_heads * size;
      T *keys = cache.keys(block, head) + offset,
        *values = cache.values(block, head) + offset * size;
      for (int64_t d = 0; d < size; d += kLanes) {
        const int64_t count = std::min<int64_t>(kLanes, size - d);
        T lanes[kLanes];
        store(lanes, load(value + d, count));
        const Vec stored = load(lanes);
        const auto finite = stored * 0.0f == 0.0f;
        store(values + d, finite ? stored : Vec{}, count);
        store(lanes,
              finite ? load(key + d, count) : splat(std::numeric_limits<float>::quiet_NaN()));
        for (int64_t i = 0; i < count; ++i) keys[(d + i) * cache.block_size] = lanes[i];
      }
    }
  });
}

template <class T>
void attend(Pool& pool, const float* qkv, int64_t heads, float scale, const float* sinks,
            const Sequences& sequences, KvCache<T> cache, float* out) {
  const int64_t group = heads / cache.kv_heads;
  const int64_t thread_queries = sequences.row_starts[sequences.count] * heads / pool.threads();
  const auto seen_by = [&](int64_t query) {
    return sequences.positions[query / group] + 1 - sequences.first_seen(query / group);
  };
  std::vector<QueryRun> runs;
  int64_t work = 0;
  for (int64_t head = 0; head < cache.kv_heads; ++head) {
    for (int64_t s = 0; s < sequences.count; ++s) {
      const int64_t begin = sequences.row_starts[s] * group,
                    end = sequences.row_starts[s + 1] * group;
      if (begin == end) continue;
      const int64_t size = run_size(end - begin, seen_by(end - 1), thread_queries);
      for (int64_t first = begin; first < end; first += size) {
        runs.push_back({s, head, first, int(std::min(size, end - first))});
        work += seen_by(first) * cache.head_size * 2 * size;
      }
    }
  }
  const Attention<T> attention{qkv, heads, scale, sinks, sequences, cache, out};
  pool.for_each(runs.size(), work, [&](int64_t i) {
    const Queries<T> queries(attention, runs[i]);
    if (queries.count() <= kFewQueries) return attend_few(queries);
    attend_many(queries);
  });
}

template void rotate_and_cache(Pool&, float*, int64_t, const float*, int64_t, const Sequences&,
                               KvCache<float>);
template void rotate_and_cache(Pool&, float*, int64_t, const float*, int64_t, const Sequences&,
                               KvCache<Bf16>);
template void rotate_and_cache(Pool&, float*, int64_t, const float*, int64_t, const Sequences&,
                               KvCache<F16>);
template void attend(Pool&, const float*, int64_t, float, const float*, const Sequences&,
                     KvCache<float>, float*);
template void attend(Pool&, const float*, int64_t, float, const float*, const Sequences&,
                     KvCache<Bf16>, float*);
template void attend(Pool&, const float*, int64_t, float, const float*, const Sequences&,
                     KvCache<F16>, float*);

}  // namespace headway
