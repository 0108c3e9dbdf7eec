#include "weights.h"

#include <limits>

namespace headway {
namespace {

// Each takes the next `count` weights, up to kGroup, of one slot.
void pack_slot(const Bf16* row, int count, int half, int lane, Bf16* out) {
  out += (half * kLanes + lane) * 2;
  for (int k = 0; k + 1 < count; k += 2) std::memcpy(out + k * kPanel, row + k, 2 * sizeof(Bf16));
  if (count % 2 == 0) return;
  const Bf16 last[2] = {row[count - 1], {}};
  std::memcpy(out + (count - 1) * kPanel, last, sizeof last);
}

// As `bfloat16_operand`, for values that need no rounding.
void drop_tiny_weights(char* panel, int64_t bytes) {
  const int16_t least = read_as<uint32_t>(&kLeastOperand) >> 16;
  for (int64_t at = 0; at < bytes; at += sizeof(Pairs)) {
    Pairs weights = read_as<Pairs>(panel + at);
    weights &= (weights & INT16_MAX) >= least;
    std::memcpy(panel + at, &weights, sizeof weights);
  }
}

float round_to_int8(const Bf16* row, int count, Wholes* rounded) {
  float values[kGroup];
  if (count == kGroup) {
    for (int k = 0; k < kGroup; k += kLanes) store(values + k, load(row + k));
  } else {
    for (int k = 0; k < kGroup; ++k) values[k] = k < count ? widen(row[k]) : 0;
  }
  return quantise(values, 127, rounded);
}

// The loops that write `out` are unrolled, so that every store is at a fixed offset from it.
void pack_slot(const Bf16* row, int count, int half, int lane, Int8Group* out) {
  Wholes rounded[kGroup / kLanes];
  out->scales[half][lane] = round_to_int8(row, count, rounded);
  UNROLL for (int j = 0; j < kQuads; ++j) {
    out->quads[j][half][lane] = quads_of(rounded, j / kLanes)[j % kLanes];
  }
}

void pack_slot(const Bf16* row, int count, int half, int lane, Int4Group* out) {
  static const Int4Coder coder;
  Wholes rounded[kGroup / kLanes];
  const float scale = round_to_int8(row, count, rounded);
  int32_t codes[kGroup];
  std::memcpy(codes, rounded, sizeof codes);
  out->scales[half][lane] = scale * coder.encode(codes, kGroup);
  std::memcpy(rounded, codes, sizeof codes);
  UNROLL for (int j = 0; j < kQuads; j += 2) {
    const Bits quads = quads_of(rounded, j / kLanes);
    out->codes[j / 2][half][lane] = quads[j % kLanes] | quads[j % kLanes + 1] << 4;
  }
}

float weight_at(const Weights& table, int64_t column, int64_t k) {
  const char* panel = table.panel(column / kPanel);
  const int slot = column % kPanel, half = slot / kLanes, lane = slot % kLanes;
  if (table.format == Format::kBfloat16) {
    return widen(reinterpret_cast<const Bf16*>(panel)[(k / 2 * kPanel + slot) * 2 + k % 2]);
  }
  const Int8Group& group = reinterpret_cast<const Int8Group*>(panel)[k / kGroup];
  return group.scales[half][lane] * int8_t(group.quads[k % kQuads][half][lane] >> k % kGroup / kQuads * 8);
}

// The row of the unpacked stack that fills a slot, or -1 for padding. `panel` counts through the
// whole stack.
int64_t row_of_slot(const Weights& packed, int64_t panel, int half, int lane) {
  const int64_t column = panel % packed.panels() * packed.panel_columns() + lane +
                         (packed.gated ? 0 : half * kLanes);
  if (column >= packed.columns) return -1;
  return panel / packed.panels() * packed.rows() + column + (packed.gated ? half * packed.columns : 0);
}

}  // namespace

void pack(Pool& pool, const Bf16* stack, int64_t count, Weights packed) {
  static constexpr Bf16 kZeros[kGroup] = {};
  const int64_t depth = packed.depth, panels = count * packed.panels();
  pool.for_each(panels, panels * depth * kPanel, [&](int64_t task) {
    int64_t rows[2][kLanes];
    for (int i = 0; i < kPanel; ++i) {
      rows[i / kLanes][i % kLanes] = row_of_slot(packed, task, i / kLanes, i % kLanes);
    }
    void* out = const_cast<char*>(packed.panel(task));
    // A group of depths at a time, so that the scattered writes stay in L1.
    for (int64_t first = 0; first < depth; first += kGroup) {
      const int left = std::min<int64_t>(kGroup, depth - first);
      for (int slot = 0; slot < kPanel; ++slot) {
        const int half = slot / kLanes, lane = slot % kLanes;
        const Bf16* row = rows[half][lane] < 0 ? kZeros : stack + rows[half][lane] * depth + first;
        if (packed.format == Format::kInt8) {
          pack_slot(row, left, half, lane, static_cast<Int8Group*>(out) + first / kGroup);
        } else if (packed.format == Format::kInt4) {
          pack_slot(row, left, half, lane, static_cast<Int4Group*>(out) + first / kGroup);
        } else {
          pack_slot(row, left, half, lane, static_cast<Bf16*>(out) + first * kPanel);
        }
      }
    }
    if (packed.format == Format::kBfloat16 && packed.rounds_inputs)
      drop_tiny_weights(static_cast<char*>(out), packed.panel_bytes());
  });
}

void pack(Pool& pool, Mxfp4Rows stack, int64_t count, Weights packed) {
  const int64_t blocks = packed.depth / kMxfp4Block, panels = count * packed.panels();
  pool.for_each(panels, panels * packed.depth * kPanel, [&](int64_t task) {
    auto* groups = reinterpret_cast<Mxfp4Group*>(const_cast<char*>(packed.panel(task)));
    std::memset(groups, 0, packed.panel_bytes());
    for (int slot = 0; slot < kPanel; ++slot) {
      const int half = slot / kLanes, lane = slot % kLanes;
      const int64_t row = row_of_slot(packed, task, half, lane);
      if (row < 0) continue;
      for (int64_t block = 0; block < blocks; ++block) {
        Mxfp4Group& group = groups[block / kGroupBlocks];
        const uint8_t* codes = stack.codes + (row * blocks + block) * kMxfp4Block / 2;
        group.scales[lane][block % kGroupBlocks][half] = stack.scales[row * blocks + block];
        UNROLL for (int word = 0; word < kBlockWords; ++word) {
          group.codes[block % kGroupBlocks][word][half][lane] = read_as<uint32_t>(codes + 4 * word);
        }
      }
    }
  });
}

void pack(Pool& pool, Fp8Rows stack, int64_t count, Weights packed) {
  const int64_t depth = packed.depth, blocks = ceil_div(depth, kFp8Block);
  const int64_t panels = count * packed.panels();
  pool.for_each(panels, panels * depth * kPanel, [&](int64_t task) {
    auto* group = reinterpret_cast<Fp8Group*>(const_cast<char*>(packed.panel(task)));
    for (int64_t first = 0; first < depth; first += kGroup, ++group) {
      *group = {};
      const int left = std::min<int64_t>(kGroup, depth - first);
      for (int slot = 0; slot < kPanel; ++slot) {
        const int half = slot / kLanes, lane = slot % kLanes;
        const int64_t row = row_of_slot(packed, task, half, lane);
        if (row < 0) continue;
        const uint8_t* codes = stack.codes + row * depth + first;
        bool has_nan = false;
        for (int k = 0; k < left; ++k) {
          group->codes[k][lane][half] = codes[k];
          has_nan |= (codes[k] & kFp8Nan) == kFp8Nan;
        }
        group->scales[half][lane] = has_nan ? std::numeric_limits<float>::quiet_NaN()
                                            : stack.scales[row * blocks + first / kFp8Block] / kFp8Gain;
      }
    }
  });
}

void embed(Pool& pool, Weights table, const int32_t* ids, int64_t count, float scale, float* out) {
  pool.for_each(count, count * table.depth * kPanel, [&](int64_t i) {
    for (int64_t k = 0; k < table.depth; ++k)
      out[i * table.depth + k] = weight_at(table, ids[i], k) * scale;
  });
}

}  // namespace headway
