// The softmax of one query's attention scores, which may come a piece at a time.
#pragma once

#include <limits>

#include "vec.h"

namespace headway {

// The pieces that the query sees go to `observe`, and after `settle`, to `exponentiate` in order.
// They start and end on spans, so their lengths show in no result.
class Softmax {
 public:
  // The query sees the positions [first, end). `scale` is positive, and `sink` is one more logit,
  // or null.
  Softmax(int64_t first, int64_t end, float scale, const float* sink)
      : first_(first), end_(end), scale_(scale), sink_(sink) {}

  // `scores` are those of the positions [start, start + count). It masks the unseen ones in place.
  void observe(float* scores, int64_t start, int64_t count) {
    if (first_ > start) std::fill_n(scores, std::min(first_ - start, count), kUnseen);
    if (end_ < start + count)
      std::fill(scores + std::max<int64_t>(end_ - start, 0), scores + count, kUnseen);
    Vec best = best_;
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec own = load(scores + i);
      best = own > best ? own : best;
    }
    best_ = best;
  }

  void settle() { best_ = splat(largest_lane(best_)); }

  // An unseen position gets a numerator of 0. `numerators` may be `scores`.
  void exponentiate(const float* scores, int64_t count, float* numerators) {
    const Vec best = best_, scale = splat(scale_);
    sum_.add(count, [&](int64_t i) {
      const Vec own = exp((load(scores + i) - best) * scale);
      store(numerators + i, own);
      return own;
    });
  }

  // A sink far above every score meets the ceiling of `exp`, when the output is as good as 0.
  float denominator() const {
    return sink_ ? sum_.total() + exp(*sink_ - best_ * scale_)[0] : sum_.total();
  }

 private:
  static constexpr float kUnseen = -std::numeric_limits<float>::infinity();

  Vec best_ = splat(kUnseen);
  OrderedSum sum_;
  int64_t first_, end_;
  float scale_;
  const float* sink_;
};

}  // namespace headway
