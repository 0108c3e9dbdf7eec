// Vector lanes are heads, which all see the same latents. A task is some heads of one row, and
// walks that row's positions in order, so nothing else in the batch can show in a result.
#include "latent.h"

#include <limits>

#include "rotary.h"

namespace headway {
namespace {

constexpr int kStretch = 48;        // Positions between two updates of the running softmax.
constexpr int64_t kSliceRows = 64;  // Rows at a time, which limits the scratch memory.
static_assert(kStretch % kTileRows == 0);

int64_t slot_of(const int32_t* blocks, int64_t block_size, int64_t position) {
  return blocks[position / block_size] * block_size + position % block_size;
}

template <class From, class To>
void convert(const From* from, int64_t width, To* to) {
  int64_t d = 0;
  for (; d + kLanes <= width; d += kLanes) store(to + d, load(from + d));
  if (d < width) store(to + d, load(from + d, width - d), width - d);
}

template <class T>
void cache_latent(const LatentHeads& heads, const LatentBatch& batch, int64_t row, T* cache) {
  const int64_t width = heads.width(), position = batch.sequences.positions[row];
  thread_local Scratch scratch;
  float* latent = scratch.floats(width);
  std::copy_n(batch.latents + row * width, width, latent);
  rotate(latent + heads.rank(), batch.rotation + position * heads.rotary_size,
         heads.rotary_size / 2);
  T* to = cache + slot_of(batch.sequences.blocks_of(row), batch.block_size, position) * width;
  convert(latent, width, to);
}

// c[r] = keep * c[r] + the sum over i < count, in order, of a[r * a_stride + i * a_step] * b[i],
// for kTileRows values of r. Rows of b and c are `Vecs` vectors. With no `keep`, c is overwritten.
template <int Vecs>
__attribute__((noinline)) void multiply_lanes(const float* a, int64_t a_stride, int64_t a_step,
                                              const float* b, int64_t count, const Vec* keep,
                                              float* c) {
  Vec sums[kTileRows][Vecs];
  UNROLL for (int i = 0; i < kTileRows * Vecs; ++i) {
    sums[i / Vecs][i % Vecs] = keep ? load(c + i * kLanes) * keep[i % Vecs] : Vec{};
  }
  for (int64_t i = 0; i < count; ++i, a += a_step, b += Vecs * kLanes) {
    Vec lanes[Vecs];
    UNROLL for (int v = 0; v < Vecs; ++v) lanes[v] = load(b + v * kLanes);
    UNROLL for (int r = 0; r < kTileRows; ++r) {
      const Vec value = splat(a[r * a_stride]);
      UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = fma(value, lanes[v], sums[r][v]);
    }
  }
  UNROLL for (int i = 0; i < kTileRows * Vecs; ++i) store(c + i * kLanes, sums[i / Vecs][i % Vecs]);
}

// A running softmax in each lane.
struct LaneSoftmax {
  Vec best = splat(-std::numeric_limits<float>::infinity()), total = {};

  // Turns `count` vectors of scores into numerators. Returns what earlier sums must be scaled by.
  Vec add(float* scores, int64_t stride, int64_t count, float scale) {
    const Vec before = best;
    for (int64_t i = 0; i < count; ++i) {
      const Vec score = load(scores + i * stride);
      best = score > best ? score : best;
    }
    const Vec keep = exp((before - best) * scale);
    total *= keep;
    for (int64_t i = 0; i < count; ++i) {
      const Vec numerator = exp((load(scores + i * stride) - best) * scale);
      store(scores + i * stride, numerator);
      total += numerator;
    }
    return keep;
  }
};

// For one row's heads from `first` on. `absorbed` has the first one's query in the latents' space,
// and each next one's `stride` further. Their weighted latents replace them.
template <int Vecs, class T>
void attend_heads(const LatentHeads& heads, const LatentBatch& batch, const T* cache, int64_t row,
                  int64_t first, float* absorbed, int64_t stride) {
  constexpr int kHeads = Vecs * kLanes;
  const int64_t rank = heads.rank(), width = heads.width(), rotary_size = heads.rotary_size;
  const int64_t own = std::min<int64_t>(kHeads, heads.count - first);
  const int64_t position = batch.sequences.positions[row], tall = round_up(rank, kTileRows);

  // Tiles are always whole. What they make of rows past the end is never used.
  thread_local Scratch scratch;
  float* queries = scratch.floats((width + tall + kStretch) * kHeads + kStretch * width + kTileRows);
  float* outputs = queries + width * kHeads;    // [tall, kHeads], as queries are [width, kHeads].
  float* scores = outputs + tall * kHeads;      // [kStretch, kHeads]
  float* latents = scores + kStretch * kHeads;  // [kStretch, width]
  std::fill(queries, scores, 0.0f);
  for (int64_t head = 0; head < own; ++head) {
    float* query = latents;  // They are not yet in use.
    const float* end = batch.queries + (row * heads.count + first + head + 1) * heads.query_size();
    std::copy_n(absorbed + head * stride, rank, query);
    std::copy(end - rotary_size, end, query + rank);
    rotate(query + rank, batch.rotation + position * rotary_size, rotary_size / 2);
    for (int64_t d = 0; d < width; ++d) queries[d * kHeads + head] = query[d];
  }

  const int32_t* blocks = batch.sequences.blocks_of(row);
  LaneSoftmax softmax[Vecs];
  for (int64_t start = 0; start <= position; start += kStretch) {
    const int64_t count = std::min<int64_t>(kStretch, position + 1 - start);
    for (int64_t i = 0; i < count; ++i) {
      const T* latent = cache + slot_of(blocks, batch.block_size, start + i) * width;
      convert(latent, width, latents + i * width);
    }
    for (int64_t i = 0; i < count; i += kTileRows) {
      multiply_lanes<Vecs>(latents + i * width, width, 1, queries, width, nullptr, scores + i * kHeads);
    }
    Vec keep[Vecs];
    for (int v = 0; v < Vecs; ++v) {
      keep[v] = softmax[v].add(scores + v * kLanes, kHeads, count, heads.scale);
    }
    for (int64_t d = 0; d < rank; d += kTileRows) {
      multiply_lanes<Vecs>(latents + d, 1, width, scores, count, keep, outputs + d * kHeads);
    }
  }

  for (int64_t d = 0; d < rank; ++d) {
    float* sums = outputs + d * kHeads;
    for (int v = 0; v < Vecs; ++v) store(sums + v * kLanes, load(sums + v * kLanes) / softmax[v].total);
  }
  for (int64_t head = 0; head < own; ++head) {
    for (int64_t d = 0; d < rank; ++d) absorbed[head * stride + d] = outputs[d * kHeads + head];
  }
}

template <class T>
void attend_slice(Pool& pool, const LatentHeads& heads, const LatentBatch& batch, const T* cache,
                  int64_t first_row, int64_t rows) {
  const int64_t rank = heads.rank(), plain_size = heads.key_up.depth;
  const int64_t value_size = heads.value_up.columns;
  thread_local Scratch scratch;
  float* absorbed = scratch.floats(heads.count * rows * (rank + plain_size));  // [heads, rows, rank]
  float* plain = absorbed + heads.count * rows * rank;  // [heads, rows, plain_size]

  std::vector<int32_t> out_rows(rows);
  int64_t work = 0;
  for (int64_t row = 0; row < rows; ++row) {
    out_rows[row] = row * heads.count;
    work += (batch.sequences.positions[first_row + row] + int64_t{1}) * heads.count * 2 * rank;
  }
  std::vector<Product> into_latents, into_values;
  for (int64_t head = 0; head < heads.count; ++head) {
    float *own_plain = plain + head * rows * plain_size, *own = absorbed + head * rows * rank;
    const int64_t first = first_row * heads.count + head;
    for (int64_t row = 0; row < rows; ++row) {
      const float* query = batch.queries + (first + row * heads.count) * heads.query_size();
      std::copy_n(query, plain_size, own_plain + row * plain_size);
    }
    into_latents.push_back({heads.key_up.at(head), own_plain, own, rows});
    into_values.push_back({heads.value_up.at(head), own, batch.out + first * value_size, rows,
                           nullptr, out_rows.data()});
  }

  multiply(pool, into_latents);
  const int64_t row_tasks = ceil_div(heads.count, 2 * kLanes);
  pool.for_each(rows * row_tasks, work, [&](int64_t task) {
    const int64_t row = task / row_tasks, head = task % row_tasks * 2 * kLanes;
    const auto run = heads.count - head > kLanes ? attend_heads<2, T> : attend_heads<1, T>;
    run(heads, batch, cache, first_row + row, head, absorbed + (head * rows + row) * rank, rows * rank);
  });
  multiply(pool, into_values);
}

}  // namespace

template <class T>
void attend_latent(Pool& pool, const LatentHeads& heads, const LatentBatch& batch, T* cache, int stages) {
  const int64_t rows = batch.sequences.row_starts[batch.sequences.count];
  if (stages & kCache) {
    pool.for_each(rows, rows * heads.width() * 8,
                [&](int64_t row) { cache_latent(heads, batch, row, cache); });
  }
  if (!(stages & kAttend)) return;
  for (int64_t first = 0; first < rows; first += kSliceRows) {
    attend_slice<T>(pool, heads, batch, cache, first, std::min(kSliceRows, rows - first));
  }
}

template void attend_latent(Pool&, const LatentHeads&, const LatentBatch&, float*, int);
template void attend_latent(Pool&, const LatentHeads&, const LatentBatch&, Bf16*, int);
template void attend_latent(Pool&, const LatentHeads&, const LatentBatch&, F16*, int);

}  // namespace headway
