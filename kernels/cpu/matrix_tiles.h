// Tiles for int8 inputs on Arm's matrix instruction. They add up the same integers as those of
// integer_tiles.h, from the same input and weights, but for two rows and two slots at a time.
#pragma once

#include "integer_tiles.h"

#if defined(HEADWAY_NEON)
namespace headway {

template <class Group>
struct MatrixTiles : IntegerTiles<Group, Int8Inputs> {
  static constexpr int kWords = Int8Inputs::kWords;

  template <int Rows, int Panels>
  static void multiply(const float* x, const char* w, int64_t depth, Prefetch ahead, Vec* sums) {
    if constexpr (Rows == 1) {
      IntegerTiles<Group, Int8Inputs>::template multiply<Rows, Panels>(x, w, depth, ahead, sums);
    } else {
      multiply_pairs<Rows, Panels>(x, w, depth, ahead, sums);
    }
  }

  // An odd last row is paired with itself.
  template <int Rows, int Panels>
  __attribute__((noinline)) static void multiply_pairs(const float* x, const char* w, int64_t depth,
                                                       Prefetch ahead, Vec* sums) {
    constexpr int kRowPairs = ceil_div(Rows, 2), kRuns = kQuads / 2;
    constexpr int kFetches = ceil_div(sizeof(Group), 64 * kRuns);  // With each run of two quads.
    const int64_t groups = ceil_div(depth, kGroup), stride = groups * sizeof(Group);
    const int64_t pace = ceil_div(sizeof(Group), kRuns * ahead.parts);
    const auto* group = reinterpret_cast<const Group*>(w);
    UNROLL for (int i = 0; i < Rows * Panels * 2; ++i) sums[i] = Vec{};
    for (int64_t left = groups; left > 0; --left, ++group, x += Rows * kWords) {
      Wholes whole[kRowPairs][2 * Panels][2] = {};  // By half of a panel, and by its pairs of slots.
      NO_UNROLL for (int quad = 0; quad < kQuads; quad += 2, ahead.address += pace) {
        Bits inputs[kRowPairs];
        UNROLL for (int i = 0; i < kRowPairs; ++i) {
          const auto eight = [&](int row) { return read_as<uint32x2_t>(x + row * kWords + quad); };
          inputs[i] = vcombine_u32(eight(2 * i), eight(std::min(2 * i + 1, Rows - 1)));
        }
        UNROLL for (int h = 0; h < 2 * Panels; ++h) {
          const int p = h / 2, half = h % 2;
          UNROLL for (int i = half; i < kFetches; i += 2) prefetch(ahead.address + p * stride + 64 * i);
          const Bits first = group[p * groups].quad(quad, 0, half, 0);
          const Bits second = group[p * groups].quad(quad, 1, half, 0);
          const Bits low = vzip1q_u32(first, second), high = vzip2q_u32(first, second);
          UNROLL for (int i = 0; i < kRowPairs; ++i) {
            dot_matrices(whole[i][h][0], inputs[i], low);
            dot_matrices(whole[i][h][1], inputs[i], high);
          }
        }
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int h = 0; h < 2 * Panels; ++h) {
          const int64x2_t low = int64x2_t(whole[r / 2][h][0]), high = int64x2_t(whole[r / 2][h][1]);
          const Wholes own = Wholes(r % 2 ? vzip2q_s64(low, high) : vzip1q_s64(low, high));
          const Vec scale = load(group[h / 2 * groups].scales[h % 2]) * x[r * kWords + Int8Inputs::kSteps];
          Vec& sum = sums[r * Panels * 2 + h];
          sum = fma(to_floats(own), scale, sum);
        }
      }
    }
  }
};

}  // namespace headway
#endif
