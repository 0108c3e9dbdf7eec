// Attention for prompts, where arithmetic is the limit. A stretch of keys or values is widened to
// float32 once, and then serves several tiles of queries, which have the shape of a product's.
// A long prompt's scores outgrow the L2 cache, so each is written once and read once, in order.
#include "attention_queries.h"

namespace headway {
namespace {

constexpr int kWidened = 32;  // The positions of a stretch.
constexpr int kTileWidth = 2 * kLanes;
constexpr int kKeyStride = kWidened + kSpan;  // A block's last vector may run past the stretch.

// A matrix of floats, whose element (row, i) is at data[row * row_stride + i * step].
struct Strided {
  const float* data;
  int64_t row_stride, step;
};

// out[r] (+)= the sum over i < count, in order, of a(r, i) * b[i], for kTileWidth columns.
template <int Rows, bool Accumulate>
__attribute__((noinline)) void multiply_tile(const Strided& a, const float* b, int64_t b_step,
                                             int64_t count, float* out, int64_t out_stride) {
  Vec low[Rows], high[Rows];
  const float* column = a.data;
  UNROLL for (int r = 0; r < Rows; ++r) {
    low[r] = Accumulate ? load(out + r * out_stride) : Vec{};
    high[r] = Accumulate ? load(out + r * out_stride + kLanes) : Vec{};
  }
  UNROLL_4 for (int64_t i = 0; i < count; ++i, b += b_step, column += a.step) {
    const Vec b_low = load(b), b_high = load(b + kLanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      fma_pair(column[r * a.row_stride], b_low, b_high, low[r], high[r]);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    store(out + r * out_stride, low[r]);
    store(out + r * out_stride + kLanes, high[r]);
  }
}

template <class T>
void widen_spans(const T* from, int64_t from_step, int64_t count, float* to, int64_t to_step) {
  UNROLL_4 for (int64_t i = 0; i < count; ++i) {
    UNROLL for (int v = 0; v < kSpan; v += kLanes) store(to + i * to_step + v, load(from + i * from_step + v));
  }
}

// Some consecutive queries, which see nothing outside the positions [first, end).
struct QueryTile {
  int query, rows;
  int64_t first, end;

  bool sees_stretch(int64_t start) const { return start < end && first < start + kWidened; }
};

template <class T>
class ManyQueries {
 public:
  explicit ManyQueries(const Queries<T>& queries)
      : queries_(queries), size_(queries.head_size()), width_(round_up(size_, std::max(kTileWidth, kSpan))),
        length_(queries.length()) {
    const int count = queries.count();
    const int64_t scores = count * round_up(length_, kWidened);
    scores_ = attention_scratch().floats(scores + 2 * count * width_ + width_ * kKeyStride);
    gathered_ = scores_ + scores;
    outputs_ = gathered_ + count * width_;
    widened_ = outputs_ + count * width_;
    for (int query = 0; query < count; query += kTileRows) {
      const int rows = std::min(kTileRows, count - query);
      tiles_.push_back({query, rows, queries.first(query), queries.end(query + rows - 1)});
    }
    softmaxes_.reserve(count);
    for (int q = 0; q < count; ++q) softmaxes_.push_back(queries.softmax(q));
  }

  void attend() {
    gather_queries();
    for (int64_t start = 0; start < length_; start += kWidened) score(start);
    for (Softmax& softmax : softmaxes_) softmax.settle();
    std::fill_n(outputs_, queries_.count() * width_, 0.0f);
    for (int64_t start = 0; start < length_; start += kWidened) weigh_values(start);
    for (int q = 0; q < queries_.count(); ++q) {
      float* own = queries_.output(q);
      const float total = softmaxes_[q].denominator();
      for (int64_t d = 0; d < size_; d += kLanes) {
        store(own + d, load(outputs_ + q * width_ + d) / total, size_ - d);
      }
    }
  }

 private:
  void gather_queries() {
    for (const QueryTile& tile : tiles_) {
      for (int r = 0; r < tile.rows; ++r) {
        const float* query = queries_.query(tile.query + r);
        float* to = gathered_ + tile.query * size_ + r;
        for (int64_t d = 0; d < size_; ++d) to[d * tile.rows] = query[d];
      }
    }
  }

  // Calls visit(block, offset in it, offset in the stretch, positions) for the stretch's blocks.
  template <class Visit>
  void for_each_block(int64_t start, Visit visit) const {
    const int64_t end = std::min(start + kWidened, length_);
    for (int64_t at = std::max(start, queries_.first(0)); at < end;) {
      const int64_t block = queries_.block_at(at), next = std::min(queries_.start(block + 1), end);
      visit(block, at - queries_.start(block), at - start, next - at);
      at = next;
    }
  }

  // One of `parts` shares of the keys or values that the next stretch widens.
  void prefetch_next(int64_t start, bool keys, int part, int parts) const {
    const int64_t first_d = size_ * part / parts, end_d = size_ * (part + 1) / parts;
    for_each_block(start + kWidened, [&](int64_t block, int64_t offset, int64_t, int64_t count) {
      const T* run = (keys ? queries_.keys(block) : queries_.values(block)) + offset * size_;
      prefetch_run(run + first_d * count, (end_d - first_d) * count);
    });
  }

  float* scores_of(const QueryTile& tile, int64_t start) const {
    return scores_ + start * queries_.count() + tile.query * kWidened;
  }

  // Columns that hold no key give rubbish, which the softmax replaces.
  void score(int64_t start) {
    const int64_t block_size = queries_.block_size();
    for_each_block(start, [&](int64_t block, int64_t offset, int64_t at, int64_t count) {
      const T* keys = queries_.keys(block) + offset;
      for (int64_t i = 0; i < count; i += kSpan) {
        widen_spans(keys + i, block_size, size_, widened_ + at + i, kKeyStride);
      }
    });
    for (const QueryTile& tile : tiles_) {
      prefetch_next(start, true, &tile - tiles_.data(), tiles_.size());
      if (!tile.sees_stretch(start)) continue;
      float* scores = scores_of(tile, start);
      for (int column = 0; column < kWidened && start + column < tile.end; column += kTileWidth) {
        with_constant<kTileRows>(tile.rows, [&](auto rows) {
          multiply_tile<rows.value, false>({gathered_ + tile.query * size_, 1, rows.value}, widened_ + column, kKeyStride, size_, scores + column, kWidened);
        });
      }
      for (int r = 0; r < tile.rows; ++r) softmaxes_[tile.query + r].observe(scores + r * kWidened, start, kWidened);
    }
  }

  void weigh_values(int64_t start) {
    for_each_block(start, [&](int64_t block, int64_t offset, int64_t at, int64_t count) {
      const T* values = queries_.values(block) + offset * size_;
      for (int64_t d = 0; d < size_; d += kSpan) {
        widen_spans(values + d, size_, count, widened_ + at * width_ + d, width_);
      }
    });
    for (const QueryTile& tile : tiles_) {
      prefetch_next(start, false, &tile - tiles_.data(), tiles_.size());
      if (!tile.sees_stretch(start)) continue;
      const float* scores = scores_of(tile, start);
      alignas(64) float numerators[kTileRows * kWidened];
      for (int r = 0; r < tile.rows; ++r) {
        prefetch_run(scores + (queries_.count() + r) * kWidened, kWidened);
        softmaxes_[tile.query + r].exponentiate(scores + r * kWidened, kWidened, numerators + r * kWidened);
      }
      const int64_t from = std::max(start, tile.first), end = std::min(start + kWidened, tile.end);
      const Strided weights{numerators + (from - start), kWidened, 1};
      for (int64_t d = 0; d < size_; d += kTileWidth) {
        with_constant<kTileRows>(tile.rows, [&](auto rows) {
          multiply_tile<rows.value, true>(weights, widened_ + (from - start) * width_ + d, width_, end - from, outputs_ + tile.query * width_ + d, width_);
        });
      }
    }
  }

  const Queries<T>& queries_;
  const int64_t size_, width_, length_;
  std::vector<QueryTile> tiles_;
  std::vector<Softmax> softmaxes_;
  float* scores_;    // [stretches, queries, kWidened]
  float* gathered_;  // For each tile, its queries as [size_, rows].
  float* outputs_;   // [queries, width_]
  float* widened_;   // Keys as [size_, kKeyStride], or values as [kWidened, width_].
};

}  // namespace

template <class T>
void attend_many(const Queries<T>& queries) {
  ManyQueries<T>(queries).attend();
}

template void attend_many(const Queries<float>&);
template void attend_many(const Queries<Bf16>&);
template void attend_many(const Queries<F16>&);

}  // namespace headway
