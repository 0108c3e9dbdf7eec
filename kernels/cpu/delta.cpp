// A task is one value head of one sequence, and takes its rows in order. Vector lanes are the
// columns of the head's matrix, so every sum over a key's elements runs in order within one lane.
#include "delta.h"

#include <cmath>

#include "vec.h"

namespace headway {
namespace {

constexpr int kStripColumns = 32, kStripVecs = kStripColumns / kLanes;
constexpr int kRunRows = 32;  // A strip stays in the nearest cache for this many rows.

inline Vec silu(Vec x) { return x * sigmoid(x); }

// log(1 + e^x). With y = e^-|x|, log(1 + y) is 2 atanh(y / (2 + y)), whose series falls quickly.
inline Vec softplus(Vec x) {
  const Vec y = exp(x < 0.0f ? x : -x), z = y / (2.0f + y);
  Vec series = splat(2.0f / 15);
  UNROLL for (int n = 13; n > 0; n -= 2) series = fma(series, z * z, splat(2.0f / n));
  return fma(series, z, x < 0.0f ? Vec{} : x);
}

// Scales x to the given length.
void normalise(float* x, int64_t size, float length) {
  const float scale = length / std::sqrt(sum_of_squares(x, size) + kL2Epsilon);
  for (int64_t i = 0; i < size; i += kLanes) store(x + i, load(x + i, size - i) * scale, size - i);
}

// Up to kRunRows rows of one head, as the delta rule takes them.
struct Run {
  int64_t first, rows;
  float *queries, *keys;  // [rows, key_size]
  float* values;          // [rows, value_size]
  float decays[kRunRows], betas[kRunRows];
};

class DeltaHead {
 public:
  DeltaHead(const Delta& delta, int sequence, int head)
      : delta_(delta),
        shape_(delta.shape),
        head_(head),
        group_(shape_.value_heads / shape_.key_heads),
        first_row_(delta.slots.row_starts[sequence]),
        end_row_(delta.slots.row_starts[sequence + 1]),
        query_channel_(int64_t{head / group_} * shape_.key_size),
        key_channel_(shape_.key_width + query_channel_),
        value_channel_(2 * shape_.key_width + int64_t{head} * shape_.value_size),
        matrix_size_(int64_t{shape_.key_size} * shape_.value_size),
        source_(slot(delta.slots.sources[sequence])) {}

  void compute() const {
    thread_local Scratch scratch;
    float* spare = scratch.floats(matrix_size_ + kRunRows * (2 * shape_.key_size + shape_.value_size));
    if (!source_) std::fill_n(spare, matrix_size_, 0.0f);
    const float* matrix = source_ ? source_ + head_ * matrix_size_ : spare;
    Run run{};
    run.queries = spare + matrix_size_;
    run.keys = run.queries + kRunRows * shape_.key_size;
    run.values = run.keys + kRunRows * shape_.key_size;
    for (run.first = first_row_; run.first < end_row_; run.first += kRunRows) {
      run.rows = std::min<int64_t>(kRunRows, end_row_ - run.first);
      prepare(run);
      for (int64_t column = 0; column < shape_.value_size; column += kStripColumns) {
        const bool whole = column + kStripColumns <= shape_.value_size;
        whole ? advance<true>(run, column, matrix, spare) : advance<false>(run, column, matrix, spare);
      }
      matrix = matrix_after(run.first + run.rows - 1, spare);
      for (int64_t row = run.first; row < run.first + run.rows; ++row) {
        norm_and_gate(row);
        save_tail(row);
      }
    }
  }

 private:
  float* slot(int32_t index) const {
    return index < 0 ? nullptr : delta_.states + index * shape_.state_size;
  }

  // A matrix goes straight to its row's target, and the next row reads it there.
  float* matrix_after(int64_t row, float* spare) const {
    float* target = slot(delta_.slots.targets[row]);
    return target ? target + head_ * matrix_size_ : spare;
  }

  // The convolution's input from a channel on. Rows before the sequence's first are in its source.
  const float* input(int64_t row, int64_t channel) const {
    static const float zeros[kMaxDeltaExtent] = {};
    if (row >= first_row_) return delta_.qkvz + row * shape_.input_width + channel;
    if (!source_) return zeros;
    return source_ + shape_.state_size - (first_row_ - row) * shape_.channels + channel;
  }

  void convolve(int64_t row, int64_t channel, int64_t size, float* to) const {
    for (int tap = 0; tap < shape_.taps; ++tap) {
      const float* x = input(row - (shape_.taps - 1 - tap), channel);
      const float* weights = delta_.convolution + tap * shape_.channels + channel;
      for (int64_t i = 0; i < size; i += kLanes) {
        const int64_t left = size - i;
        const Vec sum = tap == 0 ? Vec{} : load(to + i, left);
        store(to + i, fma(load(x + i, left), load(weights + i, left), sum), left);
      }
    }
    for (int64_t i = 0; i < size; i += kLanes) store(to + i, silu(load(to + i, size - i)), size - i);
  }

  void prepare(Run& run) const {
    const int64_t key_size = shape_.key_size, value_size = shape_.value_size;
    for (int64_t r = 0; r < run.rows; ++r) {
      const int64_t row = run.first + r;
      convolve(row, query_channel_, key_size, run.queries + r * key_size);
      convolve(row, key_channel_, key_size, run.keys + r * key_size);
      convolve(row, value_channel_, value_size, run.values + r * value_size);
      normalise(run.queries + r * key_size, key_size, 1.0f / std::sqrt(float(key_size)));
      normalise(run.keys + r * key_size, key_size, 1.0f);
      const float* b = delta_.ba + row * 2 * shape_.value_heads + head_;
      run.betas[r] = b[0];
      run.decays[r] = b[shape_.value_heads];
    }
    const Vec rate = exp(splat(delta_.a_log[head_]));
    for (int64_t r = 0; r < run.rows; r += kLanes) {
      store(run.betas + r, sigmoid(load(run.betas + r)));
      store(run.decays + r, exp(-rate * softplus(load(run.decays + r) + delta_.dt_bias[head_])));
    }
  }

  // Takes one strip of `matrix` through the run. A row needs a single pass over the strip, which
  // also finds what the new matrix recalls for the next row's key.
  template <bool Whole>
  __attribute__((noinline)) void advance(const Run& run, int64_t column, const float* matrix,
                                         float* spare) const {
    const int64_t key_size = shape_.key_size;
    const int64_t width = Whole ? kStripColumns : shape_.value_size - column;
    const auto get = [&](const float* p, int v) { return load(p + v * kLanes, width - v * kLanes); };
    const auto put = [&](float* p, int v, Vec x) { store(p + v * kLanes, x, width - v * kLanes); };

    const float* from = matrix + column * key_size;
    Vec recalled[kStripVecs] = {};
    for (int64_t i = 0; i < key_size; ++i) {
      const Vec key = splat(run.keys[i]);
      UNROLL for (int v = 0; v < kStripVecs; ++v) {
        recalled[v] = fma(key, get(from + i * width, v), recalled[v]);
      }
    }
    for (int64_t r = 0; r < run.rows; ++r) {
      const float *queries = run.queries + r * key_size, *keys = run.keys + r * key_size;
      const float* next_keys = r + 1 < run.rows ? keys + key_size : keys;
      const float* values = run.values + r * shape_.value_size + column;
      float* to = matrix_after(run.first + r, spare) + column * key_size;
      const Vec decay = splat(run.decays[r]);
      Vec change[kStripVecs], read[kStripVecs] = {};
      UNROLL for (int v = 0; v < kStripVecs; ++v) {
        change[v] = (get(values, v) - recalled[v] * decay) * run.betas[r];
        recalled[v] = Vec{};
      }
      for (int64_t i = 0; i < key_size; ++i) {
        const Vec query = splat(queries[i]), key = splat(keys[i]), next_key = splat(next_keys[i]);
        UNROLL for (int v = 0; v < kStripVecs; ++v) {
          const Vec cell = fma(key, change[v], get(from + i * width, v) * decay);
          put(to + i * width, v, cell);
          read[v] = fma(query, cell, read[v]);
          recalled[v] = fma(next_key, cell, recalled[v]);
        }
      }
      UNROLL for (int v = 0; v < kStripVecs; ++v) put(output(run.first + r) + column, v, read[v]);
      from = to;
    }
  }

  float* output(int64_t row) const {
    return delta_.out + (row * shape_.value_heads + head_) * shape_.value_size;
  }

  void norm_and_gate(int64_t row) const {
    const int64_t size = shape_.value_size;
    const float* z = input(row, value_channel_ + shape_.value_width);
    float* out = output(row);
    const float scale = 1.0f / std::sqrt(sum_of_squares(out, size) / size + delta_.epsilon);
    for (int64_t i = 0; i < size; i += kLanes) {
      const int64_t left = size - i;
      const Vec normed = load(out + i, left) * scale * load(delta_.norm + i, left);
      store(out + i, normed * silu(load(z + i, left)), left);
    }
  }

  // The first value head of each key head saves the query's and the key's channels.
  void save_tail(int64_t row) const {
    float* target = slot(delta_.slots.targets[row]);
    for (int age = 0; target && age < shape_.taps - 1; ++age) {
      float* to = target + shape_.state_size - (age + 1) * shape_.channels;
      const auto save = [&](int64_t channel, int64_t size) {
        std::copy_n(input(row - age, channel), size, to + channel);
      };
      save(value_channel_, shape_.value_size);
      if (head_ % group_ != 0) continue;
      save(query_channel_, shape_.key_size);
      save(key_channel_, shape_.key_size);
    }
  }

  const Delta& delta_;
  const DeltaShape shape_;
  const int head_, group_;
  const int64_t first_row_, end_row_, query_channel_, key_channel_, value_channel_, matrix_size_;
  const float* const source_;
};

}  // namespace

void gated_delta(Pool& pool, const Delta& delta) {
  const int64_t heads = delta.shape.value_heads, rows = delta.slots.row_starts[delta.slots.count];
  pool.for_each(delta.slots.count * heads, rows * delta.shape.state_size * 4,
                [&](int64_t task) { DeltaHead(delta, task / heads, task % heads).compute(); });
}

}  // namespace headway
