// One task of attention: some queries that share a KV head, and the positions that they see.
#pragma once

#include "attention.h"
#include "softmax.h"

namespace headway {

// The arguments of `attend`.
template <class T>
struct Attention {
  const float* qkv;
  int64_t heads;
  float scale;
  const float* sinks;
  const Sequences& sequences;
  KvCache<T> cache;
  float* out;
};

// With g query heads to a KV head, query q of a batch is member q % g of that group, in row q / g.
struct QueryRun {
  int64_t sequence, kv_head, first;
  int count;
};

// Its positions count from an origin before the first that any query sees. That is a whole number
// of spans, so it moves no term of a sum.
template <class T>
class Queries {
 public:
  Queries(const Attention<T>& attention, const QueryRun& run)
      : attention_(attention), run_(run), group_(attention.heads / attention.cache.kv_heads) {
    const Sequences& sequences = attention.sequences;
    const int64_t block_size = attention.cache.block_size;
    const int64_t first_block = sequences.first_seen(row(0)) / block_size;
    origin_ = first_block * block_size / kSpan * kSpan;
    first_start_ = first_block * block_size - origin_;
    blocks_ = sequences.block_ids + sequences.block_starts[run.sequence] + first_block;
  }

  int count() const { return run_.count; }
  int64_t head_size() const { return attention_.cache.head_size; }
  int64_t block_size() const { return attention_.cache.block_size; }

  // Query q sees the positions [first(q), end(q)), and all together see none from length() on.
  int64_t first(int q) const { return attention_.sequences.first_seen(row(q)) - origin_; }
  int64_t end(int q) const { return attention_.sequences.positions[row(q)] + 1 - origin_; }
  int64_t length() const { return end(run_.count - 1); }

  // Block 0 holds first(0).
  int64_t blocks() const { return ceil_div(length() - first_start_, block_size()); }
  int64_t start(int64_t block) const { return first_start_ + block * block_size(); }
  int64_t block_at(int64_t position) const { return (position - first_start_) / block_size(); }
  const T* keys(int64_t block) const { return attention_.cache.keys(blocks_[block], run_.kv_head); }
  const T* values(int64_t block) const {
    return attention_.cache.values(blocks_[block], run_.kv_head);
  }

  const float* query(int q) const {
    const int64_t row_heads = attention_.heads + 2 * attention_.cache.kv_heads;
    return attention_.qkv + (row(q) * row_heads + head(q)) * head_size();
  }
  float* output(int q) const {
    return attention_.out + (row(q) * attention_.heads + head(q)) * head_size();
  }

  Softmax softmax(int q) const {
    const float* sinks = attention_.sinks;
    return {first(q), end(q), attention_.scale, sinks ? sinks + head(q) : nullptr};
  }

 private:
  int64_t row(int q) const { return (run_.first + q) / group_; }
  int64_t head(int q) const { return run_.kv_head * group_ + (run_.first + q) % group_; }

  const Attention<T>& attention_;
  const QueryRun run_;
  const int64_t group_;
  int64_t origin_, first_start_;
  const int32_t* blocks_;
};

// Blocks lie anywhere in the cache, so the processor cannot guess which comes next.
template <class T>
inline void prefetch_run(const T* run, int64_t elements) {
  for (int64_t i = 0; i < elements; i += 64 / sizeof(T)) prefetch(uintptr_t(run + i));
  asm volatile("");  // Or GCC would delete the calls to a function that only calls this one.
}

// It grows with the context, so a thread keeps one for tiles of every shape.
inline Scratch& attention_scratch() {
  thread_local Scratch scratch;
  return scratch;
}

// Two ways to the same bits. A score is one chain of multiply-adds along the head, and an output
// one along the positions.
constexpr int kFewQueries = std::min(kTileRows, kAccumulators / kSpanVecs);
template <class T>
void attend_few(const Queries<T>& queries);  // Up to kFewQueries.

constexpr int kManyQueries = 96;
template <class T>
void attend_many(const Queries<T>& queries);  // Up to kManyQueries.

}  // namespace headway
