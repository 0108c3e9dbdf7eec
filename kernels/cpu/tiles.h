// The innermost loops of a product: a few rows against a few panels, in registers.
//
// Each weight format says how a tile's input is laid out, and multiplies it. `sums` is always
// [Rows, Panels, half], and a row's sums depend on that row and the weights alone.
#pragma once

#include "dots.h"
#include "weights.h"

namespace headway {

// A tile fetches weights for later while it works: from `address` on, at 1 / `parts` of the pace
// at which it reads its own.
struct Prefetch {
  uintptr_t address;
  int64_t parts;
};

// Float32 inputs. A tile's are [depth / kRun, rows, kRun], padded with zeros. Rows 4 KiB apart
// would share one cache set.
template <bool Rounded>
struct FloatInputs {
  static constexpr int kRegisters = kAccumulators;
  static constexpr int kRun = 8;  // Units of depth in one unrolled stretch.

  static int64_t row_floats(int64_t depth) { return round_up(depth, kSpan); }

  static void gather(const float* from, const Weights& weights, int64_t row, int64_t rows,
                     float* tile) {
    const int64_t depth = weights.depth;
    for (int64_t k = 0; k < depth; k += kSpan) {
      float span[kSpan];
    UNROLL for (int i = 0; i < kSpan; i += kLanes) {
        const Vec values = load(from + k + i, depth - k - i);
        store(span + i, Rounded ? bfloat16_operand(values) : values);
      }
      UNROLL for (int i = 0; i < kSpan; i += kRun) std::memcpy(tile + (k + i) * rows + row * kRun, span + i, 4 * kRun);
    }
  }
};

// Each output is one chain of float32 multiply-adds along the depth. With rounded inputs, the second
// depth of each pair goes first, which gives the bits of Bf16DotTiles.
template <bool Rounded>
struct Bf16Tiles : FloatInputs<Rounded> {
  using FloatInputs<Rounded>::kRun;

  template <int Rows, int Panels>
  __attribute__((noinline)) static void multiply(const float* x, const char* w, int64_t depth,
                                                 Prefetch ahead, Vec* sums) {
    constexpr int kBytes = kPanel * sizeof(Bf16);  // Of a unit of depth.
    Vec low[Rows][Panels], high[Rows][Panels];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int p = 0; p < Panels; ++p) low[r][p] = high[r][p] = Vec{};
    }
    const int64_t stride = round_up(depth, 2) * kBytes, pace = ceil_div(64, ahead.parts);
    const auto advance = [&](int step) __attribute__((always_inline)) {
      const bool new_line = step * kBytes % 64 == 0;
      const int k = Rounded ? step ^ 1 : step;
      const auto widened = [&](const char* pairs) {
        return Vec(k % 2 ? read_as<Bits>(pairs) & 0xffff0000u : read_as<Bits>(pairs) << 16);
      };
      UNROLL for (int p = 0; p < Panels; ++p) {
        if (new_line) prefetch(ahead.address + p * stride);
        const char* pairs = w + p * stride + k / 2 * 2 * kBytes;
        const Vec w_low = widened(pairs), w_high = widened(pairs + kBytes);
        UNROLL for (int r = 0; r < Rows; ++r) {
          fma_pair(x[r * kRun + k], w_low, w_high, low[r][p], high[r][p]);
        }
      }
      if (new_line) ahead.address += pace;
    };
    for (int64_t run = depth / kRun; run > 0; --run, x += Rows * kRun, w += kRun * kBytes) {
      UNROLL for (int k = 0; k < kRun; ++k) advance(k);
    }
    for (int k = 0; k < round_up(depth % kRun, Rounded ? 2 : 1); ++k) advance(k);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int p = 0; p < Panels; ++p) {
        *sums++ = low[r][p];
        *sums++ = high[r][p];
      }
    }
  }
};

// The inputs are rounded to bfloat16, and each output is one chain of dot products along the depth.
struct Bf16DotTiles {
  static constexpr int kRegisters = kAccumulators;
  static constexpr int kRun = kSpan / 2;  // Pairs of depths in one unrolled stretch.

  // A tile's input is [depth / kSpan, rows, kSpan] of bfloat16, padded with zeros.
  static int64_t row_floats(int64_t depth) { return round_up(depth, kSpan) / 2; }

  static void gather(const float* from, const Weights& weights, int64_t row, int64_t rows, float* tile) {
    for (int64_t k = 0; k < weights.depth; k += kLanes) {
      const Vec rounded = bfloat16_operand(load(from + k, weights.depth - k));
      store_low_halves(tile + (k / kSpan * rows + row) * kRun + k % kSpan / 2, Bits(rounded) >> 16);
    }
  }

  template <int Rows, int Panels>
  __attribute__((noinline)) static void multiply(const float* x, const char* w, int64_t depth,
                                                 Prefetch ahead, Vec* sums) {
    constexpr int kBytes = 2 * sizeof(Bits);  // Of a pair of depths.
    Vec low[Rows][Panels], high[Rows][Panels];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int p = 0; p < Panels; ++p) low[r][p] = high[r][p] = Vec{};
    }
    const int64_t pairs = ceil_div(depth, 2), stride = pairs * kBytes;
    const int64_t pace = ceil_div(kBytes, ahead.parts);
    const auto advance = [&](int k) __attribute__((always_inline)) {
      UNROLL for (int p = 0; p < Panels; ++p) {
        UNROLL for (int line = 0; line < kBytes; line += 64) prefetch(ahead.address + p * stride + line);
        const char* own = w + p * stride + k * kBytes;
        const Bits w_low = read_as<Bits>(own), w_high = read_as<Bits>(own + sizeof(Bits));
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Bits input = splat_word(x + r * kRun + k);
          dot_bfloat16(low[r][p], input, w_low);
          dot_bfloat16(high[r][p], input, w_high);
        }
      }
      ahead.address += pace;
    };
    for (int64_t run = pairs / kRun; run > 0; --run, x += Rows * kRun, w += kRun * kBytes) {
      UNROLL for (int k = 0; k < kRun; ++k) advance(k);
    }
    for (int k = 0; k < pairs % kRun; ++k) advance(k);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int p = 0; p < Panels; ++p) {
        *sums++ = low[r][p];
        *sums++ = high[r][p];
      }
    }
  }
};

// Each block is one chain of multiply-adds with the bare codes' values, and the blocks are then
// scaled and added in order.
struct Mxfp4Tiles : FloatInputs<false> {
  static_assert(kRun == kWordCodes);

  template <int Rows, int Panels>
  __attribute__((noinline)) static void multiply(const float* x, const char* w, int64_t depth,
                                                 Prefetch ahead, Vec* sums) {
    constexpr int kGroupWords = kGroupBlocks * kBlockWords;
    constexpr int kFetches = ceil_div(sizeof(Mxfp4Group), 64 * kGroupWords);  // With each word.
    const int64_t groups = ceil_div(depth, kGroup), stride = groups * sizeof(Mxfp4Group);
    const int64_t pace = ceil_div(sizeof(Mxfp4Group), kGroupWords * ahead.parts);
    UNROLL for (int i = 0; i < Rows * Panels * 2; ++i) sums[i] = Vec{};
    for (int64_t index = 0; index < depth / kMxfp4Block; ++index) {
      const Mxfp4Group* group = reinterpret_cast<const Mxfp4Group*>(w) + index / kGroupBlocks;
      const int block = index % kGroupBlocks;
      Vec low[Rows][Panels], high[Rows][Panels];
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int p = 0; p < Panels; ++p) low[r][p] = high[r][p] = Vec{};
      }
      for (int word = 0; word < kBlockWords; ++word, x += Rows * kRun) {
        UNROLL for (int p = 0; p < Panels; ++p) {
          UNROLL for (int i = 0; i < kFetches; ++i) prefetch(ahead.address + p * stride + 64 * i);
          const auto& codes = group[p * groups].codes[block][word];
          const Bits low_codes = read_as<Bits>(codes[0]), high_codes = read_as<Bits>(codes[1]);
          UNROLL for (int k = 0; k < kRun; ++k) {
            const Vec w_low = fp4_at(low_codes, k), w_high = fp4_at(high_codes, k);
            UNROLL for (int r = 0; r < Rows; ++r) {
              fma_pair(x[r * kRun + k], w_low, w_high, low[r][p], high[r][p]);
            }
          }
        }
        ahead.address += pace;
      }
      UNROLL for (int p = 0; p < Panels; ++p) {
        const Vec low_scale = group[p * groups].scale(block, 0);
        const Vec high_scale = group[p * groups].scale(block, 1);
        UNROLL for (int r = 0; r < Rows; ++r) {
          Vec* own = sums + (r * Panels + p) * 2;
          own[0] = fma(low[r][p], low_scale, own[0]);
          own[1] = fma(high[r][p], high_scale, own[1]);
        }
      }
    }
    UNROLL for (int i = 0; i < Rows * Panels * 2; ++i) sums[i] *= 1 / kFp4Gain;
  }
};

// As for MXFP4, with a chain for each group.
struct Fp8Tiles : FloatInputs<false> {
  template <int Rows, int Panels>
  __attribute__((noinline)) static void multiply(const float* x, const char* w, int64_t depth,
                                                 Prefetch ahead, Vec* sums) {
    constexpr int kGroupRuns = kGroup / kRun;
    constexpr int kFetches = ceil_div(sizeof(Fp8Group), 64 * kGroupRuns);  // With each run.
    const int64_t groups = ceil_div(depth, kGroup), stride = groups * sizeof(Fp8Group);
    const int64_t pace = ceil_div(sizeof(Fp8Group), kGroupRuns * ahead.parts);
    const auto* group = reinterpret_cast<const Fp8Group*>(w);
    UNROLL for (int i = 0; i < Rows * Panels * 2; ++i) sums[i] = Vec{};
    for (int64_t left = depth; left > 0; left -= kGroup, ++group) {
      Vec low[Rows][Panels], high[Rows][Panels];
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int p = 0; p < Panels; ++p) low[r][p] = high[r][p] = Vec{};
      }
      const int end = std::min<int64_t>(left, kGroup);
      for (int first = 0; first < end; first += kRun, x += Rows * kRun) {
        UNROLL for (int k = 0; k < kRun; ++k) {
          UNROLL for (int p = 0; p < Panels; ++p) {
            if (k < kFetches) prefetch(ahead.address + p * stride + 64 * k);
            const auto codes = read_as<HalfBits>(group[p * groups].codes[first + k]);
            const Vec w_low = fp8_at(codes, 0), w_high = fp8_at(codes, 1);
            UNROLL for (int r = 0; r < Rows; ++r) {
              fma_pair(x[r * kRun + k], w_low, w_high, low[r][p], high[r][p]);
            }
          }
        }
        ahead.address += pace;
      }
      UNROLL for (int p = 0; p < Panels; ++p) {
        UNROLL for (int r = 0; r < Rows; ++r) {
          Vec* own = sums + (r * Panels + p) * 2;
          own[0] = fma(low[r][p], load(group[p * groups].scales[0]), own[0]);
          own[1] = fma(high[r][p], load(group[p * groups].scales[1]), own[1]);
        }
      }
    }
  }
};

}  // namespace headway
