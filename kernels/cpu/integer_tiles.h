// Tiles for int8 and int4 weights. tiles.h says what a tile is.
//
// Each group of a row's inputs is rounded to integers on its own. Its products with the weights add
// up without error, whatever instruction makes them. The groups are then scaled and added in order.
#pragma once

#include "dots.h"
#include "tiles.h"

namespace headway {

// A group's weights as the operands of int16 products. Where many tiles read a panel, unpacking
// it once costs less than unpacking it in each.
template <class Stored>
struct UnpackedGroup {
  float scales[2][kLanes];
  Pairs steps[kPairs][2];
};

template <class Group>
constexpr int kStoredBytes = sizeof(Group);
template <class Stored>
constexpr int kStoredBytes<UnpackedGroup<Stored>> = sizeof(Stored);

// A kind of inputs says how a group of them is kept in kWords words, and multiplies one word at
// each of kSteps steps. Word kSteps is the group's scale. This kind also holds inputs that are
// rounded to int8, for processors without dot products.
template <bool WithDots>
struct Int16Inputs {
  using Sums = PairSums;
  static constexpr int kSteps = kPairs, kWords = kSteps + 1;
  static_assert(int64_t{kGroup} * 127 * 32767 <= INT32_MAX);

  static void round(const float* values, float most, float* words) {
    Wholes rounded[kGroup / kLanes];
    words[kSteps] = quantise(values, most, rounded);
    UNROLL for (int i = 0; i < kPairs / kLanes; ++i) {
      const Bits first = Bits(rounded[i]), second = Bits(rounded[kPairs / kLanes + i]);
      store(words + i * kLanes, Vec((first & 0xffffu) | second << 16));
    }
  }

  static Sums start(const float*) { return Sums{}; }

  // An even step takes the even bytes of a quad, and the next one its odd bytes.
  static int word(int step) { return step / 2 + step % 2 * kQuads; }

  template <class Group>
  static Pairs weights(const Group& group, int first_quad, int step, int half) {
    const Bits quad = group.quad(first_quad, step / 2, half, 0);
    return step % 2 ? odd_bytes(quad) : even_bytes(quad);
  }

  template <class Stored>
  static Pairs weights(const UnpackedGroup<Stored>& group, int first_quad, int step, int half) {
    return (group.steps + 2 * first_quad)[step][half];
  }

  static void add(Sums (&sums)[2], Bits inputs, Pairs low, Pairs high) {
    if constexpr (WithDots) {
      dot_pairs(sums[0], Pairs(inputs), low);
      dot_pairs(sums[1], Pairs(inputs), high);
    } else {
      add_products(sums[0], sums[1], Pairs(inputs), low, high);
    }
  }
};

// The last word takes back what kQuadOffset adds to a sum.
struct Int8Inputs {
  using Sums = Wholes;
  static constexpr int kSteps = kQuads, kWords = kSteps + 2;

  static void round(const float* values, float most, float* words) {
    Wholes rounded[kGroup / kLanes], total{};
    words[kSteps] = quantise(values, most, rounded);
    UNROLL for (int i = 0; i < kQuads / kLanes; ++i) store(words + i * kLanes, Vec(quads_of(rounded, i)));
    UNROLL for (int i = 0; i < kGroup / kLanes; ++i) total += rounded[i];
    const int32_t excess = -kQuadOffset * fold(total, [](Wholes a, Wholes b) { return a + b; });
    std::memcpy(words + kSteps + 1, &excess, sizeof excess);
  }

  static Sums start(const float* words) { return Wholes(splat_word(words + kSteps + 1)); }

  static int word(int step) { return step; }

  template <class Group>
  static Bits weights(const Group& group, int first_quad, int step, int half) {
    return group.quad(first_quad, step, half, kQuadOffset);
  }

  static void add(Sums (&sums)[2], Bits inputs, Bits low, Bits high) {
    dot_quads(sums[0], inputs, low);
    dot_quads(sums[1], inputs, high);
  }
};

template <class Group, class Inputs>
struct IntegerTiles {
  using Sums = typename Inputs::Sums;
  static constexpr int kRegisters = kAccumulators / (sizeof(Sums) / sizeof(Vec));
  static constexpr int kWords = Inputs::kWords;

  // A tile's input is [groups, rows, kWords].
  static int64_t row_floats(int64_t depth) { return ceil_div(depth, kGroup) * kWords; }

  static void gather(const float* from, const Weights& weights, int64_t row, int64_t rows, float* tile) {
    const int64_t depth = weights.depth;
    const float most = weights.rounds_inputs ? INT8_MAX : INT16_MAX;
    float* to = tile + row * kWords;
    int64_t k = 0;
    for (; k + kGroup <= depth; k += kGroup, to += rows * kWords) Inputs::round(from + k, most, to);
    if (k == depth) return;
    float padded[kGroup] = {};
    std::copy(from + k, from + depth, padded);
    Inputs::round(padded, most, to);
  }

  template <int Rows, int Panels>
  __attribute__((noinline)) static void multiply(const float* x, const char* w, int64_t depth,
                                                 Prefetch ahead, Vec* sums) {
    constexpr int kRunQuads = 2, kRuns = kQuads / kRunQuads;  // A run is unrolled.
    constexpr int kFetches = ceil_div(kStoredBytes<Group>, 64 * kRuns);  // With each run.
    const int64_t groups = ceil_div(depth, kGroup), stride = groups * kStoredBytes<Group>;
    const int64_t pace = ceil_div(kStoredBytes<Group>, kRuns * ahead.parts);
    const auto* group = reinterpret_cast<const Group*>(w);
    UNROLL for (int i = 0; i < Rows * Panels * 2; ++i) sums[i] = Vec{};
    for (int64_t left = groups; left > 0; --left, ++group, x += Rows * kWords) {
      Sums whole[Rows][Panels][2];
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int p = 0; p < Panels; ++p) whole[r][p][0] = whole[r][p][1] = Inputs::start(x + r * kWords);
      }
      NO_UNROLL for (int quad = 0; quad < kQuads; quad += kRunQuads, ahead.address += pace) {
        UNROLL for (int p = 0; p < Panels; ++p) {
          UNROLL for (int i = 0; i < kFetches; ++i) {
            if (Panels == 1 && i > 0 && 64 * i >= pace) break;  // Other tiles fetch the rest.
            prefetch(ahead.address + p * stride + 64 * i);
          }
          UNROLL for (int step = 0; step < Inputs::kSteps / kRuns; ++step) {
            const auto low = Inputs::weights(group[p * groups], quad, step, 0);
            const auto high = Inputs::weights(group[p * groups], quad, step, 1);
            UNROLL for (int r = 0; r < Rows; ++r) {
              const Bits input = splat_word(x + r * kWords + quad + Inputs::word(step));
              Inputs::add(whole[r][p], input, low, high);
            }
          }
        }
      }
      keep_in_memory();  // GCC would give the registers to `sums`, and spill `whole`.
      UNROLL for (int p = 0; p < Panels; ++p) {
        const Vec low = load(group[p * groups].scales[0]), high = load(group[p * groups].scales[1]);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const float scale = x[r * kWords + Inputs::kSteps];
          Vec* own = sums + (r * Panels + p) * 2;
          own[0] = fma(to_floats(whole[r][p][0]), low * scale, own[0]);
          own[1] = fma(to_floats(whole[r][p][1]), high * scale, own[1]);
        }
      }
    }
  }
};

// The tiles of processors without dot products, whose few rows make unpacking a large share.
template <class Group>
struct UnpackingTiles : IntegerTiles<Group, Int16Inputs<false>> {
  using Unpacked = IntegerTiles<UnpackedGroup<Group>, Int16Inputs<false>>;
  static constexpr int kLeastTiles = sizeof(Group) < sizeof(Int8Group) ? 2 : 6;  // For it to pay.

  // The result lasts until this thread's next call.
  static const char* unpack(const char* panel, int64_t depth) {
    thread_local Scratch scratch;
    const int64_t groups = ceil_div(depth, kGroup);
    float* memory = scratch.floats(groups * sizeof(UnpackedGroup<Group>) / sizeof(float));
    auto* to = reinterpret_cast<UnpackedGroup<Group>*>(memory);
    const auto* from = reinterpret_cast<const Group*>(panel);
    for (int64_t left = groups; left > 0; --left, ++from, ++to) {
      std::memcpy(to->scales, from->scales, sizeof to->scales);
      UNROLL for (int quad = 0; quad < kQuads; quad += 2) {
        Pairs steps[4][2];
        UNROLL for (int i = 0; i < 8; ++i) steps[i / 2][i % 2] = Int16Inputs<false>::weights(*from, quad, i / 2, i % 2);
        UNROLL for (int i = 0; i < 8; ++i) to->steps[2 * quad + i / 2][i % 2] = steps[i / 2][i % 2];
      }
    }
    return reinterpret_cast<const char*>(memory);
  }
};

template <class Tiles>
constexpr bool kUnpacks = false;
template <class Group>
constexpr bool kUnpacks<UnpackingTiles<Group>> = true;

}  // namespace headway
